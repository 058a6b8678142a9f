"""A pool of warm sandboxes, each of which serves one lease.

All bookkeeping is in plain methods on the event loop, with no await; `_balance` runs after each change.
The slow work runs in the pool's own task group, so any task may leave what another entered.
"""

from __future__ import annotations

import bisect
import contextvars
import inspect
import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import anyio
import anyio.lowlevel

from .._concurrency.tasks import TaskRunner
from .._concurrency.threads import await_user, wait_shielded
from .._core.lifecycle import Lifecycle
from .._core.owner import owner_of
from .._errors import ExecutorError, ExecutorUnusable, PoolTimeout, SetupError, raise_with_cleanup
from .._executors.public import AsyncBriqExecutor, BriqExecutor
from .._limits import check_count, check_seconds
from .._telemetry import logger

_FIRST_BACKOFF = 0.2
_LONGEST_BACKOFF = 15.0
_UNWIND_SECONDS = 5.0
_PROBE_GRACE = 2.0  # so that a lease with no time to wait can still take a warm sandbox


class PoolStats(NamedTuple):
    """How many sandboxes are in each phase, and how many callers are waiting for one."""

    starting: int
    warm: int
    leased: int
    closing: int
    waiting: int


@dataclass(eq=False)
class _Waiter:
    """A caller in the queue for a lease. Lower tickets are served first."""

    ticket: int
    failures_seen: int = 0
    served: anyio.Event = field(default_factory=anyio.Event)
    outcome: AsyncBriqExecutor | Exception | None = None

    def serve(self, outcome: AsyncBriqExecutor | Exception) -> None:
        self.outcome = outcome
        self.served.set()


