"""The little that anyio leaves to the library beneath it. No other module tells asyncio from trio."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio.lowlevel


class EventLoop:
    """The event loop in which this object was made. Any thread may use it."""

    def __init__(self) -> None:
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._is_asyncio = isinstance(self._native, asyncio.AbstractEventLoop)
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that runs the loop."""
        return os.getpid() != self._pid

    @property
    def is_current(self) -> bool:
        """Whether the calling code runs in the loop."""
        try:
            return anyio.lowlevel.current_token().native_token is self._native and not self.is_inherited
        except RuntimeError:
            return False

    @property
    def has_stopped(self) -> bool:
        """Whether the loop would take a callback and not run it. A trio loop that has ended refuses it."""
        return self.is_inherited or (self._is_asyncio and not self._native.is_running())

    def call(self, callback: Callable[[], object]) -> None:
        """Call at once in the loop's own thread. From any other, have the loop call soon, and do not wait."""
        if self.is_current:
            callback()
            return
        schedule = self._native.call_soon_threadsafe if self._is_asyncio else self._native.run_sync_soon
        with suppress(RuntimeError):  # The loop has ended, and with it every task that was waiting.
            schedule(callback)

    def spawn(self, main: Callable[[], Coroutine[Any, Any, None]]) -> object:
        """Start a task outside all of the caller's cancel scopes. The caller must keep the result alive."""
        if self._is_asyncio:
            return asyncio.create_task(main(), name="smolagents-briq", context=contextvars.Context())
        import trio

        return trio.lowlevel.spawn_system_task(main, name="smolagents-briq")


def is_stray_cancellation(error: BaseException) -> bool:
    """Whether asyncio raised this for a cancelled future that we awaited, and not to cancel our own task."""
    if not isinstance(error, asyncio.CancelledError):
        return False
    task = asyncio.current_task()
    return task is not None and not task.cancelling()
