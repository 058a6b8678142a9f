"""Creating a sandbox and destroying it, where no cancellation can reach.

Both run in threads, and the destroy starts before any await. So it happens after `task.cancel()`, which pierces
anyio's shields, and after the event loop has ended.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol

import anyio

from .._backends.protocol import Sandbox
from .._concurrency.tasks import TaskRunner
from .._concurrency.threads import call_into, start_thread, wait
from .._errors import ExecutorError, SetupError
from .._limits import Limits
from .._telemetry import logger
from .lifecycle import Lifecycle, StateMachine, Trigger
from .recorder import Recorder

_DELIVERY_SECONDS = 5.0  # how long closing waits for `on_event` to be given the last events
_UNWIND_SECONDS = 1.0  # and before that, for the calls that it has cut off, which are recorded as they end


class Dependent(Protocol):
    """The owner of a sandbox that must not outlive another."""

    machine: StateMachine

    def begin_close(self) -> Future[None]: ...


class Provisioner:
    """Sees to it that a sandbox which may exist is destroyed, or else named in an error and an ERROR line.

    A backend's call may never return, so it runs in a daemon thread. The interpreter's exit waits for a second
    thread instead, which watches the destroy for `cleanup_timeout`.
    """

    def __init__(
        self, sandbox: Sandbox, machine: StateMachine, tasks: TaskRunner, recorder: Recorder, limits: Limits
    ) -> None:
        self._sandbox = sandbox
        self._machine = machine
        self._tasks = tasks
        self._recorder = recorder
        self._limits = limits
        self._abandoned = threading.Event()
        self._creating: Future[None] | None = None
        self._destroying: Future[None] | None = None
        self._watching: Future[None] | None = None
        self._delivering: Future[None] | None = None
        self._dependents: list[Dependent] = []
        self._lock = threading.RLock()

    @property
    def is_creating(self) -> bool:
        return self._creating is not None and not self._creating.done()

    @property
    def is_closing(self) -> bool:
        """Whether a destroy, or the delivery of its events, is under way."""
        return any(step and not step.done() for step in (self._watching, self._delivering))

    async def create(self) -> None:
        timeout = self._limits.create_timeout
        with self._recorder.span("create"):
            with self._lock:
                if self._abandoned.is_set():
                    raise self._machine.unusable()
                self._creating = start_thread(self._sandbox.create, timeout, self._abandoned)
            with anyio.move_on_after(timeout):
                await wait(self._creating)
                return self._creating.result()
            raise SetupError(
                f"Sandbox {self._sandbox.label} was not created in {timeout:g} s (create_timeout). "
                "It will be destroyed if it appears."
            )

    def adopt(self, dependent: Dependent) -> None:
        """Count our sandbox as destroyed only once that one is, too."""
        with self._lock:
            if self._abandoned.is_set():
                raise self._machine.unusable()
            living = [each for each in self._dependents if each.machine.state is not Lifecycle.DESTROYED]
            self._dependents = [*living, dependent]

    def begin_destroy(self, *, waits_for_events: bool) -> Future[None]:
        """Start a destroy, unless one is under way or has succeeded. Any thread may call this.

        The future has the backend's outcome, or our own error if that does not come within `cleanup_timeout`.
        """
        with self._lock:
            self._abandoned.set()
            if self._destroying is None or _has_failed(self._destroying):
                self._destroying, self._watching = _start_or_call(self._destroy, daemon=True), None
            if self._watching is None or _has_failed(self._watching):
                self._watching = _start_or_call(self._watch, self._destroying, daemon=False)
                if self._recorder.events.delivery:
                    self._delivering = _start_or_call(self._deliver_last_events, self._watching, daemon=False)
            return self._delivering if self._delivering and waits_for_events else self._watching

    def _destroy(self) -> None:
        with self._recorder.span("cleanup"):
            others = [dependent.begin_close() for dependent in self._dependents]
            if self._creating is not None:
                futures.wait([self._creating])
            try:
                self._sandbox.destroy(self._limits.cleanup_timeout)
            except Exception as error:
                warning = f"Sandbox {self._sandbox.label} may still exist. Close again, or destroy it by hand."
                logger.error("%s The cause: %r", warning, error)
                error.add_note(warning)
                raise
            finally:
                futures.wait(others)
            for other in others:
                other.result()
            self._machine.report(Trigger.DESTROY_CONFIRMED)

    def _watch(self, destroying: Future[None]) -> None:
        timeout = self._limits.cleanup_timeout
        if futures.wait([destroying], min(timeout, threading.TIMEOUT_MAX)).done:
            return destroying.result()
        error = ExecutorError(
            f"Sandbox {self._sandbox.label} was not destroyed in {timeout:g} s (cleanup_timeout), "
            "and may still exist. Close the executor again, or destroy it by hand."
        )
        logger.error("%s", error)
        raise error

    def _deliver_last_events(self, watching: Future[None]) -> None:
        watching.result()
        if self._tasks.loop and not self._tasks.loop.has_stopped:
            futures.wait([self._tasks.finished], _UNWIND_SECONDS)
        self._recorder.events.close(_DELIVERY_SECONDS)


def _has_failed(future: Future[None]) -> bool:
    return future.done() and future.exception() is not None


def _start_or_call(function: Callable[..., None], *args: Any, daemon: bool) -> Future[None]:
    try:
        return start_thread(function, *args, daemon=daemon)
    except RuntimeError:  # Python 3.12 starts no thread from an atexit handler, and the destroy must happen.
        future: Future[None] = Future()
        call_into(future, function, *args)
        return future
