"""The two executors that users make: one that is awaited, and one that blocks and has an event loop to itself."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, Concatenate, NoReturn, ParamSpec

import anyio

from .._concurrency.stopping import cancelled_with_current_work
from .._concurrency.tasks import Call
from .._concurrency.threads import start_thread, wait
from .._core.calls import served_call
from .._core.owner import MORE_DESCRIPTORS, SandboxOwner, owner_of
from .._errors import SetupError
from .blocking import BlockingExecutor
from .executor import Executor

P = ParamSpec("P")

# Each BriqExecutor, by the id of the executor that it wraps. A reference back would delay its collection.
_wrappers: weakref.WeakValueDictionary[int, BriqExecutor] = weakref.WeakValueDictionary()
_JOIN_SECONDS = 5
_NOT_FOR_AGENTS = (
    "CodeAgent cannot await an AsyncBriqExecutor. Pass executor=executor.blocking and await "
    "run_agent(agent, task), or use BriqExecutor. To run code yourself, await executor.execute(code)."
)


class AsyncBriqExecutor(Executor):
    """Runs code in a Jupyter kernel in one sandbox that it owns, on asyncio or trio.

    Args:
        additional_imports: Packages to install, as requirement specifiers or import names.
        logger: A smolagents logger, which is told of the slow phases.
        client, image, size, sleep: Shorthand for `backend=BriqBackend(...)`.
        backend: A `BriqBackend` (the default), a `LocalBackend` or a `CommandBackend`.
        execution_timeout: Seconds for one action, not counting its host tool calls.
        recover: Stay ready after a timeout, an interrupt, a dead kernel or a lost reply.
        host_tools: The tools and managed agents, or their names, that run in this process.
        host_tool_concurrency: How many of their calls may run at once, when the code makes them from threads.
        rich_values: Let arrays, images, figures and tables come back.
        on_output: A plain or async function, called with text while an action prints it.
        on_event: A plain or async function, called in order with each `Event`.
        limits: The other deadlines, and sizes.

    The constructor raises `TypeError` or `ValueError` for a bad argument, and makes no sandbox.

    Calls run one at a time. Each raises `ExecutorUnusable` unless the executor is ready, and may raise
    `TransportError` or `ProtocolError`, which poison it, or `KernelDied`, which does unless `recover` is set.
    """

    @functools.cached_property
    def blocking(self) -> BlockingExecutor:
        """This executor as a smolagents `PythonExecutor`, for any thread but its event loop's."""
        return BlockingExecutor(self)

    def __bool__(self) -> bool:
        # CodeAgent's `executor or ...` is the last moment at which it lets an error of ours through.
        frame = inspect.currentframe()
        if frame and frame.f_back and frame.f_back.f_globals.get("__name__") == "smolagents.agents":
            raise TypeError(_NOT_FOR_AGENTS)
        return True

    def __call__(self, code: str) -> NoReturn:
        raise TypeError(_NOT_FOR_AGENTS)


def _with_arguments_of(
    constructor: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the signature of another class, for type checkers and for `help`."""
    return functools.wraps(constructor.__init__, assigned=())


class BriqExecutor(BlockingExecutor):
    """An executor for `CodeAgent(executor=...)`, with the arguments of `AsyncBriqExecutor`.

    The constructor creates and sets up the sandbox, and raises as `AsyncBriqExecutor` and its `start` do.
    It works from any thread, and inside a running event loop. Close it, with `with` or `cleanup()`.
    """

    @_with_arguments_of(Executor)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        executor = AsyncBriqExecutor(*args, **kwargs)
        super().__init__(executor)
        _wrappers[id(executor)] = self
        start = Call(executor.start)
        try:
            with cancelled_with_current_work(start):
                # The thread is a daemon with no reference to us, so a forgotten executor delays no exit.
                self._loop_thread = start_thread(anyio.run, _serve, start, self._owner)
                self._loop_thread.add_done_callback(lambda _: start.cancel())
                start.wait_blocking()
        except BaseException:  # This is Ctrl-C, which may come just before the start or just after it.
            start.cancel()
            start.wait_blocking()
            if not self._owner.machine.cause:
                self._owner.begin_close()
            raise
        if start.future.cancelled():
            error = self._loop_thread.exception()
            raise SetupError(f"An event loop could not be started: {error}. {MORE_DESCRIPTORS}") from error
        start.future.result()

    def cleanup(self) -> None:
        """Destroy the sandbox. Raises as `AsyncBriqExecutor.aclose` does, and can be retried."""
        super().cleanup()
        loop, delivery = self._owner.tasks.loop, self._owner.recorder.events.delivery
        if delivery and not delivery.done():  # The loop stays for a slow `on_event`, which may be our caller.
            return
        if loop and not (loop.is_current or loop.is_inherited):
            futures.wait([self._loop_thread], _JOIN_SECONDS)


def calling_executor() -> Any:
    """Inside a host tool, the executor whose code called it: a blocking one, or in an async tool an async one.

    Its `upload`, `download` and `list_files` work until the call ends. Raises `RuntimeError` anywhere else.
    """
    served = served_call.get()
    if served is None or (executor := served.executor) is None:
        raise RuntimeError(
            "calling_executor() works only inside a host tool, while the sandbox's code is calling it. Name the "
            "tool in host_tools. If it starts threads, call this first and pass them the executor."
        )
    assert isinstance(executor, AsyncBriqExecutor)
    if (loop := owner_of(executor).tasks.loop) and loop.is_current:
        return executor
    served.admits_any_thread = True
    return _wrappers.get(id(executor)) or executor.blocking


async def _serve(start: Call[None], owner: SandboxOwner) -> None:
    """Keep the event loop running for as long as the sandbox's owner does."""
    await start.run()
    if owner.tasks.loop:
        await wait(owner.tasks.finished)
        if delivery := owner.recorder.events.delivery:  # An async `on_event` runs on this loop.
            await wait(delivery)
