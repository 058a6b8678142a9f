"""Requests that briq refuses. Nothing has run, so the caller learns the remedy and can try again."""

import functools
import traceback

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, Lifecycle, SetupError, TransportError, run_agent
from support.fake_briq import BriqError, bad_checksum, dropped, forbidden, over_spend_cap, rate_limited
from support.helpers import PATIENCE, agent_for, until

pytestmark = pytest.mark.anyio
LARGE = bytes(2 * 10**6)  # too much for a command's input, so it goes as a file


def over_plan(call, apply):
    raise BriqError("quota", "Too many sandboxes", status=403, api_code="plan_limit")


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        (forbidden, "Check BRIQ_API_KEY"),
        (over_plan, "smolagents-briq sweep"),
        (over_spend_cap, "Raise it in briq's dashboard"),
        (functools.partial(rate_limited, retry_after=9999), "fewer sandboxes"),
    ],
)
async def test_a_refused_create_is_the_sdks_error_with_the_remedy(memory_cloud, fault, remedy):
    memory_cloud.inject("create_sandbox", fault)
    with pytest.raises(BriqError) as caught:
        await AsyncBriqExecutor(client=memory_cloud.client()).start()
    assert remedy in caught.value.__notes__[0]


async def test_a_refused_action_ends_the_run_before_the_model_is_paid_again(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=True) as executor:
        agent = agent_for(executor.blocking, "echo 1", "answer 2")
        memory_cloud.inject("exec", over_spend_cap)
        with pytest.raises(TransportError, match="spend cap"):
            await run_agent(agent, "Go.")
        assert agent.model.calls == 1
        assert await run_agent(agent, "The cap is raised.", reset=False) == "2"


async def test_a_refused_first_boot_fails_the_start(memory_cloud):
    memory_cloud.inject("exec", over_spend_cap)
    with pytest.raises(SetupError, match="spend cap"):
        await AsyncBriqExecutor(client=memory_cloud.client()).start()
    assert not memory_cloud.machines


@pytest.mark.parametrize(
    ("fault", "words"), [(over_spend_cap, "spend cap.*Payment"), (over_plan, "the plan"), (forbidden, "The key")]
)
@pytest.mark.parametrize("op", ["exec", "write_file"])
async def test_a_refused_call_leaves_the_executor_ready(memory_cloud, op, fault, words):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject(op, fault)
        with pytest.raises(TransportError, match=words) as caught:
            await (executor.execute("echo 1") if op == "exec" else executor.upload(LARGE, "file"))
        assert type(caught.value) is TransportError and isinstance(caught.value.__cause__, BriqError)
        assert "TurnedAway" not in "".join(traceback.format_exception(caught.value))
        await executor.upload(LARGE, "file")
        await executor.execute("echo 2")
        assert memory_cloud.machine.ran == ["echo 2"] and await executor.download("file") == LARGE


async def test_a_refusal_after_a_lost_reply_poisons_since_the_action_may_be_running(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=True) as executor:
        memory_cloud.inject("exec", dropped)
        memory_cloud.inject("exec", over_spend_cap)
        with pytest.raises(TransportError, match="spend cap"):
            await executor.execute("echo 1")
        assert executor.lifecycle is Lifecycle.POISONED


async def test_a_file_that_was_stored_changed_is_written_again(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject("write_file", bad_checksum)
        await executor.upload(LARGE, "file")
        memory_cloud.inject("write_file", bad_checksum, times=999)
        with pytest.raises(TransportError, match="did not store"):
            await executor.upload(LARGE + b"more", "file")
        assert await executor.download("file") == LARGE


@pytest.mark.parametrize("cold", [False, True])
async def test_a_stopped_sandbox_says_so_and_gets_a_new_kernel_once_it_is_started(memory_cloud, cold):
    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=True) as executor:
        executor.sandbox.stop(cold=cold)
        for _ in range(2):  # The second time, it is the boot that is refused.
            with pytest.raises(TransportError, match=r"state stopped.*sandbox\.start\(\)"):
                await executor.execute("echo 1")
        executor.sandbox.start()
        result = await executor.execute("echo 2")
        assert "kernel was restarted" in result.logs and memory_cloud.machine.ran == ["echo 2"]


async def test_a_sandbox_can_be_stopped_in_the_middle_of_an_action(memory_cloud):
    async def spin():
        with pytest.raises(TransportError, match="state stopped"):
            await executor.execute("spin 1")

    async with AsyncBriqExecutor(
        client=memory_cloud.client(), recover=True, execution_timeout=PATIENCE
    ) as executor:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(spin)
            await until(memory_cloud.machine.spinning.is_set)
            executor.sandbox.stop(cold=True)
        executor.sandbox.start()
        await executor.execute("echo 2")
        assert memory_cloud.machine.ran == ["spin 1", "echo 2"]


async def test_without_recover_a_stopped_sandbox_poisons(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        executor.sandbox.stop()
        with pytest.raises(TransportError, match=r"state stopped.*spend cap"):
            await executor.upload(LARGE, "file")
        assert memory_cloud.count("write_file") == 1 and executor.lifecycle is Lifecycle.POISONED
