"""From one request to its reply: waiting for a job, and passing on its text and its calls meanwhile."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace

import anyio

from .._backends.protocol import PackagesUnavailable, Sandbox
from .._concurrency.tasks import TaskRunner
from .._concurrency.timer import Timer
from .._errors import ProtocolError
from .._limits import Limits
from .._wire import exceptions
from .._wire.messages import (
    STOP_GRACE,
    Command,
    Poll,
    Reply,
    Request,
    Running,
    Stop,
    ToolResult,
    calls_in,
    is_start,
    with_results,
)
from .calls import Calls, Follower
from .lifecycle import StateMachine
from .link import Link

_LONGEST_WAIT = 50.0  # with the slack, within briq's 60 s for a short exec
_SLACK = 8.0  # for a reply's journey, and a cold wake
_OVERRUN = STOP_GRACE + 4.0  # past a job's timeout, for the supervisor to stop it and say so
_LINGER = 0.04  # of the poll interval: how long a call or a result waits for others that could share its request


class Channel:
    """Runs one job at a time in a sandbox.

    It keeps a deadline of its own for each job, since a hostile guest may ignore the one that it was given.
    """

    def __init__(self, sandbox: Sandbox, machine: StateMachine, tasks: TaskRunner, limits: Limits) -> None:
        self.link = Link(sandbox, machine, limits)
        self.calls: Calls | None = None  # those of the action that is running
        self._sandbox = sandbox
        self._machine = machine
        self._tasks = tasks
        self._limits = limits
        self._max_body = 0

    async def run(self, request: Request, max_body: int, follower: Follower | None = None) -> Reply:
        """Open a new job, and follow it to its end."""
        self.link.open_job()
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
        self.link.patience = timeout + self._limits.transfer_timeout
        cursor = 0
        while True:
            is_overdue = left <= 0  # decided before asking, so that only a fresh report can be held against it
            command = replace(command, cursor=cursor, text_interval=text_interval, linger=linger)
            if calls and calls.unanswered:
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
                if results := await calls.next_results(self._exchange_errand, linger):
                    self._machine.check_ready()  # A tool may have caught an error that has poisoned the executor.
                results = [await self._provide_for(result) for result in results]
                left += self._limits.install_timeout * sum(bool(result.needs) for result in results)
                command = replace(with_results(results), calls_seen=calls.seen)

    async def _ask(self, command: Command, left: float) -> tuple[Running | Reply, float]:
        """The next report, and how much of the job's time it has taken."""
        poll_interval = self._sandbox.poll_interval
        wait = min(max(left, 0), _LONGEST_WAIT, self._limits.boot_timeout if is_start(command) else math.inf)
        sent, timer = anyio.current_time(), Timer(wait + _SLACK)
        report = await self.link.exchange(replace(command, wait=wait), timer, self._max_body)
        if isinstance(report, Reply) or report.calls:
            # The journeys of many calls are not the job's time.
            return report, max(timer.elapsed - poll_interval, 0)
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
            report = await self.link.exchange(replace(poll, wait=wait), Timer(wait + _SLACK), self._max_body)
            if isinstance(report, Running) and not (report.calls or poll.results):
                await anyio.sleep_until(sent + self._sandbox.poll_interval)
        return report

    async def _exchange_errand(self, request: Request, max_body: int) -> Reply:
        timer = Timer(min(request.timeout, _LONGEST_WAIT) + _SLACK)
        report = await self.link.exchange(replace(request, is_errand=True), timer, max_body)
        if not isinstance(report, Reply):
            raise ProtocolError("The sandbox's reply does not fit the request.")
        return report

    async def _provide_for(self, result: ToolResult) -> ToolResult:
        if not result.needs:
            return result
        try:
            return replace(result, needs=await self._sandbox.provide(result.needs, self._limits))
        except PackagesUnavailable as error:
            return ToolResult(number=result.number, error=exceptions.describe(ImportError(), str(error)))
