"""Nothing left behind: owning a sandbox from its create to its confirmed destruction.

Both run in threads that the interpreter waits for, and the destroy starts before any await. So no
cancellation can stop either one, not even `task.cancel()`, which pierces anyio's shields.
"""

from __future__ import annotations

import threading
from concurrent import futures
from concurrent.futures import Future

import anyio

from .._backends.protocol import Sandbox
from .._errors import ExecutorError, ExecutorUnusable, SetupError
from .._limits import Limits
from .._telemetry import logger, span
from .._threads import start_thread, wait, wait_shielded
from .lifecycle import Lifecycle, StateMachine

_COURTESY = 1.0  # how long a cancelled caller stays, since most destroys end by then


class Tenure:
    def __init__(self, sandbox: Sandbox, lifecycle: StateMachine, limits: Limits) -> None:
        self._sandbox = sandbox
        self._lifecycle = lifecycle
        self._limits = limits
        self._abandoned = threading.Event()
        self._creating: Future[None] | None = None
        self._destroying: Future[None] | None = None
        self._lock = threading.RLock()

    @property
    def is_creating(self) -> bool:
        return self._creating is not None and not self._creating.done()

    async def create(self) -> None:
        timeout = self._limits.create_timeout
        with span("create", self._sandbox):
            with self._lock:
                if self._abandoned.is_set():
                    raise self._lifecycle.unusable()
                self._creating = start_thread(self._sandbox.create, timeout, self._abandoned, daemon=False)
            with anyio.move_on_after(timeout):
                await wait(self._creating)
                return self._creating.result()
            raise SetupError(
                f"Sandbox {self._sandbox.label} was not created in {timeout:g} s (create_timeout). "
                "It will be destroyed if it appears."
            )

    def begin_destroy(self) -> Future[None]:
        """From any thread. It joins a destroy that is under way, and retries one that failed."""
        with self._lock:
            self._lifecycle.poison(ExecutorUnusable("It was closed."))
            self._abandoned.set()
            if self._destroying is None or (self._destroying.done() and self._destroying.exception()):
                self._destroying = start_thread(self._destroy, daemon=False)
            return self._destroying

    async def see_through(self, destroying: Future[None], *, shield: bool, spent: float = 0) -> None:
        timeout = max(0, self._limits.cleanup_timeout - spent)
        with anyio.move_on_after(timeout, shield=shield):
            await wait_shielded(destroying, min(_COURTESY, timeout))
            await wait(destroying)
        self._conclude(destroying)

    def see_through_blocking(self, destroying: Future[None]) -> None:
        futures.wait([destroying], min(self._limits.cleanup_timeout, threading.TIMEOUT_MAX))
        self._conclude(destroying)

    def _conclude(self, destroying: Future[None]) -> None:
        """Raise the destroy's error, or our own if it has not ended by now."""
        if destroying.done():
            return destroying.result()
        self._destroying = None  # so that a retry does not wait for it again
        error = ExecutorError(
            f"Sandbox {self._sandbox.label} was not destroyed in {self._limits.cleanup_timeout:g} s "
            "(cleanup_timeout), and may still exist. Close the executor again, or destroy it by hand."
        )
        logger.error("%s", error)
        raise error

    def _destroy(self) -> None:
        with span("cleanup", self._sandbox):
            if self._creating is not None:
                self._creating.exception()  # waits for it
            try:
                self._sandbox.destroy(self._limits.cleanup_timeout)
            except Exception as error:
                warning = f"Sandbox {self._sandbox.label} may still exist. Close again, or destroy it by hand."
                logger.error("%s The cause: %r", warning, error)
                error.add_note(warning)
                raise
            self._lifecycle.move(Lifecycle.DESTROYED)
