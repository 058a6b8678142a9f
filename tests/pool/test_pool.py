import asyncio
import contextlib
import sys
import time
from types import SimpleNamespace

import anyio
import pytest

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    CodeError,
    ExecutorPool,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    PoolStats,
    PoolTimeout,
    SetupError,
)
from smolagents_briq._backends.briq.backend import BriqSandbox
from smolagents_briq._core import link
from smolagents_briq._pool import pool as _pool
from support.fake_briq import BriqError, Held, forbidden
from support.helpers import IN_MEMORY, on_one_loop_each, run_script, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def make_pool(memory_cloud, monkeypatch):
    monkeypatch.setattr(BriqSandbox, "poll_interval", 0)  # No answer is recent enough to spare a probe.
    return lambda **sizes: ExecutorPool(lambda: AsyncBriqExecutor(client=memory_cloud.client()), **sizes)


@on_one_loop_each
async def test_each_lease_has_a_sandbox_of_its_own(backend):
    async with ExecutorPool(lambda: AsyncBriqExecutor(backend=backend), warm=1, limit=2) as pool:
        for _ in range(2):
            async with pool.lease() as executor:
                assert await executor.list_files() == []
                assert (await executor.execute("'mine' in globals()")).output == "False"
                await executor.execute("mine = open('mine', 'w')")
            assert executor.lifecycle is Lifecycle.DESTROYED


async def test_the_pools_on_event_is_told_as_well_as_an_executors_own(memory_cloud):
    pools, own = [], []
    factory = lambda: AsyncBriqExecutor(client=memory_cloud.client(), on_event=own.append)  # noqa: E731
    async with ExecutorPool(factory, warm=0, limit=1, on_event=pools.append) as pool, pool.lease() as executor:
        await executor.execute("1")
    assert pools == own and [event.kind for event in own] == ["state", "action", "state", "state"]


async def test_waiters_are_served_in_order_within_the_limit(make_pool, memory_cloud):
    async def wait(n):
        async with pool.lease():
            order.append(n)

    order = []
    async with make_pool(warm=1, limit=1) as pool, anyio.create_task_group() as tasks:
        await until(lambda: pool.stats() == PoolStats(starting=0, warm=1, leased=0, closing=0, waiting=0))
        async with pool.lease(timeout=0):
            for n in range(5):
                tasks.start_soon(wait, n)
                await until(lambda n=n: pool.stats().waiting == n + 1)
            with pytest.raises(PoolTimeout, match="leased=1"):
                await pool.lease(timeout=0.01).__aenter__()
            with anyio.move_on_after(0.01):
                await wait("cancelled")
            assert pool.stats() == (0, 0, 1, 0, 5)
    assert order == list(range(5)) and memory_cloud.most_alive == 1 and not memory_cloud.machines


@pytest.mark.parametrize("mishap", ["wake_cold", "destroy"])
async def test_a_warm_sandbox_that_was_lost_is_replaced(make_pool, memory_cloud, mishap):
    async with make_pool(warm=1, limit=1) as pool:
        await until(lambda: pool.stats().warm)
        getattr(memory_cloud.machine, mishap)()
        async with pool.lease() as executor:
            assert executor.sandbox.id == "bq_000002"


async def test_a_sandbox_is_probed_unless_it_answered_a_moment_ago(make_pool, memory_cloud, monkeypatch):
    monkeypatch.setattr(BriqSandbox, "poll_interval", 100)
    async with make_pool(warm=1, limit=1) as pool:
        async with pool.lease():
            assert memory_cloud.count("exec") == 1  # the boot
        await until(lambda: pool.stats().warm)
        memory_cloud.machine.wake_cold()
        monkeypatch.setattr(link, "time", SimpleNamespace(time=lambda: time.time() + 300))
        async with pool.lease() as executor:
            assert executor.sandbox.id == "bq_000003"


