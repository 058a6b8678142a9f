"""Managed agents and interpreter tools in `host_tools`, whose code must never run in this process."""

import gc
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from smolagents import ActionStep, LocalPythonExecutor, PythonInterpreterTool, ToolCallingAgent

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, CodeError, ExecutorUnusable, Lifecycle
from support.fake_briq import BriqError, Held, forbidden, garbled
from support.helpers import PATIENCE, agent_for, local_backend, wait_until
from support.models import CallsTools, StuckModel

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error::UserWarning")]


def helper_for(*actions, name="helper", **options):
    return agent_for(None, *actions, name=name, description="Helps.", **options)


def test_no_code_reads_a_private_file_at_any_depth(tmp_path):
    private = tmp_path / "private"
    private.write_text("private")
    peek = f"import os\nseen = '[sees %s]' % (os.system('grep -qs private {private}') == 0)"
    coder = helper_for(f"{peek}\nfinal_answer(seen)", name="coder", additional_authorized_imports=["os"])
    interpreter = PythonInterpreterTool(authorized_imports=["os"])
    calls = CallsTools(("python_interpreter", {"code": f"{peek}\nseen"}), ("coder", {"task": "Look."}))
    caller = ToolCallingAgent(
        [interpreter], calls, name="caller", description=".", managed_agents=[coder], verbosity_level=-1
    )
    helper = helper_for(
        f"{peek}\nfinal_answer(seen + caller('Look.'))",
        managed_agents=[caller],
        additional_authorized_imports=["os"],
    )
    code = f"final_answer(helper('Look.') + python_interpreter({peek + '; seen'!r}))"
    with BriqExecutor(backend=local_backend(), host_tools=[helper, interpreter]) as executor:
        report = agent_for(executor, code, tools=[interpreter], managed_agents=[helper]).run("Look.")
    assert re.findall(r"\[sees (\w+)\]", report) == ["False"] * 4
    assert type(helper.python_executor) is type(coder.python_executor) is LocalPythonExecutor
    assert caller.tools["python_interpreter"] is interpreter


async def test_its_sandbox_is_kept_between_runs_and_ends_with_its_hosts(memory_cloud):
    helper, events = helper_for("answer 1", "answer 2"), []
    before = dict(vars(helper))
    async with AsyncBriqExecutor(
        client=memory_cloud.client(), host_tools=["note"], on_event=events.append
    ) as executor:
        for task in "12":
            await executor.send_tools({"note": helper})
            assert (await executor.execute(f"call {task}")).output.endswith(task)
            assert memory_cloud.count("create_sandbox") == 2
    assert not memory_cloud.machines and "run" not in vars(helper)
    assert helper.python_executor is before["python_executor"]
    actions = [event.details["code"] for event in events if event.kind == "action"]
    assert sorted(actions) == ["answer 1", "answer 2", "call 1", "call 2"]
    assert sum(event.details.get("new") == "destroyed" for event in events) == 2


def test_executors_that_share_an_agent_take_turns_and_share_no_sandbox(memory_cloud):
    helper = helper_for(model=(model := StuckModel("answer 1", "answer 2")))
    with (
        BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as first,
        BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as second,
        ThreadPoolExecutor() as threads,
    ):
        first.send_tools({"note": helper})
        one = threads.submit(first, "call 1")
        assert model.entered.wait(PATIENCE)
        second.send_tools({"note": helper})  # while the agent is in the other's sandbox
        two = threads.submit(second, "call 2")
        wait_until(lambda: any(machine.ran == ["call 2"] for machine in memory_cloud.machines.values()))
        model.release.set()
        assert one.result().output.endswith("1") and two.result().output.endswith("2")
        ran = sorted(machine.ran for machine in memory_cloud.machines.values())
    assert ran == [["answer 1"], ["answer 2"], ["call 1"], ["call 2"]]


