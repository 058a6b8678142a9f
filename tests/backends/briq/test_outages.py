"""Actions and transfers while briq is down, and cleanup while a borrowed client is busy."""

import random

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, ExecutorError, KernelDied, Lifecycle, Limits, TransportError
from smolagents_briq._backends.briq import busy_client
from support.clock import CLOCK
from support.fake_briq import Cloud, rate_limited, refused, service_unavailable
from support.helpers import PATIENCE, until
from support.memory_machine import MemoryMachine

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("fault", [service_unavailable, refused, rate_limited])
@pytest.mark.parametrize("seconds", [10, 60, 110])
async def test_actions_and_transfers_ride_out_an_outage(memory_cloud, seconds, fault):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.begin_outage(seconds, fault)
        state = random.getstate()
        assert (await executor.execute("echo 1")).output == "1"
        assert random.getstate() == state  # The pauses are drawn from a generator that is not the application's.
        memory_cloud.begin_outage(seconds, fault)
        await executor.upload(b"data", "file")
        assert memory_cloud.machine.ran == ["echo 1"] and await executor.download("file") == b"data"


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize("fault", [service_unavailable, refused])
async def test_retries_end_at_the_deadline_with_the_last_error_as_the_cause(memory_cloud, fault, recover):
    limits = Limits(transfer_timeout=600)
    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=recover, limits=limits) as executor:
        memory_cloud.begin_outage(610, fault)
        began = CLOCK.now()
        with pytest.raises(TransportError, match="unreachable") as caught:
            await executor.execute("echo 1")
        assert memory_cloud.calls[-1].time - began > 595 and str(caught.value.__cause__) in str(caught.value)
        assert ("may or may not have run" in str(caught.value)) == (fault is service_unavailable)
        assert executor.lifecycle is Lifecycle.POISONED
    assert not memory_cloud.machines


async def test_an_action_that_ran_before_its_503_is_neither_repeated_nor_denied(memory_cloud):
    def ran(call, apply):
        apply()
        service_unavailable(call, apply)

    def restarted(call, apply):
        memory_cloud.machine.wake_cold()
        return apply()

    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=True) as executor:
        memory_cloud.inject("exec", ran)
        assert (await executor.execute("echo 1")).output == "1"
        memory_cloud.inject("exec", ran)
        memory_cloud.inject("exec", restarted)
        with pytest.raises(KernelDied, match="may have run"):
            await executor.execute("echo 2")
        assert memory_cloud.machine.ran == ["echo 1", "echo 2"]


async def spin(executor):
    with pytest.raises(ExecutorError):
        await executor.execute("spin 1")


async def test_cleanup_does_not_queue_behind_a_borrowed_clients_actions(server, memory_cloud, monkeypatch):
    monkeypatch.setattr(busy_client, "_QUEUE_SECONDS", 0.01)
    client = memory_cloud.client(max_connections=1)
    idle, busy = (AsyncBriqExecutor(client=client, execution_timeout=PATIENCE) for _ in range(2))
    async with idle, busy, anyio.create_task_group() as tasks:
        machine = memory_cloud.machines[busy.sandbox.id]
        tasks.start_soon(spin, busy)
        await until(machine.spinning.is_set)
        await idle.aclose()
        assert machine.spinning.is_set() and list(memory_cloud.machines.values()) == [machine]
        await busy.aclose()
    assert not memory_cloud.machines and all(spare._is_closed for spare in memory_cloud.clients[1:])


@pytest.mark.parametrize("has_the_same_id", [False, True])
async def test_another_accounts_key_in_the_environment_confirms_and_destroys_nothing(
    server, memory_cloud, monkeypatch, has_the_same_id
):
    monkeypatch.setattr(busy_client, "_QUEUE_SECONDS", 0.01)
    if has_the_same_id:
        memory_cloud.client().create_sandbox(name="bystander")
    ours = Cloud(MemoryMachine)
    executor = AsyncBriqExecutor(client=ours.client(max_connections=1), execution_timeout=0.5)
    async with executor, anyio.create_task_group() as tasks:
        tasks.start_soon(spin, executor)
        await until(ours.machine.spinning.is_set)
        await executor.aclose()
    assert not ours.machines and not memory_cloud.count("destroy")