async def test_prepare_runs_before_an_executor_counts_as_warm(make_pool):
    async def prepare(executor):
        stats.append(pool.stats())
        await executor.upload(b"rows", "data")

    stats = []
    async with make_pool(warm=1, limit=1, prepare=prepare) as pool, pool.lease() as executor:
        assert await executor.download("data") == b"rows"
    assert (stats[0].starting, stats[0].warm) == (1, 0)


async def exit_now(executor):
    sys.exit("no data")


async def poison_quietly(executor):
    with contextlib.suppress(KernelDied):
        await executor.execute("die")


@pytest.mark.parametrize(
    ("prepare", "kind"),
    [
        (lambda executor: executor.execute("raise"), CodeError),
        (poison_quietly, ExecutorUnusable),
        (repr, TypeError),
        (exit_now, SetupError),
    ],
)
async def test_a_failed_prepare_is_a_failed_start(make_pool, memory_cloud, prepare, kind):
    async with make_pool(warm=0, limit=1, prepare=prepare) as pool:
        with pytest.raises(kind):
            await pool.lease().__aenter__()
        await until(lambda: not memory_cloud.machines)


async def test_a_caller_cancelled_during_the_probe_loses_no_sandbox(make_pool, memory_cloud):
    async with make_pool(warm=1, limit=1) as pool:
        await until(lambda: pool.stats().warm)
        memory_cloud.inject("exec", held := Held())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.lease().__aenter__)
            await until(held.arrived.is_set)
            tasks.cancel_scope.cancel()
        async with pool.lease() as executor:
            held.released.set()
            assert (await executor.execute("echo 1")).output == "1" and executor.sandbox.id == "bq_000001"


async def test_failing_starts_back_off_and_reach_the_caller(make_pool, memory_cloud, monkeypatch):
    async def resume_at_once(pool, seconds):
        pauses.append(seconds)
        await resume_after(pool, 0)

    pauses, resume_after = [], ExecutorPool._resume_after
    monkeypatch.setattr(ExecutorPool, "_resume_after", resume_at_once)
    memory_cloud.inject("create_sandbox", forbidden, times=3)
    async with make_pool(warm=0, limit=5) as pool:
        for _ in range(3):
            with pytest.raises(BriqError, match="forbidden"):
                await pool.lease().__aenter__()
        async with pool.lease():
            assert pauses == [0.2, 0.4, 0.8]


async def test_a_sandbox_that_will_not_go_counts_until_it_does(make_pool, memory_cloud):
    memory_cloud.inject("destroy", forbidden, times=3)
    async with make_pool(warm=0, limit=1) as pool:
        for _ in range(2):
            async with pool.lease():
                pass
    assert memory_cloud.most_alive == 1 and not memory_cloud.machines


@pytest.mark.parametrize("failures", [0, 1, 2])
async def test_closing_destroys_open_leases_and_reports_the_rest(make_pool, memory_cloud, failures):
    async def wait():
        with pytest.raises(ExecutorUnusable, match="closed"):
            await pool.lease().__aenter__()

    pool = await make_pool(warm=0, limit=2).__aenter__()
    leases = [pool.lease(), pool.lease()]
    async with anyio.create_task_group() as tasks:
        for lease in leases:
            tasks.start_soon(lease.__aenter__)  # and this task leaves them
    memory_cloud.inject("destroy", forbidden, times=failures)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await until(lambda: pool.stats().waiting)
        with [contextlib.nullcontext(), pytest.raises(BriqError), pytest.raises(ExceptionGroup)][failures]:
            await pool.__aexit__(None, None, None)
    assert len(memory_cloud.machines) == pool.stats().closing == failures
    for lease in leases:
        await lease.__aexit__(None, None, None)
    await wait()
    assert not memory_cloud.machines


async def test_a_lone_error_is_not_grouped(make_pool, memory_cloud):
    with pytest.raises(KeyError):
        async with make_pool(warm=2, limit=3) as pool, pool.lease():
            raise KeyError
    assert not memory_cloud.machines
    with pytest.raises(ExecutorUnusable, match="opened before"):
        await pool.__aenter__()


