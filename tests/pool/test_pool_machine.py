"""Random lives of a pool, whose rules race with its background work until `settle`."""

import logging
import os

import anyio
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from smolagents_briq import AsyncBriqExecutor, ExecutorError, ExecutorPool, PoolTimeout, SetupError
from smolagents_briq._backends.briq.backend import BriqSandbox
from smolagents_briq._pool import ledger
from support.fake_briq import BriqError, dropped, forbidden, rate_limited, unanswered
from support.helpers import wait_until
from support.state_machines import OnALoop


class Caller:
    def __init__(self):
        self.sandbox = self.leave = self.task = None


class PoolMachine(OnALoop):
    def __init__(self):
        super().__init__()
        self.pool = None
        self.callers = []
        self.served = []
        self.lost = []

    @initialize(warm=st.integers(0, 2), spare=st.integers(0, 2))
    def open(self, warm, spare):
        self.warm, self.limit = warm, max(1, warm + spare)
        self.pool = ExecutorPool(lambda: AsyncBriqExecutor(client=self.cloud.client()), warm=warm, limit=self.limit)
        self.portal.call(self.pool.__aenter__)

    @rule(timeout=st.sampled_from([None, None, None, 0, 0.005]))
    def lease(self, timeout):
        async def hold(*, task_status):
            caller.leave, earlier = anyio.Event(), len(self.lost)
            task_status.started()
            try:
                async with self.pool.lease(timeout) as executor:
                    caller.sandbox = executor.sandbox.id
                    # One that lost its kernel earlier may have a new one, if its start was under way.
                    assert self.cloud.machines[caller.sandbox].has_kernel or caller.sandbox in self.lost[earlier:]
                    self.served.append(caller.sandbox)
                    await caller.leave.wait()
            except PoolTimeout:
                assert timeout is not None
            except (BriqError, SetupError, ExceptionGroup):  # a failed start, and perhaps its cleanup
                assert caller.sandbox is None

        caller = Caller()
        caller.task, _ = self.portal.start_task(hold)
        self.portal.call(anyio.sleep, 0.001)  # so that it has its place in the queue before the next
        self.callers.append(caller)

    @precondition(lambda self: self.callers)
    @rule(choice=st.integers(0, 9), cancel=st.booleans())
    def leave(self, choice, cancel):
        caller = self.callers[choice % len(self.callers)]
        caller.task.cancel() if cancel or caller.sandbox is None else self.portal.call(caller.leave.set)

    @rule(choice=st.integers(0, 9))
    def lose_a_kernel(self, choice):
        machines = [each for each in list(self.cloud.machines.items()) if each[1].has_kernel]
        if machines:
            id, machine = machines[choice % len(machines)]
            self.lost.append(id)
            machine.wake_cold()

    @rule(
        op=st.sampled_from(["create_sandbox", "exec", "destroy"]),
        fault=st.sampled_from([forbidden, unanswered, dropped, rate_limited]),
    )
    def inject(self, op, fault):
        self.cloud.inject(op, fault)

    @rule()
    def settle(self):
        """Given time, the first `limit` callers hold a sandbox, the rest wait, and what is left is warm."""

        def is_settled():
            live = [caller for caller in self.callers if not caller.task.done()]
            leased = min(len(live), self.limit)
            expected = (0, leased, 0, len(live) - leased)
            starting, warm, *rest = self.pool.stats()
            is_warm = warm >= min(self.warm, self.limit - leased) and len(self.cloud.machines) == warm + leased
            return (starting, *rest) == expected and is_warm and all(caller.sandbox for caller in live[:leased])

        wait_until(lambda: self.portal.call(is_settled))

    @invariant()
    def the_limit_holds_and_no_sandbox_serves_twice(self):
        assert self.cloud.most_alive <= self.limit and sum(self.portal.call(self.pool.stats)[:4]) <= self.limit
        assert len(set(self.served)) == len(self.served)

    def finish(self):
        if self.pool is None:
            return
        errors = []
        try:
            self.portal.call(self.pool.__aexit__, None, None, None)
        except* BriqError as group:
            errors = group.exceptions
        named = [error for error in errors if "idempotency key" not in error.__notes__[0]]
        if len(named) == len(errors):
            self.assert_named(errors)
        assert len(self.cloud.machines) <= len(errors)
        self.cloud.heal()
        for caller in self.callers:
            self.portal.call(caller.leave.set)
            assert caller.task.cancelled() or isinstance(caller.task.exception(), ExecutorError | None)


@pytest.mark.timeout(3600 if os.environ.get("SOAK") else 240)
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # for the sandboxes whose destroy it makes fail
def test_the_pool_keeps_its_promises(anyio_backend, quick_retries, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "smolagents_briq")
    monkeypatch.setattr(ledger, "_FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(ledger, "_LONGEST_BACKOFF", 0.01)
    monkeypatch.setattr(BriqSandbox, "poll_interval", 0)  # so that every lease probes its sandbox
    PoolMachine.explore(anyio_backend, examples=12)
