"""Pauses between the attempts at one request, which end at a deadline and not at a count."""

from __future__ import annotations

import random
import threading
import time

import anyio

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 3.0
_LAST_ATTEMPT_SECONDS = 1.0
_random = random.SystemRandom()  # The module's own generator is the application's, which may have seeded it.


class Clock:
    """The time as retries see it. Tests replace it, so that a long outage takes no real time."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, seconds: float, wake: threading.Event) -> None:
        wake.wait(seconds)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


clock = Clock()


class Backoff:
    """Paces the attempts at one request for `timeout` seconds from now.

    The last attempt starts a little early, so that a caller with the same deadline gets that attempt's error
    and not a bare timeout.
    """

    def __init__(self, timeout: float) -> None:
        self._deadline = clock.now() + timeout - min(_LAST_ATTEMPT_SECONDS, timeout / 4)
        self._delay = _FIRST_DELAY

    def wait(self, at_least: float = 0, wake: threading.Event | None = None) -> bool:
        """Block until the next attempt is due, or `wake` is set. Return False if there is no time for one."""
        delay = self._next_delay(at_least)
        if delay is not None:
            clock.wait(delay, wake or threading.Event())
        return delay is not None

    async def sleep(self, at_least: float = 0) -> bool:
        """Sleep until the next attempt is due. Return False if there is no time for one."""
        delay = self._next_delay(at_least)
        if delay is not None:
            await clock.sleep(delay)
        return delay is not None

    def _next_delay(self, at_least: float) -> float | None:
        remaining = self._deadline - clock.now()
        if remaining <= at_least:
            return None
        delay = at_least + self._delay * _random.uniform(0.75, 1)
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        return min(delay, remaining)
