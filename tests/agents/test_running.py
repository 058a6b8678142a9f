import contextvars
import copy
import os
import pickle
import threading

import anyio
import pytest
from smolagents import (
    ActionStep,
    AgentGenerationError,
    ChatMessageStreamDelta,
    FinalAnswerStep,
    LocalPythonExecutor,
    PlanningStep,
    RunResult,
)

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    run_agent,
    stop_when_poisoned,
    stream_agent,
)
from smolagents_briq.testing import ScriptedModel
from support.helpers import agent_for, on_one_loop_each, until
from support.models import StuckModel

pytestmark = pytest.mark.anyio
TENANT = contextvars.ContextVar("tenant")


@pytest.fixture
async def toy(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        yield executor


async def cancel_when(condition, function, *args):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(function, *args)
        await until(condition)
        tasks.cancel_scope.cancel()


def test_stop_when_poisoned_ends_the_run_and_keeps_the_step(backend):
    with BriqExecutor(backend=backend) as executor:
        actions = ["1/0", "print('last words'); import os; os._exit(1)", "final_answer(1)"]
        agent = agent_for(executor, *actions, step_callbacks=[stop_when_poisoned])
        with pytest.raises(KernelDied):
            agent.run("Crash.")
    assert agent.model.calls == 2 and len(agent.memory.steps) == 3
    assert "last words" in agent.memory.steps[-1].observations and "status 1" in str(agent.memory.steps[-1].error)


class Forwarder:
    """A user's own wrapper, with no more than CodeAgent needs."""

    def __init__(self, inner):
        self.run, self.send_tools, self.send_variables = inner, inner.send_tools, inner.send_variables

    def __call__(self, code):
        return self.run(code)


async def test_poison_ends_a_run_behind_a_users_wrapper(toy):
    agent = agent_for(Forwarder(toy.blocking), "raise", "die", "unused")
    with pytest.raises(KernelDied):
        await run_agent(agent, "Crash.")
    assert agent.model.calls == 2


def test_stop_when_poisoned_sees_behind_a_users_wrapper(memory_cloud):
    with BriqExecutor(client=memory_cloud.client()) as executor:
        agent = agent_for(Forwarder(executor), "raise", "die", "unused", step_callbacks=[stop_when_poisoned])
        with pytest.raises(KernelDied):
            agent.run("Crash.")
    assert agent.model.calls == 2


async def test_during_a_run_the_model_still_looks_like_itself(toy):
    def callback(step, agent):
        copies = [copy.copy(agent.model), copy.deepcopy(agent.model), pickle.loads(pickle.dumps(agent.model))]
        seen.append([isinstance(agent.model, ScriptedModel), *(type(each) is ScriptedModel for each in copies)])
        seen.append(
            [
                agent.model in {model},
                repr(agent.model) == repr(model),
                vars(agent.model) is vars(model),
                model not in copies,
            ]
        )
        del agent.model.mark

    seen, model = [], ScriptedModel("answer done")
    model.mark = 1
    await run_agent(agent_for(toy.blocking, model=model, step_callbacks=[callback]), "Go.")
    assert seen == [[True] * 4] * 2 and not hasattr(model, "mark")


def test_stop_when_poisoned_ignores_other_executors():
    agent = agent_for(LocalPythonExecutor([]), "1/0", "final_answer(1)", step_callbacks=[stop_when_poisoned])
    assert agent.run("Go on.") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"planning_interval": 1},
        {"stream_outputs": True, "planning_interval": 2},
        {"code_block_tags": "markdown"},
        {"use_structured_outputs_internally": True},
    ],
    ids=str,
)
def test_the_scripted_model_serves_every_kind_of_agent(executor, options):
    agent = agent_for(executor, "x = 1\ny = 2", "final_answer(x + y)", **options)
    assert agent.run("Add.") == 3
    assert agent.model.calls == 2 + sum(isinstance(step, PlanningStep) for step in agent.memory.steps)
    with pytest.raises(AgentGenerationError, match="run out"):
        agent.run("Again.")


async def test_a_run_has_the_callers_context_and_restores_the_agent(toy):
    seen = []
    model = ScriptedModel("echo 1", "answer done")

    def callback(step, agent):
        seen.append((TENANT.get(), threading.current_thread().daemon, agent.model.model_id))
        agent.model.mark = 1

    agent = agent_for(toy.blocking, model=model, step_callbacks=[callback])
    TENANT.set("acme")
    result = await run_agent(agent, "Go.", return_full_result=True)
    assert isinstance(result, RunResult) and result.output == "done"
    assert seen == [("acme", True, "scripted")] * 2 and model.mark == 1
    assert agent.model is model and agent.python_executor is toy.blocking
    with pytest.raises(AgentGenerationError):
        await run_agent(agent, "Out of actions.")
    with pytest.raises(TypeError, match="stream_agent"):
        await run_agent(agent, "Go.", stream=True)


async def test_cancelling_stops_a_real_action(backend):
    async with AsyncBriqExecutor(backend=backend, recover=True, on_output=(pieces := []).append) as executor:
        agent = agent_for(executor.blocking, "x = 1; print(x)\nwhile True: pass", "final_answer(x)")
        await cancel_when(lambda: pieces, run_agent, agent, "Spin.")
        assert agent.model.calls == 1
        assert await run_agent(agent, "Go on.") == 1


