"""What `sandboxed` changes in an agent and in those that it manages, and how that is undone."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from smolagents import CodeAgent, MultiStepAgent, PythonInterpreterTool
from smolagents.memory import CallbackRegistry, MemoryStep

from .._errors import ExecutorUnusable
from .._executors.blocking import BlockingExecutor
from .._operations.packages import as_list
from .._tools.packing import is_stock_answer
from .._tools.toolbox import names_of
from .running import cause_to_stop
from .runs import Run, current_run, ungated

_sandboxed: set[int] = set()  # the ids of the agents that a team has taken
_lock = threading.RLock()
_END = object()


class Team:
    """An agent and all that it manages, taken for one `sandboxed` block.

    A run that began in the block must never reach the agent's own executor, which runs code on the host. So if a
    thread is still in one when the block is left, the agents are put back only when that run has ended.
    """

    def __init__(self, top: CodeAgent) -> None:
        self._agents: list[MultiStepAgent] = [top]
        for agent in self._agents:
            self._agents += [each for each in agent.managed_agents.values() if each not in self._agents]
        self._coders = [agent for agent in self._agents if isinstance(agent, CodeAgent)]
        self._interpreters: list[tuple[MultiStepAgent, str]] = []
        self._undo = ExitStack()
        self._runs: list[Run | None] = []  # those under way; None for one that `run_agent` did not start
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

    def plan(self, overrides: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments of each executor: one for each CodeAgent, and then one for each interpreter tool."""
        overrides = dict(overrides)
        chosen = names_of(overrides.pop("host_tools")) if "host_tools" in overrides else None
        if "additional_imports" in overrides:
            overrides["additional_imports"] = as_list(overrides["additional_imports"])
        known = {name for agent in self._agents for name in [*agent.tools, *agent.managed_agents]}
        if unknown := sorted((chosen or set()) - known):
            raise ValueError(f"host_tools names {', '.join(unknown)}, which no agent here has.")
        self._interpreters = [
            (agent, name)
            for agent in self._agents
            for name, tool in agent.tools.items()
            if isinstance(tool, PythonInterpreterTool) and name not in (chosen or ())
        ]
        plans = [
            _defaults(agent, agent.additional_authorized_imports, ungated(agent.python_executor))
            | {"host_tools": self._host_tools(agent, chosen)}
            for agent in self._coders
        ]
        for agent, name in self._interpreters:
            plans.append(_defaults(agent, agent.tools[name].authorized_imports, agent.tools[name]))
        return [plan | overrides for plan in plans]

    def move_in(self, executors: Sequence[BlockingExecutor]) -> None:
        """Give the agents the executors that `plan` described."""
        remaining = iter(executors)
        for agent in self._coders:
            self._replace(vars(agent), "python_executor", next(remaining))
            self._replace(vars(agent), "step_callbacks", _StoppingCallbacks(agent.step_callbacks))
        for agent, name in self._interpreters:
            self._replace(agent.tools, name, _interpreter_on(next(remaining), agent.tools[name]))
        for agent in self._agents:
            self._replace(vars(agent), "run", self._tracked(agent.run))

    def _host_tools(self, agent: CodeAgent, chosen: frozenset[str] | None) -> list[str]:
        names = list(agent.managed_agents)
        for name, tool in agent.tools.items():
            is_wanted = not is_stock_answer(tool) if chosen is None else name in chosen
            if is_wanted or (agent, name) in self._interpreters:
                names.append(name)
        return names

    def _replace(self, namespace: dict[str, Any], name: str, value: object) -> None:
        if name in namespace:
            self._undo.callback(namespace.update, {name: ungated(namespace[name])})
        else:
            self._undo.callback(namespace.pop, name, None)
        namespace[name] = value

    def _tracked(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def tracked_run(*args: Any, **kwargs: Any) -> Any:
            with self._running():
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


class _StoppingCallbacks(CallbackRegistry):  # type: ignore[misc]
    """An agent's own step callbacks, after which a poisoned executor ends the run."""

    def __init__(self, own: CallbackRegistry) -> None:
        self._own = own

    def register(self, step_cls: type[MemoryStep], callback: Callable[..., object]) -> None:
        self._own.register(step_cls, callback)

    def callback(self, memory_step: MemoryStep, **kwargs: Any) -> None:
        self._own.callback(memory_step, **kwargs)
        if cause := cause_to_stop(memory_step, kwargs["agent"]):
            kwargs["agent"].memory.steps.append(memory_step)
            raise cause


def _defaults(agent: MultiStepAgent, imports: list[str], replaced: object) -> dict[str, Any]:
    arguments = {"additional_imports": imports, "logger": agent.logger, "recover": True, "rich_values": True}
    if seconds := getattr(replaced, "timeout_seconds", None):
        arguments["execution_timeout"] = seconds
    return arguments


def _interpreter_on(executor: BlockingExecutor, tool: PythonInterpreterTool) -> PythonInterpreterTool:
    """A copy of the tool that runs its code in that sandbox, and not in this process."""

    def forward(code: str) -> str:
        result = executor(code)
        return f"Stdout:\n{result.logs}\nOutput: {result.output}"

    stand_in = copy.copy(tool)
    stand_in.forward = forward
    return stand_in
