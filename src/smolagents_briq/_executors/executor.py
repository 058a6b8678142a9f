"""The async executor: its arguments, and one short method for each call that it hands to its sandbox's owner."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

from PIL.Image import Image
from smolagents import AgentLogger, LogLevel
from smolagents.local_python_executor import CodeOutput

from .._backends.briq.backend import DEFAULT_IMAGE, DEFAULT_SLEEP, BriqBackend
from .._backends.briq.sdk import Client
from .._backends.protocol import Backend, plan_sandbox
from .._backends.usage import Usage
from .._concurrency.threads import in_thread
from .._core.events import OnEvent, check_callback
from .._core.lifecycle import Lifecycle
from .._core.owner import Owned, SandboxOwner
from .._limits import Limits, check_count, check_seconds
from .._operations import files, packages, snapshots
from .._operations.action import Action, OnOutput
from .._operations.advice import Advisor
from .._operations.description import describe
from .._operations.inventory import Inventory, take_inventory
from .._operations.review.baselines import Baselines
from .._operations.review.changes import Changes
from .._operations.snapshots import Snapshot
from .._operations.variables import send_variables
from .._telemetry import logger as log
from .._tools.toolbox import Toolbox
from .._wire.parsing import Buffer


class Executor(Owned):
    """All of `AsyncBriqExecutor` but `blocking`, which is the wrapper that stands above this class."""

    def __init__(
        self,
        additional_imports: Iterable[str] | None = None,
        logger: AgentLogger | None = None,
        *,
        client: Client | None = None,
        image: str = DEFAULT_IMAGE,
        size: str | None = None,
        sleep: str = DEFAULT_SLEEP,
        backend: Backend | None = None,
        execution_timeout: float = 30,
        recover: bool = False,
        host_tools: Iterable[object] = (),
        host_tool_concurrency: int = 1,
        rich_values: bool = False,
        on_output: OnOutput | None = None,
        on_event: OnEvent | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    ) -> None:
        backend = _choose_backend(backend, client, image, size, sleep)
        _check_type("recover", recover, bool)
        _check_type("rich_values", rich_values, bool)
        _check_type("limits", limits, Limits)
        host_tool_concurrency = check_count("host_tool_concurrency", host_tool_concurrency)
        if logger is not None and not hasattr(logger, "log_error"):
            raise TypeError(f"logger must be a smolagents AgentLogger, not {logger!r}")
        self.execution_timeout = execution_timeout
        self.on_output = on_output
        self.installed_packages: list[str] = []
        """What `additional_imports` and `install_packages` asked for, beyond the standard library."""
        self.figures: list[Image] = []
        """With `rich_values`, what the last action showed through `plt.show()` or `display`."""
        self.additional_imports = packages.as_list(additional_imports)
        self.logger = logger
        self._wanted = packages.check_specs(self.additional_imports)
        sandbox, self._conditions, secrets = plan_sandbox(backend, limits)
        self._owner = SandboxOwner(sandbox, limits, secrets, recover=recover, rich_values=rich_values)
        self._owner.recorder.events.subscribe(check_callback(on_event))
        self._session = self._owner.session
        self._toolbox = Toolbox(self._owner, backend, host_tools, host_tool_concurrency)
        self._baselines = baselines = Baselines()
        self._owner.tasks.finished.add_done_callback(lambda _: baselines.close())
        self._advisor = Advisor(self._session, self._conditions)
        weakref.finalize(self, self._owner.on_executor_collected)

    @property
    def lifecycle(self) -> Lifecycle:
        """The present state."""
        return self._owner.machine.state

    @property
    def sandbox(self) -> Any:
        """The sandbox, which has an `id`; on briq, the SDK's own object. None while there is none."""
        return self._owner.sandbox.handle

    @property
    def execution_timeout(self) -> float:
        """Seconds for each action from now on. Setting it raises `ValueError` unless positive and finite."""
        return self._execution_timeout

    @execution_timeout.setter
    def execution_timeout(self, seconds: float) -> None:
        self._execution_timeout = check_seconds("execution_timeout", seconds)

    @property
    def on_output(self) -> OnOutput | None:
        """The callback for each action from now on. Setting it raises `TypeError` unless callable or None."""
        return self._on_output

    @on_output.setter
    def on_output(self, callback: OnOutput | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"on_output must be a function or None, not {callback!r}")
        self._on_output = callback

    async def start(self) -> None:
        """Create the sandbox and set it up. A second call joins the first.

        Raises `SetupError`, or the SDK's own error from the create. The sandbox is then destroyed, as it is
        after a cancellation; if that fails too, both errors come in an `ExceptionGroup`.
        """
        await self._owner.start(self._set_up)

    async def execute(self, code: str) -> CodeOutput:
        """Run one action, at most once.

        Raises `CodeError` if the code does, and `ValueError` if it is over `code_bytes`; the executor stays
        ready. `ExecutionTimeout`, `ExecutionInterrupted` and cancellation stop the code, and poison the
        executor unless `recover` is set.
        """
        _check_type("code", code, str)
        return await self._owner.call("execute", self._execute, code)

    async def send_variables(self, variables: Mapping[str, Any]) -> None:
        """Set variables in the kernel. One that was sent before is reset without travelling again.

        Raises `ValueError` for a value that cannot be sent, `SetupError` if its library cannot be installed,
        and `ExecutionTimeout` after `transfer_timeout`.
        """
        _check_type("variables", variables, Mapping)
        await self._owner.call("upload", send_variables, self._session, variables, content="variables")
        self._advisor.note_variables(variables)

    async def send_tools(self, tools: Mapping[str, Any]) -> None:
        """Make tools and managed agents callable from the code, by name.

        Raises `ValueError` for one that is not in `host_tools` and cannot be rebuilt in the sandbox, and
        `ExecutionTimeout` after `transfer_timeout`.
        """
        _check_type("tools", tools, Mapping)
        await self._owner.call("upload", self._send_tools, tools, content="tools")

    async def install_packages(self, specs: Iterable[str]) -> list[str]:
        """Install what is missing of these requirements or import names, and return those that name a package.

        Raises `SetupError`, with the installer's words, or `ValueError` for an option. The executor stays ready.
        """
        wanted = packages.check_specs(specs)
        await self._owner.call("install", self._install, wanted)
        return wanted

    async def upload(self, source: files.Source, path: files.SandboxPath, gitignore: bool = False) -> None:
        """Write bytes, a binary file, or the file or folder at a `Path`, to `path` in the working folder.

        All of it arrives, or nothing changes. A folder is merged into one that is there. With `gitignore`, what
        git would ignore stays behind, and `.git` goes without its hooks and credentials.

        Raises `TypeError` for a `str` source, `ValueError` for a bad path or over `transfer_bytes`, and
        `ExecutionTimeout` after `transfer_timeout`. These, and cancellation, leave the executor ready.
        """
        _check_type("gitignore", gitignore, bool)
        arguments = self._session, self._baselines, source, path, gitignore
        await self._owner.transfer("upload", files.upload, *arguments, content="file")

    async def changes(self, path: files.SandboxPath) -> Changes:
        """What the code has changed in the folder that was uploaded to `path`. Nothing is written on the host.

        Raises `ValueError` for any other path, or as `download` does.
        """
        return await self._owner.call("changes", files.changes, self._session, self._baselines, path)

    @overload
    async def download(self, path: files.SandboxPath, to: None = None) -> bytes: ...
    @overload
    async def download(self, path: files.SandboxPath, to: files.HostPath) -> None: ...

    async def download(self, path: files.SandboxPath, to: files.HostPath | None = None) -> bytes | None:
        """Return the bytes of a file in the working folder. With `to`, write a file or a folder there instead.

        `to` gets all of it or stays as it was. Raises `FileNotFoundError`, or as `upload` does.
        """
        if to is None:
            return await self._owner.transfer("download", files.download, self._session, path)
        await self._owner.transfer("download", files.download_to, self._session, path, to)
        return None

    async def list_files(self, path: files.SandboxPath = ".", recursive: bool = False) -> list[str]:
        """The sorted names in a folder, or with `recursive` the paths from it to all the files below it.

        Raises as `download` does.
        """
        _check_type("recursive", recursive, bool)
        return await self._owner.transfer("list_files", files.list_files, self._session, path, recursive)

    async def describe(self) -> str:
        """A short text that tells a model about this sandbox as it is now: packages, network, limits and files."""
        return self._describe(await self._owner.call("describe", take_inventory, self._session))

    async def snapshot(self) -> Snapshot:
        """Save the code's variables, the files of its working, home and temporary folders, and its packages' names.

        Raises `ValueError` over `snapshot_bytes`, `ExecutionTimeout` after `transfer_timeout`, and `KernelDied`,
        even with `recover`, if the variables were lost before they could be saved.
        """
        return await self._owner.call("snapshot", self._snapshot)

    async def restore(self, data: Snapshot | Buffer) -> dict[str, str]:
        """Replace the variables and files with a snapshot's. Return, by name, what did not come back, and why.

        This runs the code of the snapshot's author, in the sandbox. Raises `ValueError`, before anything changes,
        if the data is damaged, too large or of a later version, and `ExecutionTimeout` after `transfer_timeout`.
        """
        return await self._owner.call("restore", self._restore, data)

    def usage(self) -> Usage:
        """What the sandbox has used so far. It sends no request, and answers in every state, from any thread."""
        return self._owner.usage()

    async def interrupt(self) -> None:
        """Stop the running action, if there is one, without waiting. Its caller gets `ExecutionInterrupted`."""
        self._owner.interrupt()

    async def aclose(self) -> None:
        """Destroy the sandbox, without waiting for a running call. Once that has succeeded, do nothing.

        Raises the SDK's own error, or `ExecutorError` after `cleanup_timeout`, and can then be called again.
        Cancelling ends the wait and not the destruction.
        """
        await self._owner.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._owner.close_after(error)

    async def _set_up(self) -> None:
        self._announce("Creating a sandbox")
        await self._owner.create()
        self._announce(f"Sandbox {self._owner.sandbox.label}: installing what is missing, and starting the kernel")
        await self._session.boot(await in_thread(packages.needs_of, self._wanted))
        self.installed_packages = list(self._wanted)

    async def _execute(self, code: str) -> CodeOutput:
        self.figures = []
        source, limit = code.encode("utf-8", "surrogatepass"), self._session.limits.code_bytes
        if len(source) > limit:
            raise ValueError(
                f"The code is {len(source):,} bytes, over the limit of {limit:,} (code_bytes). "
                "Keep data in a variable or a file."
            )
        self._advisor.installed = self.installed_packages
        action = Action(
            self, self._session, self._toolbox.on_host, self._advisor, self.execution_timeout, self.on_output
        )
        try:
            with self._session.recorder.recording("action", code=code):
                return await action.run(source)
        finally:
            self.figures = action.figures

    def _describe(self, inventory: Inventory | None) -> str:
        return describe(
            self._session,
            self._conditions,
            inventory,
            installed=self.installed_packages,
            timeout=self.execution_timeout,
            concurrency=self._toolbox.on_host.concurrency,
        )

    async def _snapshot(self) -> Snapshot:
        return await snapshots.take(self._session, self.installed_packages)

    async def _restore(self, data: Snapshot | Buffer) -> dict[str, str]:
        missing, installed = await snapshots.restore(self._session, data, self.installed_packages)
        self._note_installed(installed)
        return missing

    async def _install(self, wanted: list[str]) -> None:
        if not wanted:
            return
        self._announce(f"Installing what is missing of {len(wanted)} package(s)")
        if error := await self._session.try_install(await in_thread(packages.needs_of, wanted)):
            raise error
        self._note_installed(wanted)

    async def _send_tools(self, tools: Mapping[str, Any]) -> None:
        try:
            await self._toolbox.send(tools, self.installed_packages)
        finally:
            self._note_installed(self._toolbox.environment.installed)

    def _note_installed(self, specs: list[str]) -> None:
        self.installed_packages = list(dict.fromkeys([*self.installed_packages, *specs]))

    def _announce(self, text: str) -> None:
        log.info("%s", text)
        if self.logger:
            self.logger.log(text, level=LogLevel.INFO)


def _choose_backend(
    backend: Backend | None, client: Client | None, image: str, size: str | None, sleep: str
) -> Backend:
    if backend is None:
        return BriqBackend(client=client, image=image, size=size, sleep=sleep)
    if not (client is None and image is DEFAULT_IMAGE and size is None and sleep is DEFAULT_SLEEP):
        raise TypeError("client, image, size and sleep cannot go beside backend=. Give them to BriqBackend.")
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(f"backend must be a BriqBackend, LocalBackend or CommandBackend, not {backend!r}")
    return backend


def _check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
