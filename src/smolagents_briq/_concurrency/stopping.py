"""Stopping work that runs in a thread, along with the blocking call that it is waiting for."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import ExecutionInterrupted
from .tasks import Call

current_work: contextvars.ContextVar[StoppableWork | None] = contextvars.ContextVar("work", default=None)


class Stopped(BaseException):
    """Unwinds the work's thread with `error`, past any code that catches every `Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class StoppableWork:
    """Work in a thread that has set it as `current_work`. Any other thread may stop it."""

    def __init__(self) -> None:
        self.is_stopped = False
        self.calls: set[Call[Any]] = set()

    def stop(self) -> None:
        self.is_stopped = True
        for call in self.calls.copy():
            call.cancel()

    def check(self) -> None:
        """Raise, in the work's thread, if it must not go on."""
        if self.is_stopped:
            raise Stopped(ExecutionInterrupted("The run was cancelled."))


@contextmanager
def cancelled_with_current_work(call: Call[Any]) -> Iterator[None]:
    """Tie a blocking call to the work whose thread makes it, if there is any."""
    work = current_work.get()
    if work is None:
        yield
        return
    work.calls.add(call)
    try:
        work.check()
        yield
    finally:
        work.calls.discard(call)
        work.check()
