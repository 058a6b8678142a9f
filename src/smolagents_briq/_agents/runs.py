"""An agent's run in a thread, made stoppable by gates before its model and its executor.

`agent.interrupt()` is not enough: the calls after planning and at `max_steps` ignore it, and the next
`run()` clears it.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import anyio.lowlevel
from smolagents import MultiStepAgent
from smolagents.memory import MemoryStep

from .._concurrency.stopping import StoppableWork, Stopped, current_work
from .._concurrency.threads import start_thread, wait, wait_shielded
from .._core.lifecycle import Lifecycle, find_fatal
from .._core.owner import owner_of
from .._errors import TransportError
from .._executors.blocking import BlockingExecutor
from .places import runs_on_host, team_of

_claims: dict[int, Run] = {}  # by the id of the agent that its thread is using
_claims_lock = threading.Lock()
_GATED = ("model", "python_executor")
_STOP_WAIT = 1.8


class Run(StoppableWork):
    """One agent's run. A managed agent that it calls gets a run of its own, stopped with this one."""

    def __init__(self, agent: MultiStepAgent, agents: list[MultiStepAgent] | None = None) -> None:
        """`agents` are all that the run uses, other than through host tools."""
        if not isinstance(agent, MultiStepAgent):
            raise TypeError(f"agent must be a smolagents agent, such as a CodeAgent, not {type(agent).__name__}")
        super().__init__()
        self.is_in_model = False
        self.outcome: Future[Any] = Future()  # set once the agents are restored
        self._agents = agents or team_of(agent, leads=runs_on_host)
        self._caller = current_run()
        self._until_ended = ExitStack()

    async def start(
        self,
        work: Callable[[], Any],
        *,
        prepare: Callable[[ExitStack], Awaitable[None]] | None = None,
        queues: bool = False,
    ) -> None:
        """Start `work` in a thread, once a stopped run of the same agent has ended or, with `queues`, any run.

        `prepare` is awaited when the agents are this run's alone. Its stack is closed when they cease to be.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        while earlier := self._claim():
            if not (earlier.is_stopped or (queues and not self._is_called_by(earlier))):
                raise RuntimeError("This agent is already running. Make one agent for each concurrent run.")
            await wait(earlier.outcome)
        try:
            if prepare:
                await prepare(self._until_ended)
            start_thread(self._main, work)
        except BaseException:
            self._release()
            self.outcome.cancel()
            raise

    async def result(self) -> Any:
        """Cancelling this stops the run."""
        try:
            await wait(self.outcome)
        except BaseException:
            self.stop()
            raise
        return self.outcome.result()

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

    def _is_called_by(self, other: Run) -> bool:
        return self._caller is not None and (self._caller is other or self._caller._is_called_by(other))  # noqa: SLF001

    def _release(self) -> None:
        self._until_ended.close()
        with _claims_lock:
            for agent in self._agents:
                del _claims[id(agent)]

    def _main(self, work: Callable[[], Any]) -> None:
        current_work.set(self)
        try:
            with self._gated():
                result = work()
        except BaseException as error:
            self._release()
            self.outcome.set_exception(error.error if isinstance(error, Stopped) else error)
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

    __slots__ = ("_agent", "_original", "_run")  # With no `__dict__` of its own, it shows the original's.
    _original: Any
    _run: Run
    _agent: MultiStepAgent

    def __init__(self, original: Any, run: Run, agent: MultiStepAgent) -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_run", run)
        object.__setattr__(self, "_agent", agent)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._original.__class__  # `isinstance` asks for this.

    def __copy__(self) -> Any:
        return copy.copy(self._original)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._original, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == ungated(other))

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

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
        # LocalPythonExecutor calls a managed agent in a thread without our context.
        token = current_work.set(self._run)
        try:
            return method(*args, **kwargs)
        finally:
            current_work.reset(token)

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = self._run
        run.is_in_model = True
        try:
            run.check()
            if cause := poison_of(self._agent, *self._agent.memory.steps[-1:]):
                raise Stopped(cause)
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
    return type(name, (_Gate,), {"__slots__": ()})  # smolagents shows the name of the model's class


def current_run() -> Run | None:
    work = current_work.get()
    return work if isinstance(work, Run) else None


def ungated(thing: Any) -> Any:
    return thing._original if isinstance(thing, _Gate) else thing  # noqa: SLF001


def poison_of(agent: MultiStepAgent, last_step: MemoryStep | None = None) -> Exception | None:
    """Why the agent's executor can run nothing now, if it is one of ours or a user's wrapper around one."""
    executor = ungated(getattr(agent, "python_executor", None))
    if issubclass(type(executor), BlockingExecutor):
        # A spend cap or a stopped sandbox poisons nothing, but only a person can mend it, and not the model.
        error = getattr(getattr(last_step, "error", None), "__context__", None)
        return owner_of(executor).machine.cause or (error if isinstance(error, TransportError) else None)
    if runs_on_host(agent) or getattr(executor, "lifecycle", None) is Lifecycle.READY:
        return None
    return find_fatal(getattr(last_step, "error", None))  # All that a wrapper must pass on is our errors.
