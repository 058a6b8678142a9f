"""A pool of warm sandboxes, each of which serves one lease.

The ledger decides, and the pool acts: after each change, `_top_up` starts what the ledger asks for.
The slow work runs in the pool's own task group, so any task may leave what another entered.
"""

from __future__ import annotations

import contextvars
import inspect
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Self

import anyio
import anyio.lowlevel

from .._concurrency.tasks import TaskRunner
from .._concurrency.threads import await_user, wait_shielded
from .._core.events import OnEvent, check_callback
from .._core.lifecycle import Lifecycle
from .._core.owner import owner_of
from .._errors import ExecutorError, ExecutorUnusable, PoolTimeout, SetupError, raise_with_cleanup
from .._executors.public import AsyncBriqExecutor, BriqExecutor
from .._limits import check_count, check_seconds
from .._telemetry import logger
from .ledger import Ledger, PoolStats, Waiter, next_backoff

_UNWIND_SECONDS = 5.0
_PROBE_GRACE = 2.0  # so that a lease with no time to wait can still take a warm sandbox


class ExecutorPool:
    """Keeps `warm` executors started, and never lets more than `limit` sandboxes exist.

    `factory` returns a new, unstarted `AsyncBriqExecutor`. `prepare` is an async function that is given each one
    once it has started, and before it counts as warm. If it raises, that is a failed start. `on_event` is
    given the events of every executor, as well as any callback of that executor's own.

    Use the pool with `async with`: leaving it destroys every sandbox, leased ones too, and raises the errors of
    those that it could not (several in a group).

    The constructor raises `TypeError` or `ValueError` for a bad argument.
    """

    def __init__(
        self,
        factory: Callable[[], AsyncBriqExecutor],
        *,
        warm: int,
        limit: int,
        prepare: Callable[[AsyncBriqExecutor], Awaitable[object]] | None = None,
        on_event: OnEvent | None = None,
    ) -> None:
        if not callable(factory) or isinstance(factory, AsyncBriqExecutor):
            raise TypeError("factory must be a function that returns a new AsyncBriqExecutor")
        if prepare is not None and not callable(prepare):
            raise TypeError(f"prepare must be an async function that takes an executor, not {prepare!r}")
        self._factory = factory
        self._prepare = prepare
        self._on_event = check_callback(on_event)
        warm = check_count("warm", warm, least=0)
        self._ledger: Ledger[AsyncBriqExecutor] = Ledger(warm, check_count("limit", limit, least=max(1, warm)))
        self._tickets = itertools.count()
        self._tasks = TaskRunner()

    def stats(self) -> PoolStats:
        """The present counts."""
        return self._ledger.stats()

    def lease(self, timeout: float | None = None) -> AbstractAsyncContextManager[AsyncBriqExecutor]:
        """`async with pool.lease() as executor`: a ready executor, which is destroyed afterwards.

        Callers are served in order. Raises `PoolTimeout` after waiting `timeout` seconds, the error of a
        start that failed meanwhile, or `ExecutorUnusable` if the pool is not open.
        """
        if timeout is None:
            timeout = math.inf
        elif timeout != 0:
            timeout = check_seconds("timeout", timeout)
        return self._lease(timeout)

    async def __aenter__(self) -> Self:
        if self._tasks.loop is not None:
            raise ExecutorUnusable("This pool has been opened before. Make a new one.")
        self._tasks.open()
        # The pool's task can also end without `__aexit__`, when all of the loop's tasks are cancelled.
        self._tasks.finished.add_done_callback(lambda _: self._ledger.close(_not_open))
        self._context = contextvars.copy_context()  # a start belongs to no one caller
        self._top_up()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_inherited():
            return
        closes = {executor: owner_of(executor).begin_close() for executor in self._ledger.close(_not_open)}
        self._tasks.close()
        failures = []
        for executor, destroyed in closes.items():
            try:
                await owner_of(executor).wait_destroyed(destroyed, shield=True)
                self._ledger.forget(executor)
            except Exception as failure:
                failures.append(failure)
        await wait_shielded(self._tasks.finished, _UNWIND_SECONDS)
        if failures:
            several = ExceptionGroup("some of the pool's sandboxes may still exist", failures)
            raise_with_cleanup(error, several if len(failures) > 1 else failures[0])

    @asynccontextmanager
    async def _lease(self, timeout: float) -> AsyncIterator[AsyncBriqExecutor]:
        executor = await self._acquire(timeout)
        try:
            yield executor
        finally:
            if not self._is_inherited():
                self._retire(executor)
                with suppress(Exception):  # It has been logged, and the pool goes on trying.
                    await owner_of(executor).close(shield=True)
                    self._forget(executor)

    def _is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave its parent's sandboxes alone."""
        return self._tasks.loop is not None and self._tasks.loop.is_inherited

    async def _acquire(self, timeout: float) -> AsyncBriqExecutor:
        await anyio.lowlevel.checkpoint()
        deadline = anyio.current_time() + timeout
        ticket = next(self._tickets)
        # Every sandbox in the pool may have died in its sleep. If new ones are dead too, that is a fault to report.
        for _ in range(self._ledger.limit + 2):
            if self._tasks.loop is None or self._ledger.is_closed:
                raise _not_open()
            if not self._tasks.loop.is_current:
                raise ExecutorUnusable("This pool is unusable outside the event loop that opened it.")
            # A caller whose sandbox turned out to be dead keeps its ticket, and so its place in the queue.
            if executor := await self._take_turn(ticket, deadline):
                return executor
        raise SetupError("The pool's sandboxes start, and are dead by the time that they are leased.")

    async def _take_turn(self, ticket: int, deadline: float) -> AsyncBriqExecutor | None:
        """Wait for an executor, and return it unless it has died."""
        served = anyio.Event()
        waiter: Waiter[AsyncBriqExecutor] = Waiter(ticket, served.set)
        self._ledger.enqueue(waiter)
        try:
            self._top_up()
            if waiter.outcome is None:
                with anyio.CancelScope(deadline=deadline):
                    await served.wait()
            if isinstance(waiter.outcome, AsyncBriqExecutor):
                return waiter.outcome if await self._probe(waiter.outcome, deadline) else None
        except BaseException:
            self._ledger.withdraw(waiter)
            raise
        if waiter.outcome is not None:
            raise waiter.outcome
        self._ledger.withdraw(waiter)
        raise PoolTimeout(f"No sandbox became free in time: {self.stats()}") from self._ledger.last_failure

    async def _probe(self, executor: AsyncBriqExecutor, deadline: float) -> bool:
        owner = owner_of(executor)
        scope = anyio.CancelScope(deadline=max(deadline, anyio.current_time() + _PROBE_GRACE))
        with suppress(ExecutorError), scope:
            if await owner.call("ping", owner.session.is_alive) and not self._ledger.is_closed:
                return True
        logger.info("Sandbox %s was lost while warm, and is being replaced", owner.sandbox.label)
        self._retire(executor)
        self._top_up()
        if scope.cancelled_caught:
            raise PoolTimeout("The warm sandbox did not answer in time.")
        return False

    def _top_up(self) -> None:
        while self._ledger.needs_another():
            try:
                executor = self._context.run(self._new_executor)
            except Exception as error:
                self._note_failure(error)
            else:
                self._ledger.begin_start(executor)
                self._spawn(self._start, executor)

    def _new_executor(self) -> AsyncBriqExecutor:
        executor: object = self._factory()
        if isinstance(executor, BriqExecutor):  # an easy slip, and it has a sandbox already
            owner_of(executor).begin_close()
        if (
            not isinstance(executor, AsyncBriqExecutor)
            or not owner_of(executor).is_new
            or self._ledger.is_starting(executor)
        ):
            raise TypeError(f"The pool's factory must return a new, unstarted AsyncBriqExecutor, not {executor!r}")
        owner_of(executor).recorder.events.subscribe(self._on_event)
        return executor

    async def _start(self, executor: AsyncBriqExecutor) -> None:
        try:
            await executor.start()
            if self._prepare:
                await self._run_prepare(self._prepare, executor)
        except Exception as error:
            if not self._ledger.is_closed:
                self._retire(executor)
                self._note_failure(error)
        else:
            self._ledger.finish_start(executor)
        self._top_up()

    async def _run_prepare(self, prepare: Callable[..., Awaitable[object]], executor: AsyncBriqExecutor) -> None:
        preparing = prepare(executor)
        if not inspect.isawaitable(preparing):
            raise TypeError(f"The pool's prepare must be an async function, and it returned {preparing!r}")
        try:
            await await_user(preparing)
        except SystemExit as error:
            raise SetupError(f"The pool's prepare raised {error!r}") from error
        owner_of(executor).machine.check_ready()  # It may have caught the error that poisoned the executor.

    def _note_failure(self, error: Exception) -> None:
        logger.warning("A pool's sandbox failed to start: %s", error)
        if pause := self._ledger.fail_start(error):
            self._spawn(self._resume_after, pause)

    async def _resume_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self._ledger.resume()
        self._top_up()

    def _retire(self, executor: AsyncBriqExecutor) -> None:
        if not self._ledger.is_closed:  # Otherwise it is among those that closing the pool destroys.
            self._ledger.retire(executor)
            self._spawn(self._destroy, executor)

    async def _destroy(self, executor: AsyncBriqExecutor) -> None:
        """Try until it succeeds, since a sandbox that may exist counts towards the limit."""
        delay = 0.0
        while executor.lifecycle is not Lifecycle.DESTROYED:
            await anyio.sleep(delay)
            delay = next_backoff(delay)
            with suppress(Exception):
                await executor.aclose()
        self._forget(executor)

    def _forget(self, executor: AsyncBriqExecutor) -> None:
        self._ledger.forget(executor)
        self._top_up()

    def _spawn(self, function: Callable[[Any], Awaitable[None]], argument: object) -> None:
        self._context.run(self._tasks.start_unattended, function, argument)


def _not_open() -> ExecutorUnusable:
    return ExecutorUnusable("This pool is unusable: it is closed, or was never opened with `async with`.")
