"""An action's calls to host tools, from their arrival until their results are on their way back."""

from __future__ import annotations

import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import anyio

from .._backends.protocol import TurnedAway
from .._concurrency.tasks import Call, TaskRunner
from .._concurrency.threads import wait
from .._errors import ExecutorUnusable, ProtocolError
from .._wire.messages import Reply, Request, ToolCall, ToolResult, first_batch

T = TypeVar("T")
Exchange = Callable[[Request, int], Awaitable[Reply]]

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

    async def run(self, exchange: Exchange) -> None:
        if not self.reply.set_running_or_notify_cancel():
            return
        try:
            self.reply.set_result(await exchange(self.request, self.max_body))
        except ProtocolError:
            raise
        except (ValueError, TurnedAway) as refusal:  # It did not arrive, which leaves the action as it was.
            self.reply.set_exception(refusal)


class Calls:
    """Serves one action's calls, each in a child task of the owner's, and holds what they have for the sandbox.

    Only one exchange can be under way, so the channel comes here between its polls for results and errands.
    """

    def __init__(self, follower: Follower, tasks: TaskRunner, most_calls: int) -> None:
        self.follower = follower
        self.seen = 0
        self.served: list[ServedCall] = []
        self._tasks = tasks
        self._most_calls = most_calls
        self._running: list[Call[ToolResult]] = []
        self._ended: deque[Future[ToolResult]] = deque()
        self._errands: deque[Errand] = deque()
        self._transfer_lock = anyio.Lock()  # The guest keeps one transfer under way, whatever its number of steps.
        self._idle: anyio.CancelScope | None = None

    @property
    def unanswered(self) -> int:
        return len(self._running) + len(self._ended)

    def accept(self, calls: list[ToolCall]) -> None:
        """Start to serve the next calls. The guest keeps to both limits, unless it is hostile."""
        if self.seen + len(calls) > self._most_calls or self.unanswered + len(calls) > self.follower.concurrency:
            raise ProtocolError("The sandbox made a host tool call out of turn.")
        for call in calls:
            self.seen += 1
            serving = self._tasks.start(self._serve, call, self.seen)
            self._running.append(serving)
            serving.future.add_done_callback(self._on_end)

    async def next_results(self, exchange: Exchange, linger: float) -> list[ToolResult]:
        """Run the tools' errands until there are results to send, or it is time to ask for more calls.

        Raises what serving a call did, which is never the tool's own error.
        """
        while self.unanswered:
            if self._errands:
                await self._errands.popleft().run(exchange)
            if self._ended:
                if self._running:
                    await anyio.sleep(linger)
                results = first_batch(future.result() for future in self._ended)
                for _ in results:
                    self._ended.popleft()
                return results
            # With no room for another call, even the action's end is not asked for. Code that ended it on purpose
            # could otherwise call a tool that is still running.
            has_room = self.unanswered < self.follower.concurrency
            with self.until_news():
                await anyio.sleep(linger if has_room else math.inf)  # A quick tool needs no poll.
                break
        return []

    async def send_errand(self, request: Request, max_body: int) -> Reply:
        errand = Errand(request, max_body)
        self._errands.append(errand)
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
            if self._ended or self._errands:
                self._wake()
            yield

    async def cancel(self) -> None:
        """End the calls that are still running, and their transfers. A plain tool's thread is abandoned."""
        for served in self.served:
            served.end()
        running = self._running
        for call in running:
            call.cancel()
        if running:
            with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                for call in running:
                    await wait(call.future)

    async def _serve(self, call: ToolCall, number: int) -> ToolResult:
        served = ServedCall(self.follower.executor, self._transfer_lock)
        served_call.set(served)
        self.served.append(served)
        try:
            result = await self.follower.on_call(call)
            await served.wait_for_threads()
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
    """One call, as its tool sees it. A tool's thread may outlive it, and `executor` is then None.

    A plain tool that has asked for its executor may hand that to threads of its own. They lack its context, so they
    cannot be told from the application's. From then on the call therefore `admits_any_thread`.
    """

    def __init__(self, executor: object, transfer_lock: anyio.Lock) -> None:
        self.executor: object | None = executor
        self.admits_any_thread = False
        self._transfer_lock = transfer_lock
        self._threads_queue = anyio.Lock()
        self._transfers: set[anyio.CancelScope] = set()

    async def transfer(self, function: Callable[[], Awaitable[T]]) -> T:
        """Make a transfer after those of the action's other calls, unless this call ends first."""
        if self.executor is not None:
            with anyio.CancelScope() as scope:
                self._transfers.add(scope)
                try:
                    async with self._transfer_lock:
                        return await function()
                finally:
                    self._transfers.discard(scope)
        raise ExecutorUnusable("The transfer was given up, because the host tool's call has ended.")

    async def transfer_for_thread(self, function: Callable[[], Awaitable[T]]) -> T:
        """The same, but the call's result waits for it, since it may be none of the tool's business."""
        async with self._threads_queue:
            return await self.transfer(function)

    async def wait_for_threads(self) -> None:
        """Admit no more threads, and wait for the transfers of those that were admitted."""
        self.admits_any_thread = False
        if self._threads_queue.locked():
            async with self._threads_queue:
                pass

    def end(self) -> None:
        self.executor = None
        for scope in self._transfers:
            scope.cancel()


served_call: contextvars.ContextVar[ServedCall | None] = contextvars.ContextVar("host_tool_call", default=None)
