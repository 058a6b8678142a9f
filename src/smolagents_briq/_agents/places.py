"""Finding each place in a team of agents where a model's code runs, and the sandbox that it should get."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

from smolagents import CodeAgent, LocalPythonExecutor, MultiStepAgent, PythonInterpreterTool
from smolagents.local_python_executor import DEFAULT_MAX_LEN_OUTPUT, CodeOutput

from .._executors.blocking import BlockingExecutor
from .._limits import Limits
from .._tools.packing import is_stock_answer

INTERPRETER_INPUTS = {"code": {"type": "string", "description": "The Python code to run."}}


@dataclasses.dataclass(frozen=True)
class Place:
    """The agent's own executor or, with `tool`, its `PythonInterpreterTool` of that name."""

    agent: MultiStepAgent
    tool: str | None = None

    def arguments(self, limits: Limits, host_tools: Collection[str] | None = None) -> dict[str, Any]:
        """Those of an executor with which the agent behaves much as it did. By default no tool leaves the host."""
        agent = self.agent
        if self.tool is not None:
            return interpreter_arguments(agent.tools[self.tool], limits) | {"logger": agent.logger}
        if host_tools is None:
            host_tools = [name for name, tool in agent.tools.items() if not is_stock_answer(tool)]
        names = [name for name, tool in agent.tools.items() if name in host_tools or is_host_interpreter(tool)]
        return _arguments_like(agent.python_executor, agent.additional_authorized_imports, limits) | {
            "logger": agent.logger,
            "host_tools": [*names, *agent.managed_agents],
        }


def team_of(top: MultiStepAgent, leads: Callable[[MultiStepAgent], bool] = lambda _: True) -> list[MultiStepAgent]:
    """The agent and those below it, at any depth. What an agent manages is left out unless that agent `leads`."""
    agents = [top]
    for agent in filter(leads, agents):
        for other in [*agent.managed_agents.values(), *agent.tools.values()]:
            if isinstance(other, MultiStepAgent) and other not in agents:
                agents.append(other)
    return agents


def called_directly(top: MultiStepAgent) -> list[MultiStepAgent]:
    """The agents that run on `top`'s behalf with no sandbox's code in between."""
    return team_of(top, leads=lambda agent: not isinstance(agent, CodeAgent))


def places_in(agents: Collection[MultiStepAgent]) -> list[Place]:
    """The CodeAgents first, and then the interpreter tools."""
    coders = [Place(agent) for agent in agents if isinstance(agent, CodeAgent)]
    return coders + [
        Place(agent, name) for agent in agents for name, tool in agent.tools.items() if is_host_interpreter(tool)
    ]


def places_on_host(agents: Iterable[MultiStepAgent]) -> list[Place]:
    """The places that have no sandbox. An agent with an executor of the user's choice leaves its tools to that."""
    return places_in([agent for agent in agents if runs_on_host(agent)])


def runs_on_host(agent: MultiStepAgent) -> bool:
    return isinstance(getattr(agent, "python_executor", None), LocalPythonExecutor | None)


def is_host_interpreter(tool: object) -> bool:
    return isinstance(tool, PythonInterpreterTool) and not isinstance(tool.forward, _SandboxedForward)


def interpreter_arguments(tool: PythonInterpreterTool, limits: Limits) -> dict[str, Any]:
    return _arguments_like(tool, tool.authorized_imports, limits)


def interpreter_on(executor: BlockingExecutor, tool: PythonInterpreterTool) -> PythonInterpreterTool:
    """A copy of the tool that runs its code in that sandbox, and not in this process."""
    stand_in = copy.copy(tool)
    stand_in.forward = _SandboxedForward(executor)
    stand_in.inputs = INTERPRETER_INPUTS  # The tool's own list the only imports that it allows.
    return stand_in


def interpreter_report(result: CodeOutput) -> str:
    return f"Stdout:\n{result.logs}\nOutput: {result.output}"


class _SandboxedForward:
    def __init__(self, executor: BlockingExecutor) -> None:
        self._executor = executor

    def __call__(self, code: str) -> str:
        return interpreter_report(self._executor(code))


def _arguments_like(replaced: object, imports: list[str], limits: Limits) -> dict[str, Any]:
    length = getattr(replaced, "max_print_outputs_length", DEFAULT_MAX_LEN_OUTPUT)
    if length != DEFAULT_MAX_LEN_OUTPUT and limits.output_chars == Limits.output_chars:
        limits = dataclasses.replace(limits, output_chars=max(1, length))
    arguments = {"additional_imports": imports, "recover": True, "rich_values": True, "limits": limits}
    if seconds := getattr(replaced, "timeout_seconds", None):
        arguments["execution_timeout"] = seconds
    return arguments
