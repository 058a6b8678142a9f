"""Running a smolagents agent from async code."""

from __future__ import annotations

import queue
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from smolagents import MultiStepAgent

from .._concurrency.threads import wait
from .runs import Run

_END = object()


async def run_agent(agent: MultiStepAgent, task: str, **run_arguments: Any) -> Any:
    """Call `agent.run(task, **run_arguments)` in a thread of its own, and return its result.

    Cancelling stops the running action and returns within 2 s; no further model call or action starts.
    Raises what `run` does, the error that poisoned the executor, or `RuntimeError` if the agent is running.
    """
    if run_arguments.get("stream"):
        raise TypeError("run_agent returns only the result. For the events, use stream_agent.")
    run = Run(agent)
    await run.start(lambda: agent.run(task, **run_arguments))
    try:
        return await run.result()
    except BaseException:
        await run.finish()
        raise


def stream_agent(
    agent: MultiStepAgent, task: str, **run_arguments: Any
) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
    """`async with stream_agent(agent, task) as events`, then `async for event in events`.

    The events are those of `agent.run(stream=True)`, and the agent advances only while the next is awaited.
    Leaving the block stops the run, as cancelling `run_agent` does. Iterating raises as `run_agent` does.
    """
    return _Stream(agent, task, run_arguments)


class _Stream:
    """The context manager of `stream_agent`.

    It holds no task group or cancel scope, so an async generator may yield inside its block.
    """

    def __init__(self, agent: MultiStepAgent, task: str, run_arguments: dict[str, Any]) -> None:
        self._agent = agent
        self._begin = lambda: agent.run(task, **{**run_arguments, "stream": True})

    async def __aenter__(self) -> AsyncIterator[Any]:
        events = _Events(Run(self._agent), self._begin)
        await events.run.start(events.produce)
        self._events = events
        return events

    async def __aexit__(self, *exception: object) -> None:
        await self._events.aclose()


class _Events:
    """The events of a run, which its thread produces one at a time, as each is asked for."""

    def __init__(self, run: Run, begin: Callable[[], Iterator[Any]]) -> None:
        self.run = run
        self._begin = begin
        self._wanted: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._next: Future[Any] | None = None  # kept across a cancelled wait, so that no event is lost

    def produce(self) -> None:
        wanted = self._wanted.get()
        try:
            self.run.check()
            # Once stopped, it runs on to the next gate: smolagents' generator cannot be closed mid-step.
            for event in self._begin():
                if wanted is not None:
                    wanted.set_result(event)
                    wanted = self._wanted.get()
        finally:
            if wanted is not None:
                wanted.set_result(_END)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self.run.is_stopped:
            raise StopAsyncIteration
        if self._next is None:
            self._next = Future()
            self._wanted.put(self._next)
        await wait(self._next)
        event = self._next.result()
        if event is _END:
            await self.run.result()
            raise StopAsyncIteration
        self._next = None
        return event

    async def aclose(self) -> None:
        self.run.stop()
        self._wanted.put(None)
        await self.run.finish()