@pytest.mark.parametrize("options", [{"max_steps": 1}, {"planning_interval": 1}, {"stream_outputs": True}], ids=str)
async def test_nothing_starts_after_a_cancellation_during_a_model_call(toy, memory_cloud, options):
    model = StuckModel("echo stale", "answer fresh")
    agent = agent_for(toy.blocking, model=model, **options)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_agent, agent, "Stuck.")
        await until(model.entered.is_set)
        with pytest.raises(RuntimeError, match="already running"):
            await run_agent(agent, "Beside it.")
        tasks.cancel_scope.cancel()
    with anyio.move_on_after(0.05) as waited:
        await run_agent(agent, "Waits for the thread.")
    assert waited.cancelled_caught and agent.task == "Stuck."
    model.release.set()
    await until(lambda: agent.model is model)
    assert model.calls == 1 and memory_cloud.machine.ran == [] and toy.lifecycle is Lifecycle.READY


async def test_the_closing_call_at_max_steps_is_not_made(toy, memory_cloud):
    agent = agent_for(toy.blocking, model=(model := ScriptedModel("spin", "unused")), max_steps=1)
    await cancel_when(memory_cloud.machine.spinning.is_set, run_agent, agent, "Spin.")
    await until(lambda: agent.model is model)
    assert model.calls == 1 and not memory_cloud.machine.spinning.is_set()


async def test_poison_ends_the_run_with_no_further_model_call(toy):
    agent = agent_for(toy.blocking, "die", "unused", max_steps=1)
    with pytest.raises(KernelDied):
        await run_agent(agent, "Crash.")
    with pytest.raises(ExecutorUnusable, match="KernelDied"):
        await run_agent(agent, "Again.")
    assert agent.model.calls == 1


@on_one_loop_each
async def test_cancelling_reaches_a_managed_agent(backend, toy, memory_cloud):
    helper = agent_for(
        toy.blocking, model=(model := ScriptedModel("spin", "unused")), name="helper", description="."
    )
    async with AsyncBriqExecutor(backend=backend, host_tools=[helper]) as executor:
        manager = agent_for(executor.blocking, "helper('Spin.')", "unused", managed_agents=[helper])
        await cancel_when(memory_cloud.machine.spinning.is_set, run_agent, manager, "Delegate.")
        await until(lambda: helper.model is model and not memory_cloud.machine.spinning.is_set())
    assert (manager.model.calls, model.calls) == (1, 1)


async def test_a_stream_has_smolagents_events_and_back_pressure(toy):
    agent = agent_for(toy.blocking, "echo 1", "answer done", stream_outputs=True)
    seen = []
    async with stream_agent(agent, "Go.") as events:
        async for event in events:
            await anyio.sleep(0.005)  # time for a producer that did not wait
            seen.append((type(event), agent.model.calls))
        assert await anext(events, None) is None
    assert seen[0] == (ChatMessageStreamDelta, 1) and seen[-1] == (FinalAnswerStep, 2)
    assert [calls for kind, calls in seen if kind is ActionStep] == [1, 2]


@pytest.mark.parametrize("taken", range(5))
async def test_leaving_a_stream_stops_the_run(toy, memory_cloud, taken):
    agent = agent_for(toy.blocking, model=(model := ScriptedModel("echo 1", "echo 2", "answer no")))

    async def response():
        async with stream_agent(agent, "Go.") as events:
            yield
            async for event in events:
                yield event

    async def close():
        await generator.aclose()

    generator = response()
    for _ in range(taken + 1):
        await anext(generator)
    progress = model.calls, list(memory_cloud.machine.ran)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close)  # from another task, as a server's finaliser would
    await until(lambda: agent.model is model)
    assert (model.calls, memory_cloud.machine.ran) == progress


async def test_a_streams_errors_come_out_alone(toy):
    with pytest.raises(KeyError):
        async with stream_agent(agent_for(toy.blocking), "Go.") as events:
            raise KeyError
    assert await anext(events, None) is None
    with pytest.raises(KernelDied):
        async with stream_agent(agent_for(toy.blocking, "die"), "Go.") as events:
            async for _ in events:
                pass


async def test_many_runs_at_once_take_no_thread_from_the_application(memory_cloud):
    count = 200 if os.environ.get("SOAK") else 48  # Both are more than anyio or asyncio would have threads for.
    barrier, answers = threading.Barrier(count), {}

    async def run(n):
        async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
            agent = agent_for(executor.blocking, f"answer {n}", step_callbacks=[lambda step: barrier.wait(120)])
            answers[n] = await run_agent(agent, "Go.")

    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter, anyio.create_task_group() as tasks:
        for n in range(count):
            tasks.start_soon(run, n)
    assert answers == {n: str(n) for n in range(count)} and not memory_cloud.machines


async def test_cancelling_reaches_agents_that_are_called_without_a_sandbox():
    model = StuckModel("1", "2", "3")
    helper = agent_for(None, model=model, name="helper", description=".")
    manager = agent_for(None, "helper('Work.')", "unused", managed_agents=[helper])
    await cancel_when(model.entered.is_set, run_agent, manager, "Delegate.")
    model.release.set()
    await until(lambda: helper.model is model)
    assert (manager.model.calls, model.calls) == (1, 1)


@on_one_loop_each
async def test_cancelling_stops_the_action_of_an_agent_that_is_called_without_a_sandbox(backend):
    printed = []
    async with AsyncBriqExecutor(backend=backend, on_output=printed.append, execution_timeout=600) as executor:
        helper = agent_for(executor.blocking, "print(1)\nwhile True: pass", name="helper", description=".")
        manager = agent_for(None, "helper('Work.')", "unused", managed_agents=[helper])
        await cancel_when(lambda: printed, run_agent, manager, "Delegate.")
        await until(lambda: executor.lifecycle is Lifecycle.POISONED)
        assert helper.model.calls == 1


async def test_swapped_arguments_are_explained():
    with pytest.raises(TypeError, match="agent must be a smolagents agent"):
        await run_agent("Work.", agent_for(None))
