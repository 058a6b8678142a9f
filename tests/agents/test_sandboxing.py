"""Existing agents, in the manner of smolagents' own examples, moved into sandboxes."""

import os
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from smolagents import (
    ActionStep,
    CodeAgent,
    MCPClient,
    PythonInterpreterTool,
    Tool,
    ToolCallingAgent,
    tool,
)

from smolagents_briq import ExecutorUnusable, ProtocolError, run_agent, sandboxed
from smolagents_briq.testing import ScriptedModel
from support.fake_briq import BriqError, forbidden, garbled
from support.helpers import PATIENCE, ROOT, agent_for, until
from support.models import CallsTools, StuckModel

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error::UserWarning")]


class Retriever(Tool):
    name, description, output_type = "retriever", "Finds documents.", "string"
    inputs = {"query": {"type": "string", "description": "What to look for."}}

    def __init__(self, documents):
        super().__init__()
        self.documents = documents

    def forward(self, query):
        return next(text for text in self.documents if query in text)


def snapshot_of(*agents):
    return [(dict(vars(agent)), dict(agent.tools)) for agent in agents]


def test_retrieval_sql_and_mcp_tools_stay_on_the_host(unisolated):
    from mcp import StdioServerParameters

    @tool
    def sql(query: str) -> list:
        """Runs a query.

        Args:
            query: The SQL.
        """
        return database.execute(query).fetchall()

    database = sqlite3.connect(":memory:", check_same_thread=False)
    server = StdioServerParameters(command=sys.executable, args=[str(ROOT / "tests/support/mcp_server.py")])
    code = "import os, numpy\nfinal_answer([retriever('cats'), sql('SELECT 6 * 7'), add(2, 3), os.getpid(), numpy.ones(2)])"
    with MCPClient(server, structured_output=False) as mcp_tools:
        tools = [Retriever(["dogs bark", "cats purr"]), sql, *mcp_tools]
        agent = agent_for(
            None, "import os; os._exit(1)", code, tools=tools, additional_authorized_imports=["numpy"]
        )
        with sandboxed(agent, backend=unisolated()) as executor:
            *results, pid, array = agent.run("Look it up.")
            assert agent.python_executor is executor and executor.installed_packages == ["numpy"]
    database.close()
    assert results == ["cats purr", [(42,)], "5"] and pid != os.getpid() and array.tolist() == [1, 1]


def test_no_generated_code_of_a_whole_team_is_left_on_the_host(unisolated):
    pid = "import os; print('pid', os.getpid())"
    coder = agent_for(None, "import os; final_answer(f'pid {os.getpid()}')", name="coder", description=".")
    searcher = ToolCallingAgent(
        [PythonInterpreterTool(authorized_imports=["os"])],
        CallsTools(("python_interpreter", {"code": pid})),
        name="searcher",
        description=".",
        managed_agents=[coder],
        verbosity_level=-1,
    )
    code = "import os; final_answer([f'pid {os.getpid()}', searcher('Search.')])"
    manager = agent_for(None, code, managed_agents=[searcher])
    originals = manager.python_executor, coder.python_executor, searcher.tools["python_interpreter"]
    with sandboxed(manager, backend=unisolated(), host_tools=["python_interpreter"]):
        reports = [*manager.run("Delegate."), coder.run("Work.")]
    assert len({os.getpid(), *(int(report.split("pid ")[1].split()[0]) for report in reports)}) == 4
    assert (manager.python_executor, coder.python_executor, searcher.tools["python_interpreter"]) == originals


def test_a_tool_calling_agent_can_lead_and_its_calls_of_one_agent_take_turns(memory_cloud):
    coder = agent_for(None, "echo 1", "answer one", "echo 2", "answer two", name="coder", description=".")
    lengths = []
    coder.step_callbacks.register(ActionStep, lambda step: lengths.append(len(coder.memory.steps)))
    model = CallsTools(*[("coder", {"task": "Work."})] * 2)
    leader = ToolCallingAgent([], model, managed_agents=[coder], verbosity_level=-1)
    with sandboxed(leader, client=memory_cloud.client()) as executor:
        report = leader.run("Delegate.")
        assert executor is coder.python_executor and "one" in report and "two" in report
        leader.managed_agents["late"] = agent_for(None)
        with pytest.raises(RuntimeError, match="added inside the `sandboxed` block"):
            leader.run("Delegate.")
    assert lengths == [1, 2, 1, 2]


def test_a_summary_is_of_its_own_run_when_an_agent_is_called_twice_at_once(memory_cloud):
    def write_late(summary_mode=False):
        if summary_mode:
            second_run.wait(0.1)  # It must not come.
        return write(summary_mode)

    second_run = threading.Event()
    coder = agent_for(None, "answer 1", "answer 2", name="coder", description=".", provide_run_summary=True)
    coder.step_callbacks.register(ActionStep, lambda step: coder.model.calls == 2 and second_run.set())
    write, coder.write_memory_to_messages = coder.write_memory_to_messages, write_late
    model = CallsTools(("coder", {"task": "[one]"}), ("coder", {"task": "[two]"}))
    leader = ToolCallingAgent([], model, managed_agents=[coder], verbosity_level=-1)
    with sandboxed(leader, client=memory_cloud.client()):
        leader.run("Delegate.")
    report = leader.memory.steps[1].observations
    assert "[one]" in report and "[two]" in report and "execute_tool_call" not in vars(leader)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_teams_sandboxes_start_together(memory_cloud, is_async):
    helpers = [agent_for(None, name=name, description=".") for name in "ab"]
    barrier = threading.Barrier(3, timeout=PATIENCE)
    memory_cloud.inject("create_sandbox", lambda call, apply: (barrier.wait(), apply())[1], times=3)
    block = sandboxed(agent_for(None, managed_agents=helpers), client=memory_cloud.client())
    await block.__aenter__() if is_async else block.__enter__()
    assert len(memory_cloud.machines) == 3 and not barrier.broken
    await block.__aexit__(None, None, None) if is_async else block.__exit__(None, None, None)
    assert not memory_cloud.machines