class ExecutorPool:
    """Keeps `warm` executors started, and never lets more than `limit` sandboxes exist.

    `factory` returns a new, unstarted `AsyncBriqExecutor`. `prepare` is an async function that is given each one
    once it has started, and before it counts as warm. If it raises, that is a failed start.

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
    ) -> None:
        if not callable(factory) or isinstance(factory, AsyncBriqExecutor):
            raise TypeError("factory must be a function that returns a new AsyncBriqExecutor")
        if prepare is not None and not callable(prepare):
            raise TypeError(f"prepare must be an async function that takes an executor, not {prepare!r}")
        self._factory = factory
        self._prepare = prepare
        self._warm_target = check_count("warm", warm, least=0)
        self._limit = check_count("limit", limit, least=max(1, warm))
        self._starting: set[AsyncBriqExecutor] = set()
        self._warm: deque[AsyncBriqExecutor] = deque()
        self._leased: set[AsyncBriqExecutor] = set()
        self._closing: set[AsyncBriqExecutor] = set()
        self._waiters: deque[_Waiter] = deque()
        self._tickets = itertools.count()
        self._tasks = TaskRunner()
        self._backoff = 0.0
        self._is_backing_off = False
        self._last_failure: Exception | None = None
        self._is_closed = False

    def stats(self) -> PoolStats:
        """The present counts."""
        return PoolStats(*map(len, (self._starting, self._warm, self._leased, self._closing, self._waiters)))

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
        self._tasks.finished.add_done_callback(lambda _: self._stop_serving())  # if all tasks are cancelled
        self._context = contextvars.copy_context()  # a start belongs to no one caller
        self._balance()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_inherited():
            return
        self._stop_serving()
        self._closing.update(self._starting, self._warm, self._leased)
        for phase in (self._starting, self._warm, self._leased):
            phase.clear()
        closes = {executor: owner_of(executor).begin_close() for executor in self._closing}
        self._tasks.close()
        failures = []
        for executor, destroyed in closes.items():
            try:
                await owner_of(executor).wait_destroyed(destroyed, shield=True)
                self._closing.discard(executor)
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

    def _stop_serving(self) -> None:
        self._is_closed = True
        while self._waiters:
            self._waiters.popleft().serve(_not_open())

    def _is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave its parent's sandboxes alone."""
        return self._tasks.loop is not None and self._tasks.loop.is_inherited

    async def _acquire(self, timeout: float) -> AsyncBriqExecutor:
        await anyio.lowlevel.checkpoint()
        deadline = anyio.current_time() + timeout
        ticket = next(self._tickets)
        # Every sandbox in the pool may have died in its sleep. If new ones are dead too, that is a fault to report.
        for _ in range(self._limit + 2):
            if self._tasks.loop is None or self._is_closed:
                raise _not_open()
            if not self._tasks.loop.is_current:
                raise ExecutorUnusable("This pool is unusable outside the event loop that opened it.")
            waiter = _Waiter(ticket)
            # A caller whose sandbox turned out to be dead keeps its ticket, and so its place in the queue.
            bisect.insort(self._waiters, waiter, key=lambda each: each.ticket)
            executor = await self._wait_for_turn(waiter, deadline)
            if await self._probe(executor, deadline):
                return executor
        raise SetupError("The pool's sandboxes start, and are dead by the time that they are leased.")

    async def _probe(self, executor: AsyncBriqExecutor, deadline: float) -> bool:
        owner = owner_of(executor)
        try:
            with anyio.CancelScope(deadline=max(deadline, anyio.current_time() + _PROBE_GRACE)) as scope:
                if await owner.call("ping", owner.session.is_alive) and not self._is_closed:
                    return True
        except ExecutorError:
            pass
        except BaseException:
            self._put_back(executor)
            raise
        logger.info("Sandbox %s was lost while warm, and is being replaced", owner.sandbox.label)
        self._retire(executor)
        if scope.cancelled_caught:
            raise PoolTimeout("The warm sandbox did not answer in time.")
        return False

    async def _wait_for_turn(self, waiter: _Waiter, deadline: float) -> AsyncBriqExecutor:
        self._balance()
        try:
            with anyio.CancelScope(deadline=deadline):
                if waiter.outcome is None:
                    await waiter.served.wait()
        except BaseException:
            if isinstance(waiter.outcome, AsyncBriqExecutor):
                self._put_back(waiter.outcome)
            raise
        finally:
            if waiter.outcome is None:
                self._waiters.remove(waiter)
        if waiter.outcome is None:
            raise PoolTimeout(f"No sandbox became free in time: {self.stats()}") from self._last_failure
        if isinstance(waiter.outcome, Exception):
            raise waiter.outcome
        return waiter.outcome

    def _balance(self) -> None:
        while self._waiters and self._warm:
            executor = self._warm.popleft()
            self._leased.add(executor)
            self._waiters.popleft().serve(executor)
        while self._needs_another():
            try:
                executor = self._context.run(self._new_executor)
            except Exception as error:
                self._note_failure(error)
            else:
                self._starting.add(executor)
                self._spawn(self._start, executor)

    def _needs_another(self) -> bool:
        starting, warm, leased, closing, waiting = self.stats()
        has_room = starting + warm + leased + closing < self._limit
        is_short = starting + warm < self._warm_target + waiting
        return has_room and is_short and not (self._is_closed or self._is_backing_off)

    def _new_executor(self) -> AsyncBriqExecutor:
        executor: object = self._factory()
        if isinstance(executor, BriqExecutor):  # an easy slip, and it has a sandbox already
            owner_of(executor).begin_close()
        if (
            not isinstance(executor, AsyncBriqExecutor)
            or not owner_of(executor).is_new
            or executor in self._starting
        ):
            raise TypeError(f"The pool's factory must return a new, unstarted AsyncBriqExecutor, not {executor!r}")
        return executor

    async def _start(self, executor: AsyncBriqExecutor) -> None:
        try:
            await executor.start()
            if self._prepare:
                await self._run_prepare(self._prepare, executor)
        except Exception as error:
            if not self._is_closed:
                self._starting.remove(executor)
                self._note_failure(error)
                self._retire(executor)
        else:
            if not self._is_closed:
                self._starting.remove(executor)
                self._warm.append(executor)
                self._backoff, self._last_failure = 0.0, None
                self._balance()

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
        self._last_failure = error
        if self._waiters:
            first = self._waiters[0]
            first.failures_seen += 1
            # Another start may yet serve it, but not once as many as are kept warm have failed.
            if len(self._waiters) > len(self._starting) or first.failures_seen > self._warm_target:
                self._waiters.popleft().serve(error)
        if not self._is_backing_off:
            self._is_backing_off = True
            self._backoff = _longer(self._backoff)
            self._spawn(self._resume_after, self._backoff)

    async def _resume_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self._is_backing_off = False
        self._balance()

    def _put_back(self, executor: AsyncBriqExecutor) -> None:
        """Make an executor warm again, if the caller that it was meant for has given up without seeing it."""
        if executor in self._leased:
            self._leased.remove(executor)
            self._warm.appendleft(executor)
            self._balance()

    def _retire(self, executor: AsyncBriqExecutor) -> None:
        if not self._is_closed:
            self._leased.discard(executor)
            if executor.lifecycle is not Lifecycle.DESTROYED:
                self._closing.add(executor)
                self._spawn(self._destroy, executor)
            self._balance()

    async def _destroy(self, executor: AsyncBriqExecutor) -> None:
        """Try until it succeeds, since a sandbox that may exist counts towards the limit."""
        delay = 0.0
        while executor.lifecycle is not Lifecycle.DESTROYED:
            await anyio.sleep(delay)
            delay = _longer(delay)
            with suppress(Exception):
                await executor.aclose()
        self._forget(executor)

    def _forget(self, executor: AsyncBriqExecutor) -> None:
        self._closing.discard(executor)
        self._balance()

    def _spawn(self, function: Callable[[Any], Awaitable[None]], argument: object) -> None:
        self._context.run(self._tasks.start_unattended, function, argument)


def _longer(backoff: float) -> float:
    return min(max(2 * backoff, _FIRST_BACKOFF), _LONGEST_BACKOFF)


def _not_open() -> ExecutorUnusable:
    return ExecutorUnusable("This pool is unusable: it is closed, or was never opened with `async with`.")
