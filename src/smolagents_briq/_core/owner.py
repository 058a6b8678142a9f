"""The task that owns one sandbox, from its set-up to its cleanup."""

from __future__ import annotations

import contextvars
import errno
import functools
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from .._backends.protocol import Sandbox
from .._backends.usage import Usage
from .._concurrency.tasks import Call, TaskRunner
from .._concurrency.threads import wait, wait_shielded
from .._errors import ExecutorUnusable, ProtocolError, SetupError, raise_with_cleanup
from .._limits import Limits
from .._telemetry import logger
from .calls import served_call
from .lifecycle import Lifecycle, StateMachine, Trigger
from .provisioning import Provisioner
from .recorder import Recorder
from .session import Session

T = TypeVar("T")

CANCEL_GRACE = 1.0  # how long a cancelled caller stays, since most destroys have ended by then
_CREATE_GRACE = 0.5  # the same, when the destroy has to wait for a create
MORE_DESCRIPTORS = "Close some files or executors, or raise the limit on open files (`ulimit -n`)."

# The turns on whose behalf the current code runs. A host tool and `on_output` inherit it from their action.
_enclosing_turns: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("turns", default=())


class SandboxOwner:
    """Runs a sandbox's set-up, its calls and the stopping of its actions, each as a child of one task.

    Calls run one at a time, in order, once set-up has ended. Interrupting and closing do not wait in that queue,
    and work from any thread. The owner holds no reference to its executor, so a forgotten one is collected.
    """

    def __init__(
        self, sandbox: Sandbox, limits: Limits, secrets: list[str], *, recover: bool, rich_values: bool
    ) -> None:
        self.sandbox = sandbox
        self.recorder = Recorder(sandbox, secrets)
        self.machine = StateMachine(recover, self._on_move)
        self.tasks = TaskRunner()
        self._provisioner = Provisioner(sandbox, self.machine, self.tasks, self.recorder, limits)
        self.session = Session(
            sandbox,
            self.machine,
            self.tasks,
            self.recorder,
            limits,
            secrets,
            recover=recover,
            rich_values=rich_values,
        )
        self._started_at: float | None = None
        self._destroyed_at: float | None = None
        self._setting_up: Call[None] | None = None
        self._queue: anyio.Semaphore  # made by `start`, for the event loop that it runs in
        self._turn: object = None  # identifies the call that is running

    @property
    def is_new(self) -> bool:
        """Whether it has been neither started nor closed."""
        return self._setting_up is None and self.machine.state is Lifecycle.CREATING

    async def start(self, set_up: Callable[[], Awaitable[None]]) -> None:
        """Spawn the task and run `set_up` in it, or join the start that is under way. A failure closes."""
        if not self.is_new:
            if self._setting_up and self.machine.state is Lifecycle.CREATING:
                await self._join(self._setting_up)
            return self.machine.check_ready()
        self._queue = anyio.Semaphore(0, max_value=1, fast_acquire=True)
        self.recorder.events.open()
        self._started_at = time.monotonic()
        self.tasks.open()
        self._setting_up = self.tasks.start(self._set_up, set_up)
        try:
            await self._join(self._setting_up)
        except BaseException as error:
            cause = error if isinstance(error, Exception) else ExecutorUnusable("Set-up was cancelled.")
            self.machine.report(Trigger.START_FAILED, cause)
            if self._provisioner.is_creating:  # A create cannot be stopped, so what it makes is destroyed later.
                await wait_shielded(self.begin_close(), _CREATE_GRACE)
            else:
                await self.close_after(error)
            raise

    async def create(self) -> None:
        """Create the sandbox, and give it a child task for whatever it needs the host to serve."""
        await self._provisioner.create()
        self.tasks.start_unattended(self.sandbox.serve, self.recorder.record)

    async def call(self, name: str, function: Callable[..., Awaitable[T]], *args: Any, **attributes: str) -> T:
        """Await `function(*args)` in a child task, in its turn, inside a span with that name and attributes."""
        if self._is_called_by_own_turn():
            raise ExecutorUnusable(
                "An executor's own host tool or on_output cannot call it, since the action is waiting for them. "
                "They can interrupt or close it, and a host tool can upload, download and list files."
            )
        return await self._in_child_task(self._take_turn, name, function, args, attributes)

    async def transfer(self, name: str, function: Callable[..., Awaitable[T]], *args: Any, **attributes: str) -> T:
        """The same as `call`, but from one of the running action's host tools it goes ahead, beside that action."""
        transfer: Callable[..., Awaitable[T]] | None = self._transfer_beside_action()
        if transfer:
            perform = functools.partial(self._perform, name, function, args, attributes)
            return await self._in_child_task(transfer, perform)
        return await self.call(name, function, *args, **attributes)

    def call_from_thread(self, call: Call[T]) -> T:
        """Make a call to one of the executor's async methods through the portal, and block until it ends."""
        self._check_usable()
        self._refuse_on_loop()
        if self.tasks.portal is None:
            raise self.machine.unusable()
        with self._explaining_cancellation():
            return self.tasks.run_from_thread(call)

    def usage(self) -> Usage:
        end = self._destroyed_at or time.monotonic()
        return self.session.usage(seconds=end - (self._started_at or end))

    def interrupt(self) -> None:
        if (scope := self.session.interrupt) and self.tasks.loop:
            self.tasks.loop.call(scope.cancel)

    def adopt(self, other: SandboxOwner) -> None:
        """Have the other sandbox closed with this one, and its events passed on. It must not have started."""
        self._provisioner.adopt(other)
        if self.recorder.events.callbacks:
            other.recorder.events.subscribe(self.recorder.events.put)

    def begin_close(self) -> futures.Future[None]:
        """Cancel every call and start the destroy, which nothing can then stop. The future gives its outcome."""
        self.machine.report(Trigger.CLOSED, ExecutorUnusable("It was closed."))
        self.tasks.close()
        # The last events have to wait for the callback and for the running call, so those must not wait for them.
        holds_up_events = self.recorder.events.is_called_by_callback or self._is_called_by_own_turn()
        return self._provisioner.begin_destroy(waits_for_events=not holds_up_events)

    async def close(self, *, shield: bool = False) -> None:
        if not self._is_inherited():
            await self.wait_destroyed(self.begin_close(), shield=shield)

    async def close_after(self, error: BaseException | None) -> None:
        """Close on the way out of a block, even a cancelled one, without hiding the block's own error."""
        try:
            await self.close(shield=True)
        except Exception as failure:
            raise_with_cleanup(error, failure)

    async def wait_destroyed(self, destroyed: futures.Future[None], *, shield: bool) -> None:
        await wait_shielded(destroyed, CANCEL_GRACE)
        if not destroyed.done():
            with anyio.CancelScope(shield=shield):
                await wait(destroyed)
        if self._is_on_loop() and not self._is_called_by_own_turn():
            await wait_shielded(self.tasks.finished, CANCEL_GRACE)
        destroyed.result()

    def close_from_thread(self) -> None:
        if self._is_inherited():
            return
        if self.machine.state is not Lifecycle.DESTROYED and not self._is_called_by_own_turn():
            self._refuse_on_loop()
        destroyed = self.begin_close()
        if not self._is_on_loop():  # An async host tool may close its executor, but must not block the loop.
            destroyed.result()

    def on_executor_collected(self) -> None:
        if self._is_inherited() or self._provisioner.is_closing:
            return
        self.tasks.close()
        self.recorder.events.close(0)
        if self.sandbox.may_exist:
            label = self.sandbox.label
            text = f"An executor was never closed, so its sandbox {label} was not destroyed. Use `with`."
            warnings.warn(text, ResourceWarning, stacklevel=1)

    def _on_move(self, old: Lifecycle, new: Lifecycle, event: Trigger) -> None:
        if new is Lifecycle.DESTROYED:
            self._destroyed_at = time.monotonic()
        # Closing passes through the poisoned state, but in a log that word would read as a fault.
        move = {Trigger.CLOSED: "closing", Trigger.DESTROY_CONFIRMED: "destroyed"}.get(event, f"{old} -> {new}")
        logger.info("Sandbox %s: %s", self.sandbox.label, move)
        self.recorder.record("state", old=old.value, new=new.value, cause=event.name.lower())

    async def _set_up(self, set_up: Callable[[], Awaitable[None]]) -> None:
        try:
            await set_up()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise SetupError(f"Set-up failed: {error}. {MORE_DESCRIPTORS}") from error
        self.machine.report(Trigger.STARTED)
        self.machine.check_ready()  # Another thread may have closed it.
        self._queue.release()

    async def _join(self, setting_up: Call[None]) -> None:
        await wait(setting_up.future)
        with self._explaining_cancellation():
            setting_up.future.result()

    def _transfer_beside_action(self) -> Callable[..., Awaitable[Any]] | None:
        """What makes the caller's transfer during the running action, or None if it has to wait for its turn."""
        calls = self.session.calls
        if calls is None or not self._is_on_loop():
            return None
        if self._is_called_by_own_turn():  # The caller is a host tool, one whose call has ended, or `on_output`.
            served = served_call.get()
            return served.transfer if served and served in calls.served else None
        if self.tasks.current_call:  # It came through the portal, from a thread that a tool may have started.
            return next((served.transfer_for_thread for served in calls.served if served.admits_any_thread), None)
        return None

    async def _in_child_task(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        self._check_usable()
        if not self._is_on_loop():
            raise ExecutorUnusable(
                "This executor is unusable outside the event loop that started it, but to close it."
            )
        with self._explaining_cancellation():
            return await self.tasks.run(function, *args)

    async def _take_turn(
        self, name: str, function: Callable[..., Awaitable[T]], args: tuple[Any, ...], attributes: dict[str, str]
    ) -> T:
        async with self._queue:
            await self.session.wait_stopped()
            self.machine.check_ready()
            if (call := self.tasks.current_call) and call.is_cancelled:
                # A thread that gave up while the loop was paused has raised already, and its cancellation
                # may be queued behind this task.
                raise futures.CancelledError
            self._turn = object()
            _enclosing_turns.set((*_enclosing_turns.get(), self._turn))
            try:
                return await self._perform(name, function, args, attributes)
            finally:
                self._turn = None

    async def _perform(
        self, name: str, function: Callable[..., Awaitable[T]], args: tuple[Any, ...], attributes: dict[str, str]
    ) -> T:
        try:
            with self.recorder.span(name, **attributes):
                return await function(*args)
        except ProtocolError as error:
            self.machine.report(Trigger.MALFORMED_REPLY, error)
            raise

    @contextmanager
    def _explaining_cancellation(self) -> Iterator[None]:
        """Give a call that was cut off by a close, or by the end of its loop, an error that says so."""
        try:
            yield
        except futures.CancelledError:
            if self.machine.cause:
                raise self.machine.unusable() from self.machine.cause
            raise ExecutorUnusable(
                "This executor is unusable: the event loop that started it has ended, has had all of its tasks "
                "cancelled, or was left behind by a fork."
            ) from None

    def _check_usable(self) -> None:
        if self._setting_up is None or self.machine.cause:
            raise self.machine.unusable() from self.machine.cause

    def _refuse_on_loop(self) -> None:
        if self._is_on_loop():
            raise ExecutorUnusable(
                "A blocking call would deadlock here, on the executor's own event loop thread. Await the "
                "executor's own methods, and run the agent with `await run_agent(agent, task)`."
            )

    def _is_called_by_own_turn(self) -> bool:
        return self._turn in _enclosing_turns.get()

    def _is_on_loop(self) -> bool:
        return self.tasks.loop is not None and self.tasks.loop.is_current

    def _is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave its parent's sandbox alone."""
        return self.tasks.loop is not None and self.tasks.loop.is_inherited


class Owned:
    """The base of the executors, each of which is a public face of one `SandboxOwner`."""

    _owner: SandboxOwner


def owner_of(executor: Owned) -> SandboxOwner:
    """The way in for the pool and for agents' runs, which need more than an executor makes public."""
    return executor._owner  # noqa: SLF001
