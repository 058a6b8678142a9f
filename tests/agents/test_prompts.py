"""What an agent's model is told under `sandboxed`."""

import anyio
import pytest
from smolagents import ActionStep, PythonInterpreterTool, ToolCallingAgent

from smolagents_briq import Limits, attach_figures, run_agent, sandboxed
from support.helpers import agent_for
from support.models import CallsTools

pytestmark = pytest.mark.anyio


def prompts_of(agent):
    return [step.model_input_messages[0].content[0]["text"] for step in agent.memory.steps[1:]]


@pytest.mark.parametrize(
    "options",
    [{}, {"additional_authorized_imports": ["*"]}, {"use_structured_outputs_internally": True}],
)
def test_each_run_has_the_description_and_no_rule_against_it(memory_cloud, options):
    agent = agent_for(None, "answer 1", "echo 2", "answer 3", instructions="Be {{brief}}.", **options)
    before, imports = agent.system_prompt, list(agent.authorized_imports)
    with sandboxed(agent, client=memory_cloud.client()) as executor:
        agent.run("First.")
        assert "The working folder is empty" in prompts_of(agent)[0]
        executor.upload(b"", "sales.csv")
        agent.run("Second.")
        first, second = prompts_of(agent)
        assert first == second == agent.system_prompt and executor.describe() in first and "'sales.csv'" in first
        assert agent.authorized_imports == imports
    assert "Be {{brief}}." in first and first.endswith("Now Begin!")
    assert "following list of modules" in before and "following list of modules" not in first
    assert agent.system_prompt == before and "initialize_system_prompt" not in vars(agent)


async def test_a_custom_template_and_each_agent_of_a_team_get_their_own(memory_cloud):
    helper = agent_for(None, "answer helped", name="note", description=".")
    helper.prompt_templates["system_prompt"] = "Import only {{authorized_imports}}."
    manager = agent_for(None, "call 1", "answer done", managed_agents=[helper])
    async with sandboxed(manager, client=memory_cloud.client()) as executor:
        assert "The network is open" in manager.system_prompt  # with no request, on the event loop's thread
        await anyio.to_thread.run_sync(executor.upload, b"", "managers.csv")
        await run_agent(manager, "Delegate.")
    (prompt,) = prompts_of(helper)
    assert prompt.startswith("Import only any module that is installed.\n\nYour code runs in a sandbox")
    assert "managers.csv" not in prompt and "managers.csv" in prompts_of(manager)[0]


def test_an_interpreter_tool_no_longer_lists_its_imports(memory_cloud):
    agent = ToolCallingAgent([PythonInterpreterTool()], CallsTools(), verbosity_level=-1)
    with sandboxed(agent, client=memory_cloud.client()) as executor:
        assert executor.describe() in agent.system_prompt and "can only import" not in agent.system_prompt
    assert "can only import" in agent.system_prompt


def test_the_agents_limit_on_output_holds_and_a_figure_is_not_said_to_be_seen(unisolated):
    show = "from PIL import Image\ndisplay(Image.new('L', (1, 1)))"
    agent = agent_for(None, "print('x' * 20_000)", *[show, "final_answer(1)"] * 2, max_print_outputs_length=500)
    with sandboxed(agent, backend=unisolated(), limits=Limits(install_timeout=99)):
        agent.run("Print.")
        printed, shown, _ = (step.observations for step in agent.memory.steps[1:])
        agent.step_callbacks.register(ActionStep, attach_figures)
        agent.run("Show.")
    assert 400 < len(printed) < 600 and "You cannot see it" in shown and "shown" not in shown
    assert "[Figure 1 is attached.]" in agent.memory.steps[1].observations