def test_an_agent_from_a_folder_works(unisolated, tmp_path):
    from smolagents import InferenceClientModel

    from support.tools import double

    CodeAgent([double], InferenceClientModel("unused", token="unused")).save(tmp_path)
    agent = CodeAgent.from_folder(tmp_path, verbosity_level=-1)
    agent.model = ScriptedModel("import os; final_answer({'pid': os.getpid(), 'n': double(21)})")
    with sandboxed(agent, backend=unisolated()):
        answer = agent.run("Double.")
    assert answer["n"] == 42 and answer["pid"] != os.getpid()


async def test_run_agent_works_inside_and_arguments_override(memory_cloud):
    helper = agent_for(None, name="helper", description=".")
    agent = agent_for(None, "answer done", managed_agents=[helper], executor_kwargs={"timeout_seconds": 99})
    before = snapshot_of(agent, helper)
    async with sandboxed(agent, client=memory_cloud.client(), host_tools=[]) as executor:
        assert len(memory_cloud.machines) == 2 and executor.execution_timeout == 99
    assert not memory_cloud.machines and snapshot_of(agent, helper) == before
    async with sandboxed(agent, client=memory_cloud.client(), execution_timeout=7) as executor:
        assert await run_agent(agent, "Go.") == "done" and executor.execution_timeout == 7


def test_a_poisoned_executor_ends_the_run_after_the_agents_own_callbacks(memory_cloud):
    steps = []
    agent = agent_for(None, "echo 1", "unused")
    with sandboxed(agent, client=memory_cloud.client()):
        agent.step_callbacks.register(ActionStep, lambda step: steps.append(step))
        memory_cloud.inject("exec", garbled, skip=1)  # The first request is for the prompt.
        with pytest.raises(ProtocolError):
            agent.run("Go.")
    assert agent.model.calls == 1 and steps == agent.memory.steps[1:] != []


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_failed_start_leaves_no_sandbox_and_no_change(memory_cloud, is_async):
    helper = agent_for(None, name="helper", description=".")
    agent = agent_for(None, managed_agents=[helper])
    before = snapshot_of(agent, helper)
    memory_cloud.inject("create_sandbox", forbidden, skip=1)
    block = sandboxed(agent, client=memory_cloud.client())
    with pytest.raises(BriqError):
        await block.__aenter__() if is_async else block.__enter__()
    assert not memory_cloud.machines and snapshot_of(agent, helper) == before
    with block:
        assert len(memory_cloud.machines) == 2


def test_a_run_that_outlives_the_block_never_reaches_the_host(memory_cloud):
    agent = agent_for(None, model=(model := StuckModel("escaped = 1")))
    local = agent.python_executor
    with ThreadPoolExecutor() as threads:
        with sandboxed(agent, client=memory_cloud.client()):
            run = threads.submit(agent.run, "Think.")
            assert model.entered.wait(PATIENCE)
        model.release.set()
        assert isinstance(run.exception(), ExecutorUnusable)
    with sandboxed(agent, client=memory_cloud.client()):
        events = agent.run("Think.", stream=True)
    with pytest.raises(ExecutorUnusable, match="has been left"):
        next(events)
    assert agent.python_executor is local and "escaped" not in local.state


async def test_a_cancelled_run_does_not_keep_the_agent(memory_cloud):
    agent = agent_for(None, model=(model := StuckModel("escaped = 1", "answer fresh")))
    local = agent.python_executor
    async with sandboxed(agent, client=memory_cloud.client()), anyio.create_task_group() as tasks:
        tasks.start_soon(run_agent, agent, "Think.")
        await until(model.entered.is_set)
        tasks.cancel_scope.cancel()
    assert agent.python_executor is local
    async with sandboxed(agent, client=memory_cloud.client()):
        model.release.set()
        assert await run_agent(agent, "Again.") == "fresh"
    assert agent.python_executor is local and "escaped" not in local.state


def test_misuse_is_explained(memory_cloud):
    agent = agent_for(None)
    with pytest.raises(TypeError, match="must be a smolagents CodeAgent"):
        sandboxed(agent.model)
    with pytest.raises(TypeError, match="runs no code"):
        sandboxed(ToolCallingAgent([], agent.model)).__enter__()
    with pytest.raises(TypeError, match="limits must be a Limits"):
        sandboxed(agent, limits={}).__enter__()
    with pytest.raises(ValueError, match="search, which no agent here has"):
        sandboxed(agent, host_tools=["search"]).__enter__()
    with sandboxed(agent, client=memory_cloud.client()), pytest.raises(RuntimeError, match="another `sandboxed`"):
        sandboxed(agent, client=memory_cloud.client()).__enter__()
    assert memory_cloud.count("create_sandbox") == 1
