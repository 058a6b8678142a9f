"""The executor for code that cannot await. It forwards to the async one, and decides nothing."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, overload

from PIL.Image import Image
from smolagents.local_python_executor import CodeOutput, PythonExecutor

from .._backends.usage import Usage
from .._concurrency.stopping import cancelled_with_current_work
from .._concurrency.tasks import Call
from .._core.lifecycle import Lifecycle
from .._core.owner import Owned, owner_of
from .._errors import ExecutorError, raise_with_cleanup
from .._operations.action import OnOutput
from .._operations.files import HostPath, SandboxPath, Source
from .._operations.review.changes import Changes
from .._operations.snapshots import Snapshot
from .._wire.parsing import Buffer
from .executor import Executor

T = TypeVar("T")


class BlockingExecutor(Owned, PythonExecutor):  # type: ignore[misc]
    """A smolagents executor. Each method raises what its namesake in `Executor` does."""

    allow_pickle = False
    """smolagents' remote executors have this switch. Here nothing from the sandbox is ever unpickled."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._owner = owner_of(executor)
        self.additional_imports = executor.additional_imports
        self.logger = executor.logger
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
    def figures(self) -> list[Image]:
        """With `rich_values`, what the last action showed through `plt.show()` or `display`."""
        return self._executor.figures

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
        """Run one action. Raises as `Executor.execute` does; Ctrl-C counts as a cancellation."""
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
        """The same as calling the executor."""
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

    def upload(self, source: Source, path: SandboxPath, gitignore: bool = False) -> None:
        """Write a file or a folder in the working folder. Raises `TypeError` or `ValueError`."""
        self._call(self._executor.upload, source, path, gitignore)

    def changes(self, path: SandboxPath) -> Changes:
        """What the code has changed in the folder that was uploaded to `path`. Raises `ValueError` for another."""
        return self._call(self._executor.changes, path)

    @overload
    def download(self, path: SandboxPath, to: None = None) -> bytes: ...
    @overload
    def download(self, path: SandboxPath, to: HostPath) -> None: ...

    def download(self, path: SandboxPath, to: HostPath | None = None) -> bytes | None:
        """Return a file's bytes, or write a file or folder at `to`. Raises `FileNotFoundError` or `ValueError`."""
        return self._call(self._executor.download, path, to)

    def list_files(self, path: SandboxPath = ".", recursive: bool = False) -> list[str]:
        """The sorted names in a folder, or the paths of all the files below it. Raises as `download` does."""
        return self._call(self._executor.list_files, path, recursive)

    def describe(self) -> str:
        """A short text that tells a model about this sandbox. Pass it to the agent as `instructions`."""
        return self._call(self._executor.describe)

    def snapshot(self) -> Snapshot:
        """Save the variables, the files and the list of packages. Raises `ValueError` over `snapshot_bytes`."""
        return self._call(self._executor.snapshot)

    def restore(self, data: Snapshot | Buffer) -> dict[str, str]:
        """Put a snapshot in place, and say what did not come back. Raises `ValueError` for bad data."""
        return self._call(self._executor.restore, data)

    def usage(self) -> Usage:
        """What the sandbox has used so far. It sends no request, and answers in every state."""
        return self._executor.usage()

    def interrupt(self) -> None:
        """Stop the running action, if there is one, without waiting for that. Any thread may call this."""
        self._owner.interrupt()

    def cleanup(self) -> None:
        """Destroy the sandbox, even if its event loop has ended. Raises as `aclose` does, and can be retried."""
        self._owner.close_from_thread()

    def delete(self) -> None:
        """The same as `cleanup`."""
        self.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.cleanup()
        except Exception as failure:
            raise_with_cleanup(error, failure)

    def _call(self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        call = Call(method, *args)
        with cancelled_with_current_work(call):
            return self._owner.call_from_thread(call)


def describe_settings(executor: BlockingExecutor) -> str:
    """As much of `describe` as needs no request, for where none can be made."""
    return executor._executor._describe(None)  # noqa: SLF001
