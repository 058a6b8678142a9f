"""A task group that no caller's cancel scope encloses, and the calls that run in it."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from anyio.from_thread import BlockingPortal

from .._telemetry import logger
from .event_loop import EventLoop
from .threads import wait, wait_shielded

T = TypeVar("T")

_UNWIND_SECONDS = 1.8  # how long a cancelled caller stays to see its call end
_POLL_SECONDS = 0.1  # how often a thread looks for a loop that has stopped, and for Ctrl-C on Windows


class Call(Generic[T]):
    """One call of an async function, which any thread or task can wait for or cancel.

    `future` is done only once the function has ended or can no longer start. If the call was cancelled, its
    `result` raises `concurrent.futures.CancelledError`.
    """

    def __init__(self, function: Callable[..., Awaitable[T]], *args: Any) -> None:
        self.future: futures.Future[T] = futures.Future()
        self.is_cancelled = False
        self._function = functools.partial(function, *args)
        self._loop: EventLoop | None = None
        self._scope: anyio.CancelScope

    async def run(self) -> None:
        """Make the call. Its exceptions go to the future, so they never end a task group."""
        function, cancellation = self._function, anyio.get_cancelled_exc_class()
        del self._function  # A call that has ended must not keep an executor from being collected.
        self._loop, self._scope = EventLoop(), anyio.CancelScope()
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            with self._scope:
                self.future.set_result(await function())
        except (cancellation, GeneratorExit):
            raise
        except BaseException as error:
            # A trio nursery in a user's callback wraps its children's cancellations in a group.
            if isinstance(error, BaseExceptionGroup) and (cancellations := error.subgroup(cancellation)):
                raise cancellations from None
            self.future.set_exception(error)
        finally:
            if not self.future.done():
                self.future.set_exception(futures.CancelledError())

    def cancel(self) -> None:
        self.is_cancelled = True
        if not self.future.cancel() and self._loop:
            self._loop.call(self._scope.cancel)

    def wait_blocking(self, loop: EventLoop | None = None) -> None:
        """Block until the call has ended, or until `loop` has stopped."""
        while not (self.future.done() or (loop and loop.has_stopped)):
            futures.wait([self.future], _POLL_SECONDS)


async def run_together(functions: Sequence[Callable[[], Awaitable[object]]]) -> None:
    """Await them all at once, each to its end. Then raise the error of the first that failed, and not a group."""
    calls = [Call(function) for function in functions]
    async with anyio.create_task_group() as group:
        for call in calls[1:]:
            group.start_soon(call.run)
        if calls:
            await calls[0].run()
    for call in calls:
        call.future.result()


class TaskRunner:
    """One task that holds a task group and a portal into it, from `open` until `close`.

    That task is a child of no other, so one task may open the runner and another, or a thread, may close it.
    Nothing that cancels a caller, not even asyncio's `task.cancel()`, interrupts the cleanup in a child task.
    """

    def __init__(self) -> None:
        self.loop: EventLoop | None = None
        self.portal: BlockingPortal | None = None
        self.finished: futures.Future[None] = futures.Future()
        self._group: TaskGroup | None = None
        self._is_closed = False
        self._task: object = None
        self._calls: set[Call[Any]] = set()  # those that have not ended
        self._running: dict[int, Call[Any]] = {}  # by the id of the task
        self._early: list[tuple[Call[Any], contextvars.Context]] = []  # started before the group was open

    @property
    def current_call(self) -> Call[Any] | None:
        """The call that the current task is making, if that task is a child of this runner."""
        return self._running.get(anyio.get_current_task().id)

    def open(self) -> None:
        self.loop = EventLoop()
        self._task = self.loop.spawn(self._main)

    def close(self) -> None:
        """Cancel every call, from any thread. `finished` is done once they have all ended."""
        self._is_closed = True
        if self.loop and self._group:
            self.loop.call(self._group.cancel_scope.cancel)

    def start(self, function: Callable[..., Awaitable[T]], *args: Any) -> Call[T]:
        """Call the function in a child task, with the caller's context variables, and do not wait."""
        call = Call(function, *args)
        if self._admit(call):
            if self._group:
                self._group.start_soon(self._run, call)
            else:
                self._early.append((call, contextvars.copy_context()))
        return call

    def start_unattended(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """The same as `start`, for a call whose outcome nobody will read. If it fails, that is logged."""
        self.start(function, *args).future.add_done_callback(_log_failure)

    async def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Call the function in a child task. Cancelling the caller cancels the call, and sees it end."""
        if self.current_call:
            return await function(*args)
        await anyio.lowlevel.checkpoint_if_cancelled()
        call = self.start(function, *args)
        try:
            await wait(call.future)
        except BaseException:
            call.cancel()
            await wait_shielded(call.future, _UNWIND_SECONDS)
            raise
        return call.future.result()

    def run_from_thread(self, call: Call[T]) -> T:
        """Make the call in a child task, and block until it ends. Ctrl-C cancels it, as does a stopped loop."""
        assert self.loop and self.portal
        try:
            if not self.loop.has_stopped and self._admit(call):
                with suppress(RuntimeError):  # The portal has stopped.
                    self.portal.start_task_soon(self._run, call)
                    call.wait_blocking(self.loop)
        except BaseException:
            call.cancel()
            call.wait_blocking(self.loop)
            raise
        if not call.future.done():
            call.cancel()
            raise futures.CancelledError
        return call.future.result()

    async def _main(self) -> None:
        try:
            async with anyio.create_task_group() as self._group, BlockingPortal() as self.portal:
                while self._early:
                    call, context = self._early.pop(0)
                    context.run(self._group.start_soon, self._run, call)
                try:
                    if not self._is_closed:
                        await anyio.sleep_forever()
                finally:
                    self.close()
        finally:
            for call in self._calls.copy():
                call.cancel()
            self.finished.set_result(None)

    def _admit(self, call: Call[Any]) -> bool:
        """Count the call among those that `close` ends. If it is too late, cancel it and return False."""
        self._calls.add(call)
        call.future.add_done_callback(lambda _: self._calls.discard(call))
        if self._is_closed:
            call.cancel()
        return not self._is_closed

    async def _run(self, call: Call[Any]) -> None:
        task = anyio.get_current_task().id
        self._running[task] = call
        try:
            await call.run()
        finally:
            del self._running[task]


def _log_failure(future: futures.Future[object]) -> None:
    if not future.cancelled() and not isinstance(error := future.exception(), futures.CancelledError | None):
        logger.error("A background task failed", exc_info=error)
