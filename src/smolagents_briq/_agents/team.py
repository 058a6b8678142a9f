"""What a sandbox changes in an agent and in those that it manages, and how that is undone."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

from smolagents import MultiStepAgent, ToolCallingAgent

from .._errors import ExecutorUnusable
from .._executors.blocking import BlockingExecutor
from .callbacks import StoppingCallbacks
from .places import Place, called_directly, interpreter_on, places_on_host
from .prompts import with_description
from .runs import Run, current_run, ungated

_sandboxed: set[int] = set()  # the ids of the agents that a team has taken
_lock = threading.RLock()
_END = object()


class Team:
    """Agents that are taken for one `sandboxed` block, or for one call of a managed agent.

    A run that began in the block must never reach the agent's own executor, which runs code on the host. So if a
    thread is still in one when the block is left, the agents are put back only when that run has ended.
    """

    def __init__(self, agents: Sequence[MultiStepAgent], places: Sequence[Place]) -> None:
        self._agents = agents
        self._places = places
        self._undo = ExitStack()
        self._runs: list[Run | None] = []  # those under way; None for one that `run_agent` did not start
        self._turns = {agent: threading.RLock() for agent in agents[1:]}
        self._has_left = False

    def __enter__(self) -> Self:
        ids = set(map(id, self._agents))
        with _lock:
            if ids & _sandboxed:
                raise RuntimeError(
                    "This agent, or one that it manages, is in another `sandboxed` block or still in a run that "
                    "began in one. Make one agent for each concurrent run."
                )
            _sandboxed.update(ids)
        self._undo.callback(_sandboxed.difference_update, ids)
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_left = True
        self._put_back_if_idle()

    def move_in(self, executors: Sequence[BlockingExecutor]) -> None:
        """Give each place its executor, and tell its agent about that sandbox."""
        described = []
        for place, executor in zip(self._places, executors, strict=True):
            agent = place.agent
            if agent not in described:  # A CodeAgent's own sandbox comes before that of its interpreter tool.
                described.append(agent)
                self._replace(vars(agent), "initialize_system_prompt", with_description(agent, executor))
            if place.tool is None:
                self._replace(vars(agent), "python_executor", executor)
                self._replace(vars(agent), "step_callbacks", StoppingCallbacks(agent.step_callbacks))
            else:
                self._replace(agent.tools, place.tool, interpreter_on(executor, agent.tools[place.tool]))
        for agent in self._agents:
            self._replace(vars(agent), "run", self._tracked(agent))
            if isinstance(agent, ToolCallingAgent):
                self._replace(vars(agent), "execute_tool_call", self._taking_turns(agent))

    def _replace(self, namespace: dict[str, Any], name: str, value: object) -> None:
        if name in namespace:
            self._undo.callback(namespace.update, {name: ungated(namespace[name])})
        else:
            self._undo.callback(namespace.pop, name, None)
        namespace[name] = value

    def _taking_turns(self, caller: ToolCallingAgent) -> Callable[..., Any]:
        """It makes its calls in threads, and two calls of one agent would share that agent's memory."""
        execute = caller.execute_tool_call

        def execute_in_turn(tool_name: str, arguments: Any) -> Any:
            with self._turns.get(caller.managed_agents.get(tool_name), nullcontext()):
                return execute(tool_name, arguments)

        return execute_in_turn

    def _tracked(self, agent: MultiStepAgent) -> Callable[..., Any]:
        run = agent.run

        @functools.wraps(run)
        def tracked_run(*args: Any, **kwargs: Any) -> Any:
            with self._running():
                if places_on_host(called_directly(agent)):
                    raise RuntimeError(
                        "An agent, an executor or a PythonInterpreterTool was added inside the `sandboxed` block, "
                        "and would run code on the host. Add it before the block."
                    )
                result = run(*args, **kwargs)
            return self._tracked_stream(result) if inspect.isgenerator(result) else result

        return tracked_run

    def _tracked_stream(self, events: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._running():
                event = next(events, _END)
            if event is _END:
                return
            yield event

    @contextmanager
    def _running(self) -> Iterator[None]:
        run = current_run()
        with _lock:
            if self._has_left:
                raise ExecutorUnusable(
                    "This run began in a `sandboxed` block that has been left, so it cannot go on."
                )
            self._runs.append(run)
        try:
            yield
        finally:
            self._runs.remove(run)
            self._put_back_if_idle()

    def _put_back_if_idle(self) -> None:
        with _lock:
            # A stopped run may still be waiting for its model, but its gate lets nothing follow that.
            if self._has_left and all(run and run.is_stopped and run.is_in_model for run in self._runs):
                self._undo.close()
