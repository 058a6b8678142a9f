"""From one request to its reply: ids, waiting, asking again, and distrust of what comes back."""

from __future__ import annotations

import math
import time
from contextlib import nullcontext
from dataclasses import replace

import anyio

from .._backends import backoff
from .._backends.protocol import (
    NoRoom,
    PackagesUnavailable,
    ReplyLost,
    Sandbox,
    SandboxStopped,
    SupervisorGone,
    TurnedAway,
)
from .._concurrency.tasks import TaskRunner
from .._concurrency.threads import in_thread_if_large
from .._concurrency.timer import Timer
from .._errors import ProtocolError, TransportError
from .._limits import Limits
from .._wire import exceptions
from .._wire.messages import (
    STOP_GRACE,
    STREAM_BYTES,
    Command,
    Poll,
    Reply,
    Request,
    Running,
    Stop,
    ToolResult,
    calls_in,
    is_start,
    pack,
    unpack_report,
    with_results,
)
from .._wire.parsing import Malformed
from .._wire.text import DETAIL_CHARS
from .calls import Calls, Errand, Follower
from .lifecycle import Event, StateMachine

_LONGEST_WAIT = 50.0  # with the slack, within briq's 60 s for a short exec
_SLACK = 8.0  # for a reply's journey, and a cold wake
_OVERRUN = STOP_GRACE + 4.0  # past a job's timeout, for the supervisor to stop it and say so
_LINGER = 0.04  # of the poll interval: how long a call or a result waits for others that could share its request
_ESCAPE_BYTES = 6  # the most that one character takes in JSON
_MAX_NAME_CHARS = 200
_MAX_COUNT = 2**53  # A hostile guest's figure must still fit in a float.
_LOST_IN_SLEEP = "The kernel was lost when the sandbox slept or restarted."


