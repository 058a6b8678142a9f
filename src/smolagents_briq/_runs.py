"""An agent's run in a thread, made stoppable by gates before its model and its executor.

`agent.interrupt()` is not enough: the calls after planning and at `max_steps` ignore it, and the next
`run()` clears it.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import anyio.lowlevel
from smolagents import MultiStepAgent

from ._errors import ExecutionInterrupted
from ._lifecycle import StateMachine
from ._threads import Detached, start_thread, wait, wait_shielded

_current: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)
_claims: dict[int, Run] = {}  # by the id of the agent that its thread is using
_STOP_WAIT = 1.8


class _Stopped(BaseException):
    """Gets an error past CodeAgent, which feeds any `Exception` back to the model."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Run:
    """One agent's run. A managed agent that it calls gets a run of its own, stopped with this one."""

    def __init__(self, agent: MultiStepAgent) -> None:
        self.agent = agent
        self.is_stopped = False
        self.is_in_model = False
        self.outcome: Future[Any] = Future()  # set once the agent is restored
        self.calls: set[Detached[Any]] = set()  # to executors, from its thread

    async def start(self, work: Callable[[], Any]) -> None:
        """Wait for a stopped run of the same agent to end, then start `work` in a thread."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while (earlier := _claims.setdefault(id(self.agent), self)) is not self:
            if not earlier.is_stopped:
                raise RuntimeError("This agent is already running. Make one agent for each concurrent run.")
            await wait(earlier.outcome)
        try:
            start_thread(self._main, work)
        except BaseException:
            del _claims[id(self.agent)]
            raise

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

    def _main(self, work: Callable[[], Any]) -> None:
        _current.set(self)
        try:
            with self._gated():
                settle = functools.partial(self.outcome.set_result, work())
        except BaseException as error:
            settle = functools.partial(
                self.outcome.set_exception, error.error if isinstance(error, _Stopped) else error
            )
        del _claims[id(self.agent)]
        settle()

    @contextmanager
    def _gated(self) -> Iterator[None]:
        agent = self.agent
        originals = {name: getattr(agent, name) for name in ("model", "python_executor") if hasattr(agent, name)}
        for name, original in originals.items():
            setattr(agent, name, _gate_class(type(original).__name__)(original, self))
        try:
            yield
        finally:
            for name in originals:
                setattr(agent, name, ungated(getattr(agent, name)))  # a callback may have put another there


class _Gate:
    """Stands in for a model or an executor, and lets calls through only while the run may go on."""

    _original: Any
    _run: Run

    def __init__(self, original: Any, run: Run) -> None:
        vars(self).update(_original=original, _run=run)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._original, name)
        gates = {"generate": self._generate, "generate_stream": self._generate_stream}
        return functools.partial(gates[name], attribute) if name in gates else attribute

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._run.check()
        return self._original(*args, **kwargs)

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._run
        run.is_in_model = True
        try:
            run.check()
            if cause := poison_of(run.agent):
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
    executor = getattr(getattr(agent, "python_executor", None), "_executor", None)
    machine = getattr(executor, "_machine", None)
    return machine.cause if isinstance(machine, StateMachine) else None


async def run_in_thread(agent: MultiStepAgent, work: Callable[[], Any]) -> Any:
    run = Run(agent)
    await run.start(work)
    try:
        await wait(run.outcome)
    except BaseException:
        await run.finish()
        raise
    return run.outcome.result()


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