async def test_misuse_is_explained():
    async with ExecutorPool(object, warm=0, limit=1) as pool:
        with pytest.raises(TypeError, match="new, unstarted AsyncBriqExecutor"):
            await pool.lease().__aenter__()
        with pytest.raises(ValueError, match="timeout"):
            pool.lease(-1)
    with pytest.raises(ValueError, match="limit must be a whole number of at least 3"):
        ExecutorPool(AsyncBriqExecutor, warm=3, limit=2)
    with pytest.raises(TypeError, match="factory"):
        ExecutorPool(AsyncBriqExecutor(), warm=0, limit=1)
    with pytest.raises(TypeError, match="prepare"):
        ExecutorPool(AsyncBriqExecutor, warm=0, limit=1, prepare="import pandas")


async def test_a_lease_from_another_event_loop_is_refused(make_pool):
    async with make_pool(warm=1, limit=1) as pool:
        with pytest.raises(ExecutorUnusable, match="outside the event loop"):
            await anyio.to_thread.run_sync(anyio.run, pool.lease().__aenter__)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_every_other_task_ends_the_leases_and_leaves_nothing(make_pool, memory_cloud):
    before = asyncio.all_tasks()
    async with make_pool(warm=1, limit=2) as pool:
        async with pool.lease() as executor:
            ours = asyncio.all_tasks() - before
            for task in ours:
                task.cancel()
            await asyncio.wait(ours)
            with pytest.raises(ExecutorUnusable, match="tasks cancelled"):
                await executor.execute("echo 1")
        with pytest.raises(ExecutorUnusable, match="closed"):
            await pool.lease().__aenter__()
    assert not memory_cloud.machines


def test_a_forked_child_leaves_the_pools_sandboxes_alone():
    script = """
import anyio, os
from smolagents_briq import ExecutorPool
async def main():
    pool = ExecutorPool(lambda: AsyncBriqExecutor(client=cloud.client()), warm=0, limit=1)
    try:
        async with pool, pool.lease() as executor:
            if os.fork():
                os.wait()
    finally:
        print(executor.lifecycle, flush=True)
        os._exit(0)
anyio.run(main)
"""
    assert run_script(IN_MEMORY + script)[0] == "ready\ndestroyed\n"


async def test_failures_reach_the_caller_while_another_start_hangs(make_pool, memory_cloud):
    memory_cloud.inject("create_sandbox", held := Held())
    memory_cloud.inject("create_sandbox", forbidden, times=99)
    async with make_pool(warm=1, limit=5) as pool:
        await until(held.arrived.is_set)
        with pytest.raises(BriqError, match="forbidden"):
            await pool.lease().__aenter__()
        held.released.set()


async def test_sandboxes_that_are_always_dead_are_not_made_for_ever(make_pool, memory_cloud):
    def probe_fails(call, apply):
        return apply() if call.arguments["argv"][-1] == "-" else forbidden(call, apply)

    memory_cloud.inject("exec", probe_fails, times=999)
    async with make_pool(warm=0, limit=1) as pool:
        with pytest.raises(SetupError, match="dead by the time"):
            await pool.lease().__aenter__()
    assert memory_cloud.count("create_sandbox") == 3


async def test_the_timeout_covers_the_probe(make_pool, memory_cloud, monkeypatch):
    monkeypatch.setattr(_pool, "_PROBE_GRACE", 0.01)
    async with make_pool(warm=1, limit=1) as pool:
        await until(lambda: pool.stats().warm)
        memory_cloud.inject("exec", held := Held())
        with pytest.raises(PoolTimeout, match="did not answer"):
            await pool.lease(0).__aenter__()
        held.released.set()


async def test_a_factory_of_blocking_executors_leaks_nothing(memory_cloud):
    async with ExecutorPool(lambda: BriqExecutor(client=memory_cloud.client()), warm=0, limit=1) as pool:
        with pytest.raises(TypeError, match="new, unstarted AsyncBriqExecutor"):
            await pool.lease().__aenter__()
    await until(lambda: not memory_cloud.machines)
