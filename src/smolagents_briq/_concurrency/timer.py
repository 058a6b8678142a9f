"""A timeout that does not count the time for which this process was suspended."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")

_TICK = 1.0


class Timer:
    """Bounds a wait, and measures it.

    After a suspension, a plain deadline would expire with the answer lying unread. So the wait is made of
    short ticks, and a tick counts for no more than its own length.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.elapsed = 0.0  # in the latest `run`

    async def run(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Await `wait()`, which must lose nothing when it is cancelled and called again. Raises `TimeoutError`."""
        self.elapsed = 0.0
        while self.elapsed < self.seconds:
            started = anyio.current_time()
            try:
                with anyio.move_on_after(min(_TICK, self.seconds - self.elapsed)):
                    return await wait()
            finally:
                self.elapsed += min(anyio.current_time() - started, _TICK)
        raise TimeoutError(f"there was no answer in {self.seconds:g} s")
