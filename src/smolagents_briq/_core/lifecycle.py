"""The four states of an executor, and the one table by which it moves. There is no I/O here.

creating ──▶ ready ──▶ poisoned ──▶ destroyed
    └─────────────────────▲
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable

from .._errors import ExecutorUnusable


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


TRANSITIONS = {
    (Lifecycle.CREATING, Lifecycle.READY),
    (Lifecycle.CREATING, Lifecycle.POISONED),
    (Lifecycle.READY, Lifecycle.POISONED),
    (Lifecycle.POISONED, Lifecycle.DESTROYED),
}


class StateMachine:
    def __init__(self, on_move: Callable[[Lifecycle, Lifecycle], None]) -> None:
        self.state = Lifecycle.CREATING
        self.cause: Exception | None = None  # of the poisoning; the first one is kept
        self._on_move = on_move
        self._lock = threading.RLock()  # a destroy is confirmed in its own thread

    def move(self, target: Lifecycle, cause: Exception | None = None) -> None:
        """Move there if the table allows. If not, someone else got further first."""
        with self._lock:
            source = self.state
            if (source, target) in TRANSITIONS:
                self.cause = self.cause or cause
                self.state = target
                self._on_move(source, target)

    def poison(self, cause: Exception) -> None:
        self.move(Lifecycle.POISONED, cause)

    def check_ready(self) -> None:
        if self.state is not Lifecycle.READY:
            raise self.unusable() from self.cause

    def unusable(self) -> ExecutorUnusable:
        if self.cause is None:
            return ExecutorUnusable("This executor is unusable until started: use `async with`, or await start().")
        return ExecutorUnusable(
            f"This executor is unusable ({self.state}); make a new one. "
            f"The first cause was {type(self.cause).__name__}: {self.cause}"
        )
