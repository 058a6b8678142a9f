"""From one request to its reply: ids, waiting, asking again, and distrust of what comes back."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Protocol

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
    Report,
    Request,
    Running,
    Stop,
    ToolCall,
    ToolResult,
    is_start,
    pack,
    unpack_report,
)
from .._wire.parsing import Malformed
from .._wire.text import DETAIL_CHARS
from .lifecycle import Event, StateMachine

_LONGEST_WAIT = 50.0  # with the slack, within briq's 60 s for a short exec
_SLACK = 8.0  # for a reply's journey, and a cold wake
_OVERRUN = STOP_GRACE + 4.0  # past a job's timeout, for the supervisor to stop it and say so
_ESCAPE_BYTES = 6  # the most that one character takes in JSON
_MAX_NAME_CHARS = 200
_LOST_IN_SLEEP = "The kernel was lost when the sandbox slept or restarted."


class Follower(Protocol):
    """Whoever deals with what an action does while it runs."""

    wants_text: bool

    async def on_text(self, text: str) -> None: ...

    async def on_call(self, call: ToolCall) -> ToolResult: ...


class Channel:
    """Runs one job at a time in a sandbox. It numbers the jobs, and checks all that comes back.

    It keeps a deadline of its own for each job, since a hostile guest may ignore the one that it was given.
    """

    def __init__(self, sandbox: Sandbox, machine: StateMachine, limits: Limits) -> None:
        self._sandbox = sandbox
        self._machine = machine
        self._limits = limits
        self._boot = ""
        self._id = 0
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
        return await self._follow(request, request.timeout, follower)

    async def stop(self) -> Reply:
        """Stop the latest job, or bar it if it has not arrived. Repeating this is always safe."""
        return await self._follow(Stop(), 0, None)

    async def _follow(self, command: Command, timeout: float, follower: Follower | None) -> Reply:
        poll_interval = self._sandbox.poll_interval
        text_interval = poll_interval if follower and follower.wants_text else 0.0
        left = timeout + _OVERRUN
        self._patience = timeout + self._limits.transfer_timeout
        cursor = calls = 0
        while True:
            is_overdue = left <= 0  # decided before asking, so that only a fresh report can be held against it
            wait = min(max(left, 0), _LONGEST_WAIT)
            if is_start(command):
                wait = min(wait, self._limits.boot_timeout)
            command = replace(
                command, boot=self._boot, id=self._id, cursor=cursor, wait=wait, text_interval=text_interval
            )
            sent, timer = anyio.current_time(), Timer(wait + _SLACK)
            report = await self._exchange(command, timer)
            if isinstance(report, Running):
                await anyio.sleep_until(sent + poll_interval)  # however fast a hostile guest answers
                left -= max(timer.elapsed, poll_interval)
            elif isinstance(report, ToolCall):
                left -= max(timer.elapsed - poll_interval, 0)  # the journeys of many calls are not the job's time
            if report.text and follower:
                cursor = report.cursor
                await follower.on_text(report.text)
            if isinstance(report, Reply):
                return report
            if is_overdue:
                raise ProtocolError("The sandbox did not stop its work at the deadline.")
            command = Poll()
            if isinstance(report, ToolCall):
                calls += 1
                if follower is None or report.number != calls or calls > self._limits.host_tool_calls:
                    raise ProtocolError("The sandbox made a host tool call out of turn.")
                command = replace(await self._provide_for(await follower.on_call(report)), number=calls)
                if command.needs:
                    left += self._limits.install_timeout

    async def _provide_for(self, result: ToolResult) -> ToolResult:
        if not result.needs:
            return result
        try:
            return replace(result, needs=await self._sandbox.provide(result.needs, self._limits))
        except PackagesUnavailable as error:
            return ToolResult(error=exceptions.describe(ImportError(), str(error)))

    async def _exchange(self, command: Command, timer: Timer) -> Report:
        message = await in_thread_if_large(len(command.body), pack, command)
        text_bytes = STREAM_BYTES if command.text_interval else 0
        max_header = _ESCAPE_BYTES * (self._limits.output_chars + 2 * DETAIL_CHARS + text_bytes)
        is_opening = isinstance(command, Request)
        retries: backoff.Backoff | None = None  # from the first lost reply onwards
        began = backoff.clock.now()
        while True:
            try:
                data = await self._sandbox.exchange(message, timer, max_header + self._max_body, is_start(command))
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
                if is_opening and not is_start(command):
                    self._machine.report(Event.REPLY_LOST, error)
                limit = self._limits.boot_timeout if is_start(command) else self._limits.transfer_timeout
                retries = retries or backoff.Backoff(min(limit, self._patience))
                if self._machine.cause is error or not await retries.sleep(command.text_interval):
                    raise error from lost.__cause__
            else:
                if retries:
                    self._patience -= backoff.clock.now() - began
                report = await in_thread_if_large(len(data), self._validate, command, data, max_header)
                if is_start(command):
                    self._boot = report.boot
                self._heard_at = time.time()
                return report

    def _validate(self, command: Command, data: bytearray, max_header: int) -> Report:
        try:
            report = unpack_report(data, max_header)
        except Malformed as error:
            raise ProtocolError(f"The sandbox's reply is malformed: {error}.") from None
        if report.id != command.id:
            raise ProtocolError("The sandbox's reply is to another request.")
        if isinstance(report, Reply) and report.status == "foreign":
            return _died(has_run=True)
        if report.boot != command.boot and not is_start(command):
            raise ProtocolError("The sandbox's reply is from another supervisor.")
        name = report.name if isinstance(report, Reply | ToolCall) else ""
        if len(report.body) > self._max_body or max(len(name), len(report.boot)) > _MAX_NAME_CHARS:
            raise ProtocolError("The sandbox's reply is over its size limit.")
        return report


def _died(has_run: bool) -> Reply:
    fate = "This call may have run, and was not sent again." if has_run else "This call did not run."
    return Reply("died", result=f"{_LOST_IN_SLEEP} {fate}", kernel_lost=True)
