"""`sandboxed`: giving an existing agent, and those that it manages, a sandbox each for the length of a block."""

from __future__ import annotations

from contextlib import AsyncExitStack, ExitStack
from typing import Any

from smolagents import CodeAgent

from .._executors.blocking import BlockingExecutor
from .._executors.public import AsyncBriqExecutor, BriqExecutor
from .team import Team


def sandboxed(agent: CodeAgent, **executor_arguments: Any) -> Sandboxed:
    """Run an existing agent's code in a sandbox, inside `with` or `async with`. Both give its blocking executor.

    Each CodeAgent that it manages gets a sandbox too. Tools stay on the host, `additional_authorized_imports` are
    installed, `recover` and `rich_values` are on, and a poisoned executor ends the run. Any of the executors'
    arguments overrides these. Leaving the block destroys the sandboxes, and puts the agents back as they were.

    Entering raises what an executor's start does, or `RuntimeError` if one of the agents is sandboxed already.
    """
    if not isinstance(agent, CodeAgent):
        raise TypeError(f"agent must be a smolagents CodeAgent, not {type(agent).__name__}")
    return Sandboxed(agent, executor_arguments)


class Sandboxed:
    """The context manager of `sandboxed`. The agents are put back only after their sandboxes are closed."""

    def __init__(self, agent: CodeAgent, arguments: dict[str, Any]) -> None:
        self._agent = agent
        self._arguments = arguments

    def __enter__(self) -> BlockingExecutor:
        with ExitStack() as stack:
            team = stack.enter_context(Team(self._agent))
            executors = [stack.enter_context(BriqExecutor(**each)) for each in team.plan(self._arguments)]
            team.move_in(executors)
            self._stack = stack.pop_all()
        return executors[0]

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    async def __aenter__(self) -> BlockingExecutor:
        async with AsyncExitStack() as stack:
            team = stack.enter_context(Team(self._agent))
            executors = [AsyncBriqExecutor(**each) for each in team.plan(self._arguments)]
            for executor in executors:
                await stack.enter_async_context(executor)
            team.move_in([executor.blocking for executor in executors])
            self._async_stack = stack.pop_all()
        return executors[0].blocking

    async def __aexit__(self, *exception: Any) -> None:
        await self._async_stack.__aexit__(*exception)
