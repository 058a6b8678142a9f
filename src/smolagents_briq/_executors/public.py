"""The two executors that users make: one that is awaited, and one that blocks and has an event loop to itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent import futures
from typing import Any, Concatenate, NoReturn, ParamSpec

import anyio

from .._concurrency.stopping import cancelled_with_current_work
from .._concurrency.tasks import Call
from .._concurrency.threads import start_thread, wait
from .._core.owner import MORE_DESCRIPTORS, SandboxOwner
from .._errors import SetupError
from .blocking import BlockingExecutor
from .executor import Executor

P = ParamSpec("P")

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
        executor = Executor(*args, **kwargs)
        super().__init__(executor)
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
        loop = self._owner.tasks.loop
        if loop and not (loop.is_current or loop.is_inherited):
            futures.wait([self._loop_thread], _JOIN_SECONDS)


async def _serve(start: Call[None], owner: SandboxOwner) -> None:
    """Keep the event loop running for as long as the sandbox's owner does."""
    await start.run()
    if owner.tasks.loop:
        await wait(owner.tasks.finished)
        if owner.recorder.events.callbacks:  # An async one runs on this loop.
            await wait(owner.recorder.events.closed)
