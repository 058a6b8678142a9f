"""`AsyncBriqExecutor`: its arguments, its phases, and the turn that each call takes."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NoReturn, Self

import anyio
from smolagents import AgentLogger, LogLevel
from smolagents.local_python_executor import CodeOutput

from ._backends.briq.backend import DEFAULT_IMAGE, DEFAULT_SLEEP, BriqBackend
from ._backends.briq.sdk import Client
from ._backends.protocol import Backend, Sandbox
from ._core.lifecycle import Lifecycle, StateMachine
from ._core.provisioning import Tenure
from ._core.session import Session
from ._errors import ExecutorUnusable, ProtocolError, Refused, TransportError, raise_with_cleanup
from ._limits import Limits, check_seconds
from ._operations import files, packages
from ._operations.action import Action, OnOutput
from ._operations.variables import send_variables
from ._telemetry import logger as log
from ._telemetry import span
from ._threads import Detached, Loop, in_thread, wait_shielded
from ._tools.toolbox import Toolbox
from ._wire.messages import Request

if TYPE_CHECKING:
    from ._blocking import BlockingExecutor

_CREATE_COURTESY = 0.5
_NOT_FOR_AGENTS = (
    "CodeAgent cannot await an AsyncBriqExecutor. Pass executor=executor.blocking and await "
    "run_agent(agent, task), or use BriqExecutor. To run code yourself, await executor.execute(code)."
)


class AsyncBriqExecutor:
    """Runs code in a Jupyter kernel in one sandbox that it owns, on asyncio or trio.

    Args:
        additional_imports: Packages to install, as requirement specifiers or import names.
        logger: A smolagents logger, which is told of the slow phases.
        client, image, size, sleep: Shorthand for `backend=BriqBackend(...)`.
        backend: A `BriqBackend` (the default) or a `LocalBackend`.
        execution_timeout: Seconds for one action, not counting its host tool calls.
        recover: Stay ready after a timeout, an interrupt, a dead kernel or a lost reply.
        host_tools: The tools and managed agents, or their names, that run in this process.
        rich_values: Let arrays, images, figures and tables come back.
        on_output: A plain or async function, called with text while an action prints it.
        limits: The other deadlines, and sizes.

    The constructor raises `TypeError` or `ValueError` for a bad argument, and makes no sandbox.

    Calls take turns. Each raises `ExecutorUnusable` unless the executor is ready, and may raise
    `TransportError` or `ProtocolError`, which poison it, or `KernelDied`, which does unless `recover` is set.
    """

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
        rich_values: bool = False,
        on_output: OnOutput | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    ) -> None:
        backend = _choose_backend(backend, client, image, size, sleep)
        _check_type("recover", recover, bool)
        _check_type("rich_values", rich_values, bool)
        _check_type("limits", limits, Limits)
        if logger is not None and not hasattr(logger, "log_error"):
            raise TypeError(f"logger must be a smolagents AgentLogger, not {logger!r}")
        self.execution_timeout = execution_timeout
        self.on_output = on_output
        self.installed_packages: list[str] = []
        """What `additional_imports` and `install_packages` asked for, beyond the standard library."""
        self._wanted = packages.check_specs(additional_imports)
        self._agent_logger = logger
        self._sandbox = sandbox = backend._new_sandbox()
        self._machine = StateMachine(lambda old, new: log.info("Sandbox %s: %s -> %s", sandbox.label, old, new))
        self._tenure = Tenure(sandbox, self._machine, limits)
        self._session = Session(
            sandbox,
            self._machine,
            limits,
            backend._secret_env.values(),
            recover=recover,
            rich_values=rich_values,
        )
        self._toolbox = Toolbox(self._session, host_tools)
        self._lock: anyio.Lock  # made by start(), for the loop that it runs in
        self._loop: Loop | None = None
        self._call: anyio.CancelScope | None = None
        self._action: Action | None = None
        self._serving: Detached[None] | None = None
        self._blocking: BlockingExecutor | None = None
        weakref.finalize(self, _warn_if_forgotten, sandbox)

    @property
    def lifecycle(self) -> Lifecycle:
        """The present state."""
        return self._machine.state

    @property
    def sandbox(self) -> Any:
        """The sandbox, which has an `id`; on briq, the SDK's own object. None while there is none."""
        return self._sandbox.handle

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

    @property
    def blocking(self) -> BlockingExecutor:
        """This executor as a smolagents `PythonExecutor`, for any thread but its event loop's."""
        from ._blocking import BlockingExecutor  # which imports this module

        if self._blocking is None:
            self._blocking = BlockingExecutor(self)
        return self._blocking

    async def start(self) -> None:
        """Create the sandbox and set it up. A second call joins the first.

        Raises `SetupError`, or the SDK's own error from the create. The sandbox is then destroyed, as it is
        after a cancellation; if that fails too, both errors come in an `ExceptionGroup`.
        """
        if self._loop is not None or self.lifecycle is not Lifecycle.CREATING:
            return await self._join_start()
        self._lock = anyio.Lock()
        self._loop = Loop()
        try:
            async with self._lock, self._until_closed():
                await self._set_up()
        except BaseException as error:
            self._machine.poison(
                error if isinstance(error, Exception) else ExecutorUnusable("Set-up was cancelled.")
            )
            if self._tenure.is_creating:  # which cannot be stopped: its thread destroys what it makes
                await wait_shielded(self._begin_close(), _CREATE_COURTESY)
            else:
                await self._close_after(error)
            raise

    async def execute(self, code: str) -> CodeOutput:
        """Run one action, at most once.

        Raises `CodeError` if the code does, and `ValueError` if it is over `code_bytes`; the executor stays
        ready. `ExecutionTimeout`, `ExecutionInterrupted` and cancellation stop the code, and poison the
        executor unless `recover` is set.
        """
        _check_type("code", code, str)
        async with self._turn("execute") as session:
            source, limit = code.encode("utf-8", "surrogatepass"), session.limits.code_bytes
            if len(source) > limit:
                raise Refused(
                    f"The code is {len(source):,} bytes, over the limit of {limit:,} (code_bytes). "
                    "Keep data in a variable or a file."
                )
            self._action = Action(session, self._toolbox.on_host, self.execution_timeout, self.on_output)
            try:
                return await self._action.run(source)
            finally:
                self._action = None

    async def send_variables(self, variables: Mapping[str, Any]) -> None:
        """Set variables in the kernel. One that was sent before is reset without travelling again.

        Raises `ValueError` for a value that cannot be sent, `SetupError` if its library cannot be installed,
        and `ExecutionTimeout` after `transfer_timeout`.
        """
        _check_type("variables", variables, Mapping)
        async with self._turn("upload", content="variables") as session:
            await send_variables(session, variables)

    async def send_tools(self, tools: Mapping[str, Any]) -> None:
        """Make tools and managed agents callable from the code, by name.

        Raises `ValueError` for one that is not in `host_tools` and cannot be rebuilt in the sandbox, and
        `ExecutionTimeout` after `transfer_timeout`.
        """
        _check_type("tools", tools, Mapping)
        async with self._turn("upload", content="tools"):
            try:
                await self._toolbox.send(tools, self.installed_packages)
            finally:
                installed = [*self.installed_packages, *self._toolbox.environment.installed]
                self.installed_packages = list(dict.fromkeys(installed))

    async def install_packages(self, specs: Iterable[str]) -> list[str]:
        """Install what is missing of these requirements or import names, and return those that name a package.

        Raises `SetupError`, with the installer's words, or `ValueError` for an option. The executor stays ready.
        """
        wanted = packages.check_specs(specs)
        async with self._turn("install") as session:
            if wanted:
                self._announce(f"Installing what is missing of {len(wanted)} package(s)")
                args = {"needs": await in_thread(packages.needs_of, wanted)}
                reply = await session.request(Request("install", args, session.limits.install_timeout + 10))
                if reply.status != "ok":
                    raise session.install_error(reply)
                self.installed_packages = list(dict.fromkeys([*self.installed_packages, *wanted]))
        return wanted

    async def upload(self, source: files.Source, path: files.SandboxPath) -> None:
        """Write bytes, a `Path` or a binary file to `path` in the working folder, atomically.

        Raises `TypeError` for a `str` source, `ValueError` for a bad path or over `transfer_bytes`, and
        `ExecutionTimeout` after `transfer_timeout`. These, and cancellation, leave the executor ready.
        """
        async with self._turn("upload", content="file") as session:
            await files.upload(session, source, path)

    async def download(self, path: files.SandboxPath) -> bytes:
        """Read a regular file in the working folder. Raises `FileNotFoundError`, or as `upload` does."""
        async with self._turn("download") as session:
            return await files.download(session, path)

    async def list_files(self, path: files.SandboxPath = ".") -> list[str]:
        """The sorted names in one folder. Raises as `download` does."""
        async with self._turn("list_files") as session:
            return await files.list_files(session, path)

    async def interrupt(self) -> None:
        """Stop the running action, if any, whose caller gets `ExecutionInterrupted`. Never waits or raises."""
        self._interrupt()

    async def aclose(self) -> None:
        """Destroy the sandbox, without waiting for a running call. Once that has succeeded, do nothing.

        Raises the SDK's own error, or `ExecutorError` after `cleanup_timeout`, and can then be called again.
        Cancelling ends the wait and not the destruction.
        """
        await self._tenure.see_through(self._begin_close(), shield=False)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._close_after(error)

    def __bool__(self) -> bool:
        # CodeAgent's `executor or ...` is the last moment at which it lets an error of ours through.
        if sys._getframe(1).f_globals.get("__name__") == "smolagents.agents":
            raise TypeError(_NOT_FOR_AGENTS)
        return True

    def __call__(self, code: str) -> NoReturn:
        raise TypeError(_NOT_FOR_AGENTS)

    async def _set_up(self) -> None:
        self._announce("Creating a sandbox")
        await self._tenure.create()
        self._serving = Detached(Loop(), self._sandbox.serve)
        self._announce(f"Sandbox {self._sandbox.label}: installing what is missing, and starting the kernel")
        await self._session.boot(await in_thread(packages.needs_of, self._wanted))
        self.installed_packages = list(self._wanted)
        self._machine.move(Lifecycle.READY)
        self._machine.check_ready()  # unless another thread has closed it

    async def _join_start(self) -> None:
        if self.lifecycle is Lifecycle.CREATING:
            async with self._lock:
                if self._machine.cause:
                    raise self._machine.cause
        self._machine.check_ready()

    @asynccontextmanager
    async def _turn(self, name: str, **attributes: str) -> AsyncIterator[Session]:
        if self._is_called_by_own_action():
            raise ExecutorUnusable(
                "An executor's own host tool or on_output cannot call it, except to interrupt or close it: "
                "the action is waiting for them. A managed agent needs an executor of its own."
            )
        if self._loop is None or self._machine.cause:
            raise self._machine.unusable() from self._machine.cause
        if not self._loop.is_current:
            raise ExecutorUnusable(
                "This executor is unusable outside the event loop that started it, but to close it."
            )
        async with self._lock, self._until_closed():
            await self._session.settle()
            self._machine.check_ready()
            try:
                with span(name, self._sandbox, **attributes):
                    yield self._session
            except (TransportError, ProtocolError) as error:
                self._machine.poison(error)
                raise

    @asynccontextmanager
    async def _until_closed(self) -> AsyncIterator[None]:
        with anyio.CancelScope() as self._call:
            yield
            return
        raise self._machine.unusable()

    def _is_called_by_own_action(self) -> bool:
        action = self._action
        return action is not None and action.is_caller

    def _interrupt(self) -> None:
        """From any thread."""
        action, loop = self._action, self._loop
        if action and loop:
            loop.call_here(action.interrupt.cancel)

    def _begin_close(self) -> Future[None]:
        """From any thread. Nothing after this can keep the sandbox from being destroyed."""
        destroying = self._tenure.begin_destroy()
        self._session.abandon()
        if self._serving:
            self._serving.cancel()
        if self._loop and self._call:
            self._loop.call_here(self._call.cancel)
        return destroying

    async def _close_after(self, error: BaseException | None) -> None:
        try:
            await self._tenure.see_through(self._begin_close(), shield=True)
        except Exception as failure:
            raise_with_cleanup(error, failure)

    async def _is_alive(self) -> bool:
        async with self._turn("ping") as session:
            return await session.is_alive()

    def _announce(self, text: str) -> None:
        log.info("%s", text)
        if self._agent_logger:
            self._agent_logger.log(text, level=LogLevel.INFO)


def _choose_backend(
    backend: Backend | None, client: Client | None, image: str, size: str | None, sleep: str
) -> Backend:
    if backend is None:
        return BriqBackend(client=client, image=image, size=size, sleep=sleep)
    if not (client is None and image is DEFAULT_IMAGE and size is None and sleep is DEFAULT_SLEEP):
        raise TypeError("client, image, size and sleep cannot go beside backend=. Give them to BriqBackend.")
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(f"backend must be BriqBackend(...) or LocalBackend(...), not {backend!r}")
    return backend


def _check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def _warn_if_forgotten(sandbox: Sandbox) -> None:
    if sandbox.may_exist:
        text = f"An executor was never closed, so its sandbox {sandbox.label} was not destroyed. Use `with`."
        warnings.warn(text, ResourceWarning, stacklevel=1)
