"""`sandboxed`: giving an existing agent, and those that it manages, a sandbox each for the length of a block."""

from __future__ import annotations

import functools
from concurrent import futures
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from smolagents import MultiStepAgent

from .._concurrency.stopping import StoppableWork, current_work
from .._concurrency.tasks import run_together
from .._concurrency.threads import start_thread
from .._executors.blocking import BlockingExecutor
from .._executors.public import AsyncBriqExecutor, BriqExecutor
from .._limits import Limits
from .._operations.packages import as_list
from .._tools.toolbox import names_of
from .places import places_in, team_of
from .team import Team


def sandboxed(agent: MultiStepAgent, **executor_arguments: Any) -> Sandboxed:
    """Run an existing agent's code in a sandbox, inside `with` or `async with`. Both give its blocking executor.

    Each CodeAgent that it manages gets a sandbox too, as does each `PythonInterpreterTool`. For an agent that has
    no executor, such as a `ToolCallingAgent`, the block gives the first of theirs.

    Tools stay on the host, `additional_authorized_imports` are installed, `recover` and `rich_values` are on, and a
    poisoned executor ends the run. Any of the executors' arguments overrides these. Leaving the block destroys the
    sandboxes, and puts the agents back as they were.

    Entering raises what an executor's start does, or `RuntimeError` if one of the agents is sandboxed already.
    """
    if not isinstance(agent, MultiStepAgent):
        raise TypeError(f"agent must be a smolagents CodeAgent or ToolCallingAgent, not {type(agent).__name__}")
    return Sandboxed(agent, executor_arguments)


class Sandboxed:
    """The context manager of `sandboxed`. The agents are put back only after their sandboxes are closed."""

    def __init__(self, agent: MultiStepAgent, arguments: dict[str, Any]) -> None:
        self._agent = agent
        self._arguments = arguments

    def __enter__(self) -> BlockingExecutor:
        team, plans = self._plan()
        with ExitStack() as stack:
            stack.enter_context(team)
            executors = _start_in_threads(plans, stack)
            team.move_in(executors)
            self._stack = stack.pop_all()
        return executors[0]

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    async def __aenter__(self) -> BlockingExecutor:
        team, plans = self._plan()
        async with AsyncExitStack() as stack:
            stack.enter_context(team)
            executors = [AsyncBriqExecutor(**plan) for plan in plans]
            await run_together([functools.partial(stack.enter_async_context, each) for each in executors])
            team.move_in([executor.blocking for executor in executors])
            self._async_stack = stack.pop_all()
        return executors[0].blocking

    async def __aexit__(self, *exception: Any) -> None:
        await self._async_stack.__aexit__(*exception)

    def _plan(self) -> tuple[Team, list[dict[str, Any]]]:
        """The team, and the arguments of the executor for each of its places."""
        agents = team_of(self._agent)
        places = places_in(agents)
        if not places:
            raise TypeError(
                "This agent runs no code, so there is nothing to put in a sandbox. It is not a CodeAgent, manages "
                "none, and has no PythonInterpreterTool."
            )
        overrides = dict(self._arguments)
        limits = overrides.pop("limits", Limits())
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        if "additional_imports" in overrides:
            overrides["additional_imports"] = as_list(overrides["additional_imports"])
        chosen = names_of(overrides.pop("host_tools")) if "host_tools" in overrides else None
        known = {name for agent in agents for name in [*agent.tools, *agent.managed_agents]}
        if unknown := sorted((chosen or set()) - known):
            raise ValueError(f"host_tools names {', '.join(unknown)}, which no agent here has.")
        return Team(agents, places), [place.arguments(limits, chosen) | overrides for place in places]


def _start_in_threads(plans: list[dict[str, Any]], stack: ExitStack) -> list[BlockingExecutor]:
    """Start the executors together, and leave on the stack each one that has started, even after an error."""
    starts = StoppableWork()

    def start(plan: dict[str, Any]) -> BlockingExecutor:
        current_work.set(starts)
        return BriqExecutor(**plan)

    others: list[futures.Future[BlockingExecutor]] = []
    try:
        for plan in plans[1:]:
            others.append(start_thread(start, plan))
        first = stack.enter_context(BriqExecutor(**plans[0]))
        return [first, *(other.result() for other in others)]
    except BaseException:
        starts.stop()
        raise
    finally:
        for other in others:
            if other.exception() is None:
                stack.enter_context(other.result())
