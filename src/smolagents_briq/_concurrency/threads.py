"""Running calls that block, such as the SDK's, a model's or a plain tool's, off the event loop.

We start our own threads. anyio's default thread limiter is shared with the application, so we do not draw on
it, and one of anyio's worker threads would delay the interpreter's exit after we had abandoned it.
"""

from __future__ import annotations

import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .event_loop import EventLoop, is_stray_cancellation
from .timer import Timer

T = TypeVar("T")

_INLINE_BYTES = 2**16


def start_thread(function: Callable[..., T], *args: Any, daemon: bool = True) -> Future[T]:
    """Call the function in a new thread, with the caller's context variables."""
    future: Future[T] = Future()
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):  # Otherwise the thread would think that it is in our event loop.
        context.run(sniffio.current_async_library_cvar.set, None)
    threading.Thread(
        target=context.run, args=(call_into, future, function, *args), name="smolagents-briq", daemon=daemon
    ).start()
    return future


def call_into(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Call the function here, and put its result or its exception in the future."""
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)


async def wait(future: Future[Any]) -> None:
    """Wait until the future is done. Cancelling the wait leaves the future alone."""
    if future.done():
        await anyio.lowlevel.cancel_shielded_checkpoint()
    else:
        loop, done = EventLoop(), anyio.Event()
        future.add_done_callback(lambda _: loop.call(done.set))
        await done.wait()


async def wait_shielded(future: Future[Any], seconds: float) -> None:
    """Wait until the future is done, or for that many seconds, even in a scope that has been cancelled."""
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
    """Call the function off the loop if it has so many bytes to work on that a thread is worth its cost."""
    return function(*args) if size <= _INLINE_BYTES else await in_thread(function, *args)


async def call_user(function: Callable[..., Any], *args: Any) -> Any:
    """Call an async function on the loop, and a plain one off it."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await in_thread(function, *args)
    return await await_user(result) if inspect.isawaitable(result) else result


async def await_user(awaitable: Awaitable[T]) -> T:
    """Await a user's code, which must not end our task by letting another task's cancellation out."""
    try:
        return await awaitable
    except BaseException as error:
        if is_stray_cancellation(error):
            raise RuntimeError("It awaited something that had been cancelled.") from error
        raise
