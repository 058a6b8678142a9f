"""Managed agents and interpreter tools as host tools, with sandboxes that belong to the executor that calls them.

An agent is in such a sandbox only for the length of a call, so several executors can share one agent, and each
keeps its own variables and files for it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import anyio
from smolagents import MultiStepAgent, PythonInterpreterTool

from .._backends.protocol import Backend
from .._concurrency.tasks import run_together
from .._core.lifecycle import Lifecycle
from .._core.owner import SandboxOwner, owner_of
from .._executors.public import AsyncBriqExecutor
from .._tools.stand_ins import StandIn, stand_in_for
from .._wire.fingerprints import DESCRIPTION
from .places import (
    INTERPRETER_INPUTS,
    Place,
    called_directly,
    interpreter_arguments,
    interpreter_report,
    is_host_interpreter,
    places_on_host,
)
from .runs import Run
from .team import Team

_AGENT_INPUTS = {"task": {"type": "string"}, "additional_args": {"type": "object", "nullable": True}}


class _Hosted(StandIn):
    """Keeps the executors of one host tool."""

    def __init__(self, tool: Any, host: SandboxOwner, backend: Backend) -> None:
        vars(self).update({name: getattr(tool, name) for name in DESCRIPTION if hasattr(tool, name)})
        self._tool = tool
        self._host = host
        self._backend = backend
        self._executors: dict[Hashable, AsyncBriqExecutor] = {}

    def withdraw(self) -> None:
        for executor in self._executors.values():
            owner_of(executor).begin_close()

    async def _start(self, plans: Mapping[Any, dict[str, Any]]) -> list[AsyncBriqExecutor]:
        """A ready executor for each plan. It is the one from the last time, unless that has been lost."""
        for key, arguments in plans.items():
            if earlier := self._executors.get(key):
                if earlier.lifecycle is Lifecycle.READY:
                    continue
                owner_of(earlier).begin_close()
            self._executors[key] = AsyncBriqExecutor(backend=self._backend, **arguments)
            self._host.adopt(owner_of(self._executors[key]))
        executors = [self._executors[key] for key in plans]
        await run_together([executor.start for executor in executors])
        return executors


class _HostedAgent(_Hosted):
    """Calls a managed agent. Agents further down are hosted in turn by the executor of the one that calls them."""

    kind = "a managed agent"
    inputs = _AGENT_INPUTS  # An agent has none until a manager gives it some.

    def __init__(self, agent: MultiStepAgent, host: SandboxOwner, backend: Backend) -> None:
        super().__init__(agent, host, backend)
        self._given: dict[MultiStepAgent, dict[str, Any]] = {}  # what our calls have put in each one's `state`

    async def prepare(self) -> None:
        await self._start_for(places_on_host(called_directly(self._tool)))

    async def forward(self, task: str, additional_args: dict[str, Any] | None = None, **others: Any) -> Any:
        agents = called_directly(self._tool)

        async def move_in(until_ended: ExitStack) -> None:
            if places := places_on_host(agents):
                executors = await self._start_for(places)
                team = until_ended.enter_context(Team(agents, places))
                team.move_in([executor.blocking for executor in executors])
                for agent in agents:
                    until_ended.enter_context(self._own_state(agent))

        if additional_args is not None:
            others["additional_args"] = additional_args
        run = Run(self._tool, agents)  # Unlike a plain thread, a run can be stopped.
        await run.start(lambda: self._tool(task=task, **others), prepare=move_in, queues=True)
        try:
            return await run.result()
        except BaseException:
            await run.finish()  # so that the agent is put back by the time that the executor is closed
            raise

    __call__ = forward

    @contextmanager
    def _own_state(self, agent: MultiStepAgent) -> Iterator[None]:
        """smolagents keeps `additional_args` in the agent, from where they would reach other executors' code."""
        shared = agent.state
        agent.state = shared | self._given.get(agent, {})
        try:
            yield
        finally:
            state, agent.state = agent.state, shared
            self._given[agent] = {
                name: value for name, value in state.items() if name not in shared or shared[name] is not value
            }

    async def _start_for(self, places: list[Place]) -> list[AsyncBriqExecutor]:
        return await self._start({place: place.arguments(self._host.session.limits) for place in places})


class _HostedInterpreter(_Hosted):
    """Runs what the code gives to a `PythonInterpreterTool`."""

    kind = "an interpreter"

    def __init__(self, tool: PythonInterpreterTool, host: SandboxOwner, backend: Backend) -> None:
        super().__init__(tool, host, backend)
        self.inputs = INTERPRETER_INPUTS
        self._starting = anyio.Lock()

    async def prepare(self) -> None:
        async with self._starting:
            (self._executor,) = await self._start(
                {None: interpreter_arguments(self._tool, self._host.session.limits)}
            )

    async def forward(self, code: str) -> str:
        await self.prepare()
        return interpreter_report(await self._executor.execute(code))

    __call__ = forward


@stand_in_for.register(MultiStepAgent)
def _for_agent(agent: MultiStepAgent, host: SandboxOwner, backend: Backend) -> StandIn:
    return _HostedAgent(agent, host, backend)


@stand_in_for.register(PythonInterpreterTool)
def _for_interpreter(tool: PythonInterpreterTool, host: SandboxOwner, backend: Backend) -> StandIn | None:
    return _HostedInterpreter(tool, host, backend) if is_host_interpreter(tool) else None