def test_what_one_executor_gives_an_agent_reaches_no_other(memory_cloud):
    helper, states = helper_for(*["answer done"] * 3), []
    helper.state["own"] = 1
    run = helper.run  # The toy kernel's calls pass only a task.
    helper.run = lambda task: run(task, additional_args={f"x{len(states)}": 1})
    helper.step_callbacks.register(ActionStep, lambda step: states.append(list(helper.state)))
    with (
        BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as first,
        BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as second,
    ):
        for executor in (first, second, first):
            executor.send_tools({"note": helper})
            executor("call 1")
    assert states == [["own", "x0"], ["own", "x1"], ["own", "x0", "x2"]] and helper.state == {"own": 1}


def test_an_agent_that_is_cut_off_is_put_back_before_closing_returns(memory_cloud):
    helper = helper_for("spin")
    helper.step_callbacks.register(ActionStep, lambda step: time.sleep(0.1))  # It is slow to unwind.
    with ThreadPoolExecutor() as threads:
        with BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
            executor.send_tools({"note": helper})
            calling = threads.submit(executor, "call 1")
            wait_until(lambda: any(machine.spinning.is_set() for machine in memory_cloud.machines.values()))
        assert type(helper.python_executor) is LocalPythonExecutor and "run" not in vars(helper)
    assert isinstance(calling.exception(), ExecutorUnusable)


def test_a_sandbox_that_is_given_up_is_not_taken_for_forgotten(memory_cloud, recwarn):
    events = []
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"], on_event=events.append) as executor:
        executor.send_tools({"note": helper_for()})
        memory_cloud.inject("destroy", held := Held())
        executor.send_tools({"note": helper_for()})
        assert held.arrived.wait(PATIENCE)
        gc.collect()
        held.released.set()
    assert sum(event.details.get("new") == "destroyed" for event in events) == 3
    assert not [warning for warning in recwarn if "never closed" in str(warning.message)]


def test_a_sandbox_is_replaced_when_lost_and_given_up_with_its_agent(memory_cloud):
    def garble_the_next_reply(step):
        if helper.model.calls == 1:
            memory_cloud.inject("exec", garbled)

    helper = helper_for("echo 1", "echo lost", "answer again", step_callbacks=[garble_the_next_reply])
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        executor.send_tools({"note": helper})
        with pytest.raises(CodeError, match="malformed"):
            executor("call 1")
        assert executor("call 2").output.endswith("again") and memory_cloud.count("create_sandbox") == 3
        executor.send_tools({"note": helper_for()})
        wait_until(lambda: len(memory_cloud.machines) == 2)
    assert not memory_cloud.machines


def test_an_agent_is_not_called_when_its_sandbox_cannot_start(memory_cloud):
    helper = helper_for("escaped = 1")
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        memory_cloud.inject("create_sandbox", forbidden)
        with pytest.raises(BriqError):
            executor.send_tools({"note": helper})
        executor.send_tools({"note": (caller := ToolCallingAgent([], helper.model, name="caller"))})
        caller.managed_agents["helper"] = helper
        memory_cloud.inject("create_sandbox", forbidden)
        with pytest.raises(CodeError):
            executor("call 1")
    assert helper.model.calls == 0 and not memory_cloud.machines


def test_closing_fails_until_the_agents_sandbox_is_gone_too(memory_cloud):
    executor = BriqExecutor(client=memory_cloud.client(), host_tools=["note"])
    executor.send_tools({"note": helper_for()})
    own, destroy = executor.sandbox.id, memory_cloud.destroy
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BriqError):
        patch.setattr(memory_cloud, "destroy", lambda id: destroy(id) if id == own else forbidden(None, None))
        executor.cleanup()
    assert executor.lifecycle is Lifecycle.POISONED and len(memory_cloud.machines) == 1
    executor.cleanup()
    assert executor.lifecycle is Lifecycle.DESTROYED and not memory_cloud.machines


async def test_an_agent_that_calls_itself_is_refused_and_not_left_waiting(memory_cloud):
    helper = helper_for("call again", "answer done", name="note")
    helper.managed_agents["note"] = helper
    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        await executor.send_tools({"note": helper})
        assert (await executor.execute("call 1")).output.endswith("done")
    assert "already running" in str(helper.memory.steps[1].error)
