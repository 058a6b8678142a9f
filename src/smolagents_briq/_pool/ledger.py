"""A pool's bookkeeping: which phase each sandbox is in, who is served next, and when to start another.

    starting ──▶ warm ◀──▶ leased
        └────────▶ closing ◀──┘

There is no I/O here, no await and no clock. The pool reports what has happened, and does what is returned.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_FIRST_BACKOFF = 0.2
_LONGEST_BACKOFF = 15.0


class PoolStats(NamedTuple):
    """How many sandboxes are in each phase, and how many callers are waiting for one."""

    starting: int
    warm: int
    leased: int
    closing: int
    waiting: int


@dataclass(eq=False)
class Waiter(Generic[T]):
    """A caller in the queue, where lower tickets are served first. `wake` is called once it has an outcome."""

    ticket: int
    wake: Callable[[], object]
    outcome: T | Exception | None = None
    failures_seen: int = 0


class Ledger(Generic[T]):
    """Counts the sandboxes of a pool that keeps `warm` of them ready, and never has more than `limit`."""

    def __init__(self, warm: int, limit: int) -> None:
        self.limit = limit
        self.is_closed = False
        self.last_failure: Exception | None = None  # of a start, unless one has succeeded since
        self._warm_target = warm
        self._starting: set[T] = set()
        self._warm: deque[T] = deque()
        self._leased: set[T] = set()
        self._closing: set[T] = set()
        self._waiters: deque[Waiter[T]] = deque()
        self._backoff = 0.0
        self._is_backing_off = False

    def stats(self) -> PoolStats:
        return PoolStats(*map(len, (self._starting, self._warm, self._leased, self._closing, self._waiters)))

    def is_starting(self, sandbox: T) -> bool:
        return sandbox in self._starting

    def needs_another(self) -> bool:
        starting, warm, leased, closing, waiting = self.stats()
        has_room = starting + warm + leased + closing < self.limit
        is_short = starting + warm < self._warm_target + waiting
        return has_room and is_short and not (self.is_closed or self._is_backing_off)

    def begin_start(self, sandbox: T) -> None:
        self._starting.add(sandbox)

    def finish_start(self, sandbox: T) -> None:
        if not self.is_closed:
            self._starting.remove(sandbox)
            self._warm.append(sandbox)
            self._backoff, self.last_failure = 0.0, None
            self._hand_out()

    def fail_start(self, error: Exception) -> float | None:
        """Count a failure, after its sandbox has been retired. If this returns seconds, `resume` after them."""
        self.last_failure = error
        if self._waiters:
            first = self._waiters[0]
            first.failures_seen += 1
            # Another start may yet serve it, but not once as many as are kept warm have failed.
            if len(self._waiters) > len(self._starting) or first.failures_seen > self._warm_target:
                self._serve_first(error)
        if self._is_backing_off:
            return None
        self._is_backing_off = True
        self._backoff = next_backoff(self._backoff)
        return self._backoff

    def resume(self) -> None:
        self._is_backing_off = False

    def enqueue(self, waiter: Waiter[T]) -> None:
        bisect.insort(self._waiters, waiter, key=lambda each: each.ticket)
        self._hand_out()

    def withdraw(self, waiter: Waiter[T]) -> None:
        """The caller has given up. If it had been given a sandbox, it has not used that, which is warm again."""
        if waiter.outcome is None:
            self._waiters.remove(waiter)
        elif not isinstance(waiter.outcome, Exception) and waiter.outcome in self._leased:
            self._leased.remove(waiter.outcome)
            self._warm.appendleft(waiter.outcome)
            self._hand_out()

    def retire(self, sandbox: T) -> None:
        """It is to be destroyed, and counts towards the limit until it is forgotten."""
        self._starting.discard(sandbox)
        self._leased.discard(sandbox)
        self._closing.add(sandbox)

    def forget(self, sandbox: T) -> None:
        self._closing.discard(sandbox)

    def close(self, refusal: Callable[[], Exception]) -> list[T]:
        """Turn away the callers who wait, and return every sandbox that is still to be destroyed."""
        self.is_closed = True
        while self._waiters:
            self._serve_first(refusal())
        for phase in (self._starting, self._warm, self._leased):
            self._closing.update(phase)
            phase.clear()
        return list(self._closing)

    def _hand_out(self) -> None:
        while self._waiters and self._warm:
            sandbox = self._warm.popleft()
            self._leased.add(sandbox)
            self._serve_first(sandbox)

    def _serve_first(self, outcome: T | Exception) -> None:
        waiter = self._waiters.popleft()
        waiter.outcome = outcome
        waiter.wake()


def next_backoff(seconds: float) -> float:
    return min(max(2 * seconds, _FIRST_BACKOFF), _LONGEST_BACKOFF)
