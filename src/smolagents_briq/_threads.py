"""Crossing between threads and the event loop, with `concurrent.futures.Future` as the meeting point.

The threads are our own. anyio's forty belong to the application, and an abandoned one delays the exit.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel

from ._concurrency.timer import Timer

T = TypeVar("T")

_INLINE_BYTES = 2**16


def start_thread(function: Callable[..., T], *args: Any, daemon: bool = True) -> Future[T]:
    """Call the function in a new thread, with the caller's context variables."""
    future: Future[T] = Future()
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):  # or the thread would think that it is in our event loop
        context.run(sniffio.current_async_library_cvar.set, None)

    def run() -> None:
        try:
            future.set_result(context.run(function, *args))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="smolagents-briq", daemon=daemon).start()
    except RuntimeError:
        if daemon:
            raise
        run()  # it must happen, and Python 3.12 starts no thread from an atexit handler
    return future


async def wait(future: Future[Any]) -> None:
    """Wait until it is done. Cancelling this leaves the future alone."""
    if future.done():
        await anyio.lowlevel.cancel_shielded_checkpoint()
    else:
        loop, done = Loop(), anyio.Event()
        future.add_done_callback(lambda _: loop.call_soon(done.set))
        await done.wait()


async def wait_shielded(future: Future[Any], seconds: float) -> None:
    with anyio.move_on_after(seconds, shield=True):
        await wait(future)


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Call the function off the loop. Cancelling abandons it."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    future = start_thread(function, *args)
    await wait(future)
    return future.result()


async def in_thread_within(timer: Timer, function: Callable[[], T]) -> T:
    """The same as `in_thread`, but the call is also abandoned, with `TimeoutError`, when the timer runs out."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    future = start_thread(function)
    await timer.run(lambda: wait(future))
    return future.result()


async def in_thread_if_large(size: int, function: Callable[..., T], *args: Any) -> T:
    return function(*args) if size <= _INLINE_BYTES else await in_thread(function, *args)


async def call_user(function: Callable[..., Any], *args: Any) -> Any:
    """Call an async function on the loop, and a plain one off it."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await in_thread(function, *args)
    try:
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("It awaited something that had been cancelled.") from error  # and we have not been


class Loop:
    """A way into the running event loop, from any thread."""

    def __init__(self) -> None:
        self.token = anyio.lowlevel.current_token()
        self._native: Any = self.token.native_token
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        """Whether the calling code runs in it."""
        try:
            return anyio.lowlevel.current_token().native_token is self._native
        except RuntimeError:
            return False

    @property
    def has_stopped(self) -> bool:
        """trio refuses calls once it has. asyncio may take them and never make them, as may either after a fork."""
        return os.getpid() != self._pid or (hasattr(self._native, "is_running") and not self._native.is_running())

    def call_soon(self, callback: Callable[[], object]) -> None:
        # anyio's own way waits for the call, which is for ever if the loop stops first.
        schedule = getattr(self._native, "call_soon_threadsafe", None) or self._native.run_sync_soon
        with suppress(RuntimeError):  # the loop has ended, and with it whoever cared
            schedule(callback)

    def call_here(self, callback: Callable[[], object]) -> None:
        """Call at once if this is the loop's thread, and soon otherwise."""
        if self.is_current:
            callback()
        else:
            self.call_soon(callback)


class Detached(Generic[T]):
    """A task that belongs to no task group, so it outlives the cancellation of whoever started it."""

    def __init__(self, loop: Loop, function: Callable[..., Awaitable[T]], *args: Any) -> None:
        self._loop = loop
        self._scope: anyio.CancelScope | None = None
        self._is_cancelled = False
        try:
            self.future: Future[T] = start_thread(self._submit, function, args)
        except BaseException:  # Ctrl-C, with the thread already on its way
            self.cancel()
            raise

    @property
    def was_cut_off(self) -> bool:
        """Of a task that is done: whether a cancellation ended it, or the end of its loop."""
        error = self.future.exception()
        ends = (futures.CancelledError, anyio.RunFinishedError)
        return isinstance(error, ends) or type(error).__name__ == "Cancelled"  # trio's

    def cancel(self) -> None:
        """From any thread."""
        self._is_cancelled = True
        self._loop.call_soon(self._cancel_scope)

    def _cancel_scope(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def _submit(self, function: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        return anyio.from_thread.run(self._run, function, args, token=self._loop.token).result()

    async def _run(self, function: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> Future[T]:
        outcome: Future[T] = Future()  # returned, since asyncio logs what a task raises while its loop ends
        try:
            with suppress(asyncio.CancelledError), anyio.CancelScope() as self._scope:
                if not self._is_cancelled:
                    outcome.set_result(await function(*args))
        except Exception as error:
            outcome.set_exception(error)
        outcome.cancel()  # unless it is done
        return outcome
