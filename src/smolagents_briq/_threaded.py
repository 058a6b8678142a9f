"""`BriqExecutor`: the blocking wrapper around an async executor that has an event loop to itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent import futures
from typing import Any, Concatenate, ParamSpec

import anyio

from ._blocking import BlockingExecutor
from ._concurrency.tasks import Call, TaskRunner
from ._concurrency.threads import start_thread, wait
from ._core.owner import MORE_DESCRIPTORS
from ._errors import SetupError
from ._executor import AsyncBriqExecutor
from ._runs import cancelled_with_run

P = ParamSpec("P")

_JOIN_SECONDS = 5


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

    @_with_arguments_of(AsyncBriqExecutor)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        executor = AsyncBriqExecutor(*args, **kwargs)
        super().__init__(executor)
        start = Call(executor.start)
        try:
            with cancelled_with_run(start):
                # The thread is a daemon with no reference to us, so a forgotten executor delays no exit.
                self._loop_thread = start_thread(anyio.run, _serve, start, self._owner.tasks)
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


async def _serve(start: Call[None], tasks: TaskRunner) -> None:
    """Keep the event loop running for as long as the sandbox's owner does."""
    await start.run()
    if tasks.loop:
        await wait(tasks.finished)
