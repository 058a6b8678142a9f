"""An agent's run in a thread, made stoppable by gates before its model and its executor.

`agent.interrupt()` is not enough: the calls after planning and at `max_steps` ignore it, and the next
`run()` clears it.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import anyio.lowlevel
from smolagents import MultiStepAgent

from ._core.lifecycle import StateMachine
from ._errors import ExecutionInterrupted
from ._threads import Detached, start_thread, wait, wait_shielded

_current: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)
_claims: dict[int, Run] = {}  # by the id of the agent that its thread is using
_claims_lock = threading.Lock()
_GATED = ("model", "python_executor")
_STOP_WAIT = 1.8


class _Stopped(BaseException):
    """Gets an error past CodeAgent, which feeds any `Exception` back to the model."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Run:
    """One agent's run. A managed agent that it calls gets a run of its own, stopped with this one."""

    def __init__(self, agent: MultiStepAgent) -> None:
        if not isinstance(agent, MultiStepAgent):
            raise TypeError(f"agent must be a smolagents agent, such as a CodeAgent, not {type(agent).__name__}")
        self.is_stopped = False
        self.is_in_model = False
        self.outcome: Future[Any] = Future()  # set once the agents are restored
        self.calls: set[Detached[Any]] = set()  # to executors, from its thread
        self._agents = [agent]
        for each in self._agents:
            if _machine_of(each) is None:  # so it calls its managed agents itself, and not as host tools
                self._agents += [other for other in each.managed_agents.values() if other not in self._agents]

    async def start(self, work: Callable[[], Any]) -> None:
        """Wait for a stopped run of the same agent to end, then start `work` in a thread."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while earlier := self._claim():
            if not earlier.is_stopped:
                raise RuntimeError("This agent is already running. Make one agent for each concurrent run.")
            await wait(earlier.outcome)
        try:
            start_thread(self._main, work)
        except BaseException:
            self._release()
            raise

    async def result(self) -> Any:
        """Cancelling this stops the run."""
        try:
            await wait(self.outcome)
        except BaseException:
            self.stop()
            raise
        return self.outcome.result()

    def stop(self) -> None:
        self.is_stopped = True
        for call in self.calls.copy():
            call.cancel()

    def check(self) -> None:
        """Raise, in the run's thread, if it must not go on."""
        if self.is_stopped:
            raise _Stopped(ExecutionInterrupted("The run was cancelled."))

    async def finish(self) -> None:
        """Stop the run, and see its code stopped. A model call cannot be cut short, so that is left."""
        self.stop()
        if not self.is_in_model:
            await wait_shielded(self.outcome, _STOP_WAIT)

    def _claim(self) -> Run | None:
        """Take all of our agents, or return the run that has one."""
        keys = list(map(id, self._agents))
        with _claims_lock:
            earlier = next((_claims[key] for key in keys if key in _claims), None)
            if earlier is None:
                _claims.update(dict.fromkeys(keys, self))
        return earlier

    def _release(self) -> None:
        with _claims_lock:
            for agent in self._agents:
                del _claims[id(agent)]

    def _main(self, work: Callable[[], Any]) -> None:
        _current.set(self)
        try:
            with self._gated():
                result = work()
        except BaseException as error:
            self._release()
            self.outcome.set_exception(error.error if isinstance(error, _Stopped) else error)
        else:
            self._release()
            self.outcome.set_result(result)

    @contextmanager
    def _gated(self) -> Iterator[None]:
        places = [(agent, name) for agent in self._agents for name in _GATED if hasattr(agent, name)]
        for agent, name in places:
            original = getattr(agent, name)
            setattr(agent, name, _gate_class(type(original).__name__)(original, self, agent))
        try:
            yield
        finally:
            for agent, name in places:
                setattr(agent, name, ungated(getattr(agent, name)))  # a callback may have put another there


class _Gate:
    """Stands in for a model or an executor, and lets calls through only while the run may go on."""

    _original: Any
    _run: Run
    _agent: MultiStepAgent

    def __init__(self, original: Any, run: Run, agent: MultiStepAgent) -> None:
        vars(self).update(_original=original, _run=run, _agent=agent)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._original, name)
        gates = {
            "generate": self._generate,
            "generate_stream": self._generate_stream,
            "send_tools": self._in_run,
            "send_variables": self._in_run,
        }
        return functools.partial(gates[name], attribute) if name in gates else attribute

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_run(self._original, *args, **kwargs)

    def _in_run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._run.check()
        token = _current.set(self._run)  # LocalPythonExecutor calls a managed agent in a thread without our context
        try:
            return method(*args, **kwargs)
        finally:
            _current.reset(token)

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._run
        run.is_in_model = True
        try:
            run.check()
            if cause := poison_of(self._agent):
                raise _Stopped(cause)
            result = method(*args, **kwargs)
        finally:
            run.is_in_model = False
        run.check()
        return result

    def _generate_stream(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        deltas = iter(self._generate(method, *args, **kwargs))
        while (delta := self._generate(next, deltas, None)) is not None:
            yield delta


@functools.cache
def _gate_class(name: str) -> type[_Gate]:
    return type(name, (_Gate,), {})  # smolagents shows the name of the model's class


def ungated(thing: Any) -> Any:
    return thing._original if isinstance(thing, _Gate) else thing


def poison_of(agent: MultiStepAgent) -> Exception | None:
    """Why the agent's executor, if it is one of ours, runs nothing more."""
    machine = _machine_of(agent)
    return None if machine is None else machine.cause


def _machine_of(agent: MultiStepAgent) -> StateMachine | None:
    executor = getattr(getattr(agent, "python_executor", None), "_executor", None)
    machine = getattr(executor, "_machine", None)
    return machine if isinstance(machine, StateMachine) else None


@contextmanager
def cancelled_with_run(call: Detached[Any]) -> Iterator[None]:
    """Tie a blocking executor's call to the run whose thread makes it."""
    run = _current.get()
    if run is None:
        yield
        return
    run.calls.add(call)
    try:
        run.check()
        yield
        run.check()
    finally:
        run.calls.discard(call)