class Channel:
    """Runs one job at a time in a sandbox. It numbers the jobs, and checks all that comes back.

    It keeps a deadline of its own for each job, since a hostile guest may ignore the one that it was given.
    """

    def __init__(self, sandbox: Sandbox, machine: StateMachine, tasks: TaskRunner, limits: Limits) -> None:
        self.calls: Calls | None = None  # those of the action that is running
        self.cpu_ms = self.peak_bytes = 0  # as the guest reports them, over all of its boots
        self._earlier_cpu_ms = 0
        self._sandbox = sandbox
        self._machine = machine
        self._tasks = tasks
        self._limits = limits
        self._boot = ""
        self._id = 0
        self._serial = 0
        self._max_body = 0
        self._patience = 0.0  # the seconds that the job may still spend on asking again for lost replies
        self._heard_at = 0.0  # by the wall clock, which runs on while the host is suspended

    @property
    def has_just_heard(self) -> bool:
        return 0 <= time.time() - self._heard_at < self._sandbox.poll_interval

    async def run(self, request: Request, max_body: int, follower: Follower | None = None) -> Reply:
        """Open a new job, and follow it to its end."""
        self._id += 1
        self._max_body = max_body
        if needs := request.args.get("needs"):
            try:
                needs = await self._sandbox.provide(needs, self._limits)
            except PackagesUnavailable as error:
                return Reply("error", failure="install", result=str(error))
            request = replace(request, args={**request.args, "needs": needs})
        if follower is None:
            return await self._follow(request, request.timeout, None)
        calls = self.calls = Calls(follower, self._tasks, self._limits.host_tool_calls)
        try:
            return await self._follow(request, request.timeout, calls)
        finally:
            self.calls = None
            await calls.cancel()

    async def stop(self) -> Reply:
        """Stop the latest job, or bar it if it has not arrived. Repeating this is always safe."""
        return await self._follow(Stop(), 0, None)

    async def _follow(self, command: Command, timeout: float, calls: Calls | None) -> Reply:
        poll_interval = self._sandbox.poll_interval
        text_interval = poll_interval if calls and calls.follower.wants_text else 0.0
        linger = _LINGER * poll_interval if calls and calls.follower.concurrency > 1 else 0.0
        left = timeout + _OVERRUN
        self._patience = timeout + self._limits.transfer_timeout
        cursor = 0
        while True:
            is_overdue = left <= 0  # decided before asking, so that only a fresh report can be held against it
            command = replace(command, cursor=cursor, text_interval=text_interval, linger=linger)
            if calls and calls.are_open:
                assert isinstance(command, Poll)
                report = await self._ask_during_calls(command, calls)
            else:
                report, seconds = await self._ask(command, left)
                left -= seconds
            if report.text and calls:
                cursor = report.cursor
                await calls.follower.on_text(report.text)
            if isinstance(report, Reply):
                return report
            if is_overdue:
                raise ProtocolError("The sandbox did not stop its work at the deadline.")
            command = Poll()
            if report.calls and calls is None:
                raise ProtocolError("The sandbox made a host tool call out of turn.")
            if calls:
                calls.accept(calls_in(report))
                results = [await self._provide_for(result) for result in await self._next_results(calls, linger)]
                left += self._limits.install_timeout * sum(bool(result.needs) for result in results)
                command = replace(with_results(results), calls_seen=calls.seen)

    async def _ask(self, command: Command, left: float) -> tuple[Running | Reply, float]:
        """The next report, and how much of the job's time it has taken."""
        poll_interval = self._sandbox.poll_interval
        wait = min(max(left, 0), _LONGEST_WAIT, self._limits.boot_timeout if is_start(command) else math.inf)
        sent, timer = anyio.current_time(), Timer(wait + _SLACK)
        report = await self._exchange(replace(command, wait=wait), timer, self._max_body)
        if isinstance(report, Reply) or report.calls:
            return report, max(
                timer.elapsed - poll_interval, 0
            )  # the journeys of many calls are not the job's time
        await anyio.sleep_until(sent + poll_interval)  # however fast a hostile guest answers
        return report, max(timer.elapsed, poll_interval)

    async def _ask_during_calls(self, poll: Poll, calls: Calls) -> Running | Reply:
        """Listen for further calls, but not for so long that a result has to wait.

        A poll that brings nothing can be dropped at any point. One that brings results asks for a prompt answer.
        """
        report: Running | Reply = Running()
        with nullcontext() if poll.results else calls.until_news():
            wait = poll.linger if poll.results else _LONGEST_WAIT
            sent = anyio.current_time()
            report = await self._exchange(replace(poll, wait=wait), Timer(wait + _SLACK), self._max_body)
            if isinstance(report, Running) and not (report.calls or poll.results):
                await anyio.sleep_until(sent + self._sandbox.poll_interval)
        return report

    async def _next_results(self, calls: Calls, linger: float) -> list[ToolResult]:
        """Run the tools' errands until there are results to send, or it is time to ask for news without any."""
        while calls.are_open:
            if calls.errands:
                await self._run_errand(calls.errands.popleft())
            if calls.have_results:
                if calls.are_running:
                    await anyio.sleep(linger)
                self._machine.check_ready()  # A tool may have caught an error that has poisoned the executor.
                return calls.take_results()
            with calls.until_news():
                await anyio.sleep(linger if calls.have_room else math.inf)  # A quick tool needs no poll.
                break
        return []

    async def _run_errand(self, errand: Errand) -> None:
        if not errand.reply.set_running_or_notify_cancel():
            return
        timer = Timer(min(errand.request.timeout, _LONGEST_WAIT) + _SLACK)
        try:
            report = await self._exchange(replace(errand.request, is_errand=True), timer, errand.max_body)
        except ProtocolError:
            raise
        except (ValueError, TurnedAway) as refusal:  # It did not arrive, which leaves the action as it was.
            errand.reply.set_exception(refusal)
            return
        if not isinstance(report, Reply):
            raise ProtocolError("The sandbox's reply does not fit the request.")
        errand.reply.set_result(report)

    async def _provide_for(self, result: ToolResult) -> ToolResult:
        if not result.needs:
            return result
        try:
            return replace(result, needs=await self._sandbox.provide(result.needs, self._limits))
        except PackagesUnavailable as error:
            return ToolResult(number=result.number, error=exceptions.describe(ImportError(), str(error)))

    async def _exchange(self, command: Command, timer: Timer, max_body: int) -> Running | Reply:
        self._serial += 1
        command = replace(command, boot=self._boot, id=self._id, serial=self._serial)
        message = await in_thread_if_large(len(command.body), pack, command)
        text_bytes = STREAM_BYTES if command.text_interval else 0
        max_header = _ESCAPE_BYTES * (self._limits.output_chars + 2 * DETAIL_CHARS + text_bytes)
        is_opening = isinstance(command, Request)
        retries: backoff.Backoff | None = None  # from the first lost reply onwards
        began = backoff.clock.now()
        while True:
            try:
                data = await self._sandbox.exchange(message, timer, max_header + max_body, is_start(command))
            except SupervisorGone:
                return _died(has_run=retries is not None or not is_opening)
            except TurnedAway as refusal:
                leaves_job_running = retries is not None or not is_opening
                if leaves_job_running and not isinstance(refusal, SandboxStopped):
                    raise TransportError(str(refusal)) from refusal.__cause__
                if isinstance(refusal, NoRoom):
                    raise ValueError(str(refusal)) from refusal.__cause__
                raise
            except ReplyLost as lost:
                error = TransportError(f"The sandbox's reply was lost, so the call may or may not have run: {lost}")
                if isinstance(command, Request) and not (is_start(command) or command.is_errand):
                    self._machine.report(Event.REPLY_LOST, error)
                limit = self._limits.boot_timeout if is_start(command) else self._limits.transfer_timeout
                retries = retries or backoff.Backoff(min(limit, self._patience))
                if self._machine.cause is error or not await retries.sleep(command.text_interval):
                    raise error from lost.__cause__
            else:
                if retries:
                    self._patience -= backoff.clock.now() - began
                report = await in_thread_if_large(len(data), _validate, command, data, max_header, max_body)
                if is_start(command) and report.boot != self._boot:
                    self._boot, self._earlier_cpu_ms = report.boot, self.cpu_ms
                self.cpu_ms = max(self.cpu_ms, min(self._earlier_cpu_ms + report.cpu_ms, _MAX_COUNT))
                self.peak_bytes = max(self.peak_bytes, min(report.peak_bytes, _MAX_COUNT))
                self._heard_at = time.time()
                return report


def _validate(command: Command, data: bytearray, max_header: int, max_body: int) -> Running | Reply:
    try:
        report = unpack_report(data, max_header)
        if not isinstance(report, Running | Reply):
            raise Malformed("unknown type of message")
        names = [report.name] if isinstance(report, Reply) else [call.name for call in calls_in(report)]
    except Malformed as error:
        raise ProtocolError(f"The sandbox's reply is malformed: {error}.") from None
    if report.id != command.id:
        raise ProtocolError("The sandbox's reply is to another request.")
    if isinstance(report, Reply) and report.status == "foreign":
        return _died(has_run=True)
    if report.boot != command.boot and not is_start(command):
        raise ProtocolError("The sandbox's reply is from another supervisor.")
    if len(report.body) > max_body or max(map(len, [*names, report.boot])) > _MAX_NAME_CHARS:
        raise ProtocolError("The sandbox's reply is over its size limit.")
    return report


def _died(has_run: bool) -> Reply:
    fate = "This call may have run, and was not sent again." if has_run else "This call did not run."
    return Reply("died", result=f"{_LOST_IN_SLEEP} {fate}", kernel_lost=True)
