"""The executor for code that cannot await. It forwards to the async one, and decides nothing."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import anyio
from smolagents.local_python_executor import CodeOutput, PythonExecutor

from ._core.lifecycle import Lifecycle
from ._errors import ExecutorError, ExecutorUnusable, raise_with_cleanup
from ._executor import AsyncBriqExecutor
from ._operations.action import OnOutput
from ._operations.files import SandboxPath, Source
from ._runs import cancelled_with_run
from ._threads import Detached, Loop, start_thread, wait

P = ParamSpec("P")
T = TypeVar("T")

_POLL = 0.1  # for a loop that has stopped, and for Ctrl-C where it cannot break a wait


class BlockingExecutor(PythonExecutor):  # type: ignore[misc]
    """A smolagents executor. Each method raises what its namesake in `AsyncBriqExecutor` does."""

    def __init__(self, executor: AsyncBriqExecutor) -> None:
        self._executor = executor
        self.state: dict[str, Any] = {"_print_outputs": ""}
        """Where CodeAgent looks for the logs of an action that failed."""

    @property
    def lifecycle(self) -> Lifecycle:
        """The present state."""
        return self._executor.lifecycle

    @property
    def sandbox(self) -> Any:
        """The sandbox, which has an `id`. None once it is destroyed."""
        return self._executor.sandbox

    @property
    def installed_packages(self) -> list[str]:
        """What `additional_imports` and `install_packages` asked for, beyond the standard library."""
        return self._executor.installed_packages

    @property
    def execution_timeout(self) -> float:
        """Seconds for each action from now on. Setting it raises `ValueError` unless positive and finite."""
        return self._executor.execution_timeout

    @execution_timeout.setter
    def execution_timeout(self, seconds: float) -> None:
        self._executor.execution_timeout = seconds

    @property
    def on_output(self) -> OnOutput | None:
        """The callback for each action from now on. Setting it raises `TypeError` unless callable or None."""
        return self._executor.on_output

    @on_output.setter
    def on_output(self, callback: OnOutput | None) -> None:
        self._executor.on_output = callback

    def __call__(self, code_action: str) -> CodeOutput:
        """Run one action. Raises as `AsyncBriqExecutor.execute` does; Ctrl-C counts as a cancellation."""
        logs = ""
        try:
            output = self._call(self._executor.execute, code_action)
            logs = output.logs
        except ExecutorError as error:
            logs = error.logs
            raise
        finally:
            self.state["_print_outputs"] = logs
        return output

    def run_code_raise_errors(self, code: str) -> CodeOutput:
        """The same as calling the executor, and raises the same."""
        return self(code)

    def send_variables(self, variables: Mapping[str, Any]) -> None:
        """Set variables in the kernel. Raises `ValueError` for a value that cannot be sent."""
        self._call(self._executor.send_variables, variables)

    def send_tools(self, tools: Mapping[str, Any]) -> None:
        """Make tools callable from the code. Raises `ValueError` for one that needs `host_tools`."""
        self._call(self._executor.send_tools, tools)

    def install_packages(self, specs: Iterable[str]) -> list[str]:
        """Install what is missing. Raises `SetupError`, with the installer's words."""
        return self._call(self._executor.install_packages, specs)

    def upload(self, source: Source, path: SandboxPath) -> None:
        """Write a file in the working folder. Raises `TypeError` for a `str` source, or `ValueError`."""
        self._call(self._executor.upload, source, path)

    def download(self, path: SandboxPath) -> bytes:
        """Read a file in the working folder. Raises `FileNotFoundError` or `ValueError`."""
        return self._call(self._executor.download, path)

    def list_files(self, path: SandboxPath = ".") -> list[str]:
        """The sorted names in one folder. Raises `FileNotFoundError` or `ValueError`."""
        return self._call(self._executor.list_files, path)

    def interrupt(self) -> None:
        """Stop the running action, if any, from any thread. Never waits or raises."""
        self._executor._interrupt()

    def cleanup(self) -> None:
        """Destroy the sandbox, even if its event loop has ended. Raises as `aclose` does, and can be retried."""
        executor = self._executor
        if executor.lifecycle is not Lifecycle.DESTROYED and not executor._is_called_by_own_action():
            _refuse_on(executor._loop)
        destroying = executor._begin_close()
        if not (executor._loop and executor._loop.is_current):  # an async host tool must not hold up the loop
            executor._tenure.see_through_blocking(destroying)

    def delete(self) -> None:
        """The same as `cleanup`, and raises the same."""
        self.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.cleanup()
        except Exception as failure:
            raise_with_cleanup(error, failure)

    def _call(self, method: Callable[..., Awaitable[T]], *args: Any, loop: Loop | None = None) -> T:
        machine = self._executor._machine
        loop = loop or self._executor._loop
        if loop is None or machine.cause:
            raise machine.unusable() from machine.cause
        _refuse_on(loop)
        if not loop.has_stopped:
            task = Detached(loop, method, *args)
            try:
                with cancelled_with_run(task):
                    _wait_for(task, loop)
            except BaseException:  # Ctrl-C, or a signal handler's exception
                task.cancel()
                _wait_for(task, loop)
                raise
            if task.future.done() and not task.was_cut_off:
                return task.future.result()
        if machine.cause:
            raise machine.unusable() from machine.cause
        raise ExecutorUnusable(
            "This executor is unusable: the event loop that started it has ended, or was left behind by a fork."
        )


def _wait_for(task: Detached[Any], loop: Loop) -> None:
    # Once more after the loop has stopped, for an outcome that is on its way between threads.
    while True:
        is_last = loop.has_stopped
        if futures.wait([task.future], _POLL).done or is_last:
            return


def _refuse_on(loop: Loop | None) -> None:
    if loop is not None and loop.is_current:
        raise ExecutorUnusable(
            "A blocking call would deadlock here, on the executor's own event loop thread. Await the "
            "executor's own methods, and run the agent with `await run_agent(agent, task)`."
        )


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
        super().__init__(AsyncBriqExecutor(*args, **kwargs))
        started: Future[Loop] = Future()
        finished: Future[None] = Future()
        # A daemon, which holds no reference to us: a forgotten executor is collected, and delays no exit.
        self._serving = start_thread(anyio.run, _serve, started, finished)
        self._finish = weakref.finalize(self, finished.set_result, None)
        self._finish.atexit = False
        try:
            self._loop = started.result(timeout=60)
            self._call(self._executor.start, loop=self._loop)
        except BaseException:
            if not self._executor._machine.cause:  # Ctrl-C came just before we waited for the start, or just after
                self._executor._begin_close()
            self._finish()
            raise

    def cleanup(self) -> None:
        """Destroy the sandbox. Raises as `AsyncBriqExecutor.aclose` does, and can be retried."""
        try:
            super().cleanup()
        finally:
            self._finish()
        if not self._loop.is_current:
            futures.wait([self._serving], 5)


async def _serve(started: Future[Loop], finished: Future[None]) -> None:
    started.set_result(Loop())
    await wait(finished)
