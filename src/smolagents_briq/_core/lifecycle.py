"""The four states of a sandbox's executor, what can happen to it, and the table that joins the two.

    creating ──▶ ready ──▶ poisoned ──▶ destroyed
        └─────────────────────▲

Other modules only report events. The table decides what follows, so it is the one place that poisons.
There is no I/O here.
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable

from .._errors import ExecutorError, ExecutorUnusable


class Lifecycle(enum.StrEnum):
    """Where an executor stands. It only moves forward."""

    CREATING = "creating"
    """Not yet started, or setting up."""
    READY = "ready"
    """Takes calls."""
    POISONED = "poisoned"
    """Runs nothing more, and may still own a sandbox: close it."""
    DESTROYED = "destroyed"
    """The backend confirmed that the sandbox is gone, or none was ever made."""


class Trigger(enum.Enum):
    """An event in a sandbox's life, which may move its executor to another state."""

    STARTED = enum.auto()
    START_FAILED = enum.auto()
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()
    KERNEL_DIED = enum.auto()
    STOPPED = enum.auto()
    RESTART_FAILED = enum.auto()
    REPLY_LOST = enum.auto()
    UNREACHABLE = enum.auto()
    MALFORMED_REPLY = enum.auto()
    CLOSED = enum.auto()
    DESTROY_CONFIRMED = enum.auto()


CREATING, READY, POISONED, DESTROYED = Lifecycle

# Another thread may close an executor at any moment, so these can be reported after it has moved on.
_LATE_EVENTS = [event for event in Trigger if event is not Trigger.DESTROY_CONFIRMED]

# For a state and an event, this gives the next state: first without `recover`, and then with it.
TRANSITIONS: dict[tuple[Lifecycle, Trigger], tuple[Lifecycle, Lifecycle]] = {
    (CREATING, Trigger.STARTED): (READY, READY),
    (CREATING, Trigger.START_FAILED): (POISONED, POISONED),
    (CREATING, Trigger.CLOSED): (POISONED, POISONED),
    (READY, Trigger.TIMED_OUT): (POISONED, READY),
    (READY, Trigger.INTERRUPTED): (POISONED, READY),
    (READY, Trigger.KERNEL_DIED): (POISONED, READY),
    (READY, Trigger.STOPPED): (POISONED, READY),
    (READY, Trigger.REPLY_LOST): (POISONED, READY),
    (READY, Trigger.RESTART_FAILED): (POISONED, POISONED),
    (READY, Trigger.UNREACHABLE): (POISONED, POISONED),
    (READY, Trigger.MALFORMED_REPLY): (POISONED, POISONED),
    (READY, Trigger.START_FAILED): (POISONED, POISONED),  # The caller was cancelled just as set-up ended.
    (READY, Trigger.CLOSED): (POISONED, POISONED),
    (POISONED, Trigger.DESTROY_CONFIRMED): (DESTROYED, DESTROYED),
    **{(POISONED, event): (POISONED, POISONED) for event in _LATE_EVENTS},
    **{(DESTROYED, event): (DESTROYED, DESTROYED) for event in _LATE_EVENTS},
}

_fatal_errors: weakref.WeakSet[ExecutorError] = weakref.WeakSet()


class IllegalTransition(AssertionError):
    """An event was reported in a state in which it cannot happen, which is a bug in this library."""


class StateMachine:
    """One executor's state, which changes only as `TRANSITIONS` says. Any thread may report to it."""

    def __init__(self, recover: bool, on_move: Callable[[Lifecycle, Lifecycle, Trigger], None]) -> None:
        self.state = CREATING
        self.cause: Exception | None = None  # the error that poisoned it
        self._recover = recover
        self._on_move = on_move
        self._lock = threading.RLock()

    def report(self, event: Trigger, error: Exception | None = None) -> None:
        """Move as the table says. If that poisons the executor, `error` becomes the cause."""
        with self._lock:
            source = self.state
            if (source, event) not in TRANSITIONS:
                raise IllegalTransition(f"{event.name} cannot happen to an executor that is {source}")
            by_default, with_recover = TRANSITIONS[source, event]
            target = with_recover if self._recover else by_default
            if target is source:
                return
            if target is POISONED:
                self.cause = error
                if isinstance(error, ExecutorError):
                    _fatal_errors.add(error)
            self.state = target
            self._on_move(source, target, event)

    def check_ready(self) -> None:
        if self.state is not READY:
            raise self.unusable() from self.cause

    def unusable(self) -> ExecutorUnusable:
        if self.cause is None:
            return ExecutorUnusable("This executor is unusable until started: use `async with`, or await start().")
        return ExecutorUnusable(
            f"This executor is unusable ({self.state}); make a new one. "
            f"The first cause was {type(self.cause).__name__}: {self.cause}"
        )


def find_fatal(error: BaseException | None) -> ExecutorError | None:
    """The error that poisoned an executor, if it is this one or among those that led to this one."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, ExecutorError) and error in _fatal_errors:
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
