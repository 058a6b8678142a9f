"""An action's calls to host tools, from their arrival until their results are on their way back."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import anyio

from .._concurrency.tasks import Call, TaskRunner
from .._concurrency.threads import wait
from .._errors import ExecutorUnusable, ProtocolError
from .._wire.messages import Reply, Request, ToolCall, ToolResult, first_batch

T = TypeVar("T")

_UNWIND_SECONDS = 0.3  # how long the stop of an action waits for its async tools to end


class Follower(Protocol):
    """Whoever deals with what an action does while it runs.

    Attributes:
        executor: What the action's host tools are told has called them.
        concurrency: How many of their calls may be under way at once.
    """

    executor: object
    concurrency: int
    wants_text: bool

    async def on_text(self, text: str) -> None: ...

    async def on_call(self, call: ToolCall) -> ToolResult: ...


@dataclass
class Errand:
    """One step of a transfer that a host tool makes during its call."""

    request: Request
    max_body: int
    reply: Future[Reply] = field(default_factory=Future)


class Calls:
    """Serves one action's calls, each in a child task of the owner's, and holds what they have for the sandbox.

    It sends nothing itself. The channel takes the results and the errands from here, one exchange at a time.
    """

    def __init__(self, follower: Follower, tasks: TaskRunner, most_calls: int) -> None:
        self.follower = follower
        self.seen = 0
        self.served: list[ServedCall] = []
        self.errands: deque[Errand] = deque()
        self.transfer_lock = anyio.Lock()  # The guest keeps one transfer under way, whatever its number of steps.
        self._tasks = tasks
        self._running: list[Call[ToolResult]] = []
        self._most_calls = most_calls
        self._ended: deque[Future[ToolResult]] = deque()
        self._idle: anyio.CancelScope | None = None

    @property
    def are_open(self) -> bool:
        """Whether any call has yet to be answered, so that the action's clock is stopped."""
        return self._unanswered > 0

    @property
    def have_room(self) -> bool:
        return self._unanswered < self.follower.concurrency

    @property
    def have_results(self) -> bool:
        return bool(self._ended)

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def accept(self, calls: list[ToolCall]) -> None:
        """Start to serve the next calls. The guest keeps to both limits, unless it is hostile."""
        if self.seen + len(calls) > self._most_calls or self._unanswered + len(calls) > self.follower.concurrency:
            raise ProtocolError("The sandbox made a host tool call out of turn.")
        for call in calls:
            self.seen += 1
            serving = self._tasks.start(self._serve, call, self.seen)
            self._running.append(serving)
            serving.future.add_done_callback(self._on_end)

    async def cancel(self) -> None:
        """End the calls that are still running. A plain tool's thread is abandoned."""
        running = self._running
        for call in running:
            call.cancel()
        if running:
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                for call in running:
                    await wait(call.future)

    def take_results(self) -> list[ToolResult]:
        """As many as fit in one message. Raises what serving a call did, which is never the tool's own error."""
        results = first_batch(future.result() for future in self._ended)
        for _ in results:
            self._ended.popleft()
        return results

    async def send_errand(self, request: Request, max_body: int) -> Reply:
        errand = Errand(request, max_body)
        self.errands.append(errand)
        self._wake()
        try:
            await wait(errand.reply)
        finally:
            errand.reply.cancel()  # This has no effect once it is on its way.
        return errand.reply.result()

    @contextmanager
    def until_news(self) -> Iterator[None]:
        """Cancel the block as soon as there is a result or an errand to send."""
        with anyio.CancelScope() as self._idle:
            if self._ended or self.errands:
                self._wake()
            yield

    @property
    def _unanswered(self) -> int:
        return len(self._running) + len(self._ended)

    async def _serve(self, call: ToolCall, number: int) -> ToolResult:
        served = ServedCall(self)
        current_call.set(served)
        self.served.append(served)
        try:
            result = await self.follower.on_call(call)
            await served.wait_for_borrowers()
            return replace(result, number=number)
        finally:
            self.served.remove(served)
            served.end()

    def _on_end(self, future: Future[ToolResult]) -> None:
        self._running = [call for call in self._running if call.future is not future]
        self._ended.append(future)
        self._wake()

    def _wake(self) -> None:
        if self._idle:
            self._idle.cancel()


class ServedCall:
    """One call, as its tool sees it. A tool's thread may outlive it, and `calls` is then None.

    A tool that has asked for its executor may hand that to threads which lack its context. They cannot be told from
    any other thread, so the call is lent to all of them, and is not answered until their transfers have ended.
    """

    def __init__(self, calls: Calls) -> None:
        self.calls: Calls | None = calls
        self.is_lent = False
        self.is_borrowed = False
        self._transfers: set[anyio.CancelScope] = set()

    async def transfer(self, function: Callable[[], Awaitable[T]]) -> T:
        """Make a transfer after those of the action's other calls, unless this call ends first."""
        if self.calls:
            with anyio.CancelScope() as scope:
                self._transfers.add(scope)
                try:
                    async with self.calls.transfer_lock:
                        return await function()
                finally:
                    self._transfers.discard(scope)
        raise ExecutorUnusable("The transfer was given up, because the host tool's call has ended.")

    async def wait_for_borrowers(self) -> None:
        self.is_lent = False
        if self.calls and self.is_borrowed:
            async with self.calls.transfer_lock:  # It is granted in order.
                pass

    def end(self) -> None:
        self.calls = None
        for scope in self._transfers:
            scope.cancel()


current_call: contextvars.ContextVar[ServedCall | None] = contextvars.ContextVar("host_tool_call", default=None)
