"""The kernel as the host knows it: what it has been given, and what follows when a job goes wrong."""

from __future__ import annotations

import dataclasses
import hashlib
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any, NoReturn

import anyio
import anyio.lowlevel

from .._backends.protocol import Needs, Sandbox, SandboxStopped, TurnedAway
from .._backends.usage import Usage
from .._backends.variables import HostOnly
from .._concurrency.tasks import Call, TaskRunner
from .._concurrency.threads import wait, wait_shielded
from .._errors import (
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorError,
    KernelDied,
    ProtocolError,
    SetupError,
    TransportError,
)
from .._limits import Limits
from .._telemetry import logger
from .._wire.messages import TRANSFERS, Reply, Request
from .._wire.text import DETAIL_CHARS, clip, redact
from .._wire.values.format import Allowance
from .calls import Calls, Follower
from .channel import Channel
from .lifecycle import Lifecycle, StateMachine, Trigger
from .recorder import Recorder

_STOP_WAIT = 1.7  # how long a cancelled call stays to see the code stopped
VARIABLES_GONE = (
    "The next action gets a new kernel. Variables, imports and functions from earlier actions are gone; "
    "the tools, the variables that you were given, packages and files remain."
)
VARIABLES_FROM_SNAPSHOT = (
    "The next action gets a new kernel. It starts from the variables, imports and functions of the last snapshot, "
    "and later ones are gone; the tools, the variables that you were given, packages and files remain."
)
_REPORT_BYTES = 2**20
_INSTALL_SLACK = 10  # so that the installer reaches its own deadline first, and says what it was doing


class Session:
    """Runs jobs in a sandbox's kernel, and remembers what that kernel has been given.

    A job that is cancelled is stopped in the sandbox too. A kernel that is lost is replaced before the next job,
    and the new one gets the same tools and variables.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        machine: StateMachine,
        tasks: TaskRunner,
        recorder: Recorder,
        limits: Limits,
        secrets: Iterable[str],
        *,
        recover: bool,
        rich_values: bool,
    ) -> None:
        self.sandbox = sandbox
        self.recorder = recorder
        self.limits = limits
        self.recover = recover
        self.arguments = Allowance(rich_values, False, size=limits.value_bytes, pixels=limits.image_pixels)
        size = limits.value_bytes if rich_values else 0
        self.answer = dataclasses.replace(self.arguments, chars=limits.answer_chars, size=size)
        self.tools: dict[str, str] = {}  # by name, the digest of each
        self.variables: dict[str, str] = {}
        self.resets: set[str] = set()  # variables to put back before the next action
        self.kept_snapshot = b""  # the header of the one whose bytes the sandbox has kept, if it has
        self.has_snapshot = False  # whether a new kernel starts from a snapshot's variables
        self.must_report_restart = False  # whether a kernel was lost, and the model has not been told
        self.interrupt: anyio.CancelScope | None = None  # Cancelling it stops the latest action.
        self._machine = machine
        self._tasks = tasks
        self._secrets = list(secrets)
        self._channel = Channel(sandbox, machine, tasks, limits)
        self._actions = 0
        self._has_kernel = False
        self._stopping: Call[Reply] | None = None

    @property
    def calls(self) -> Calls | None:
        """The host tool calls of the action that is running, if one is."""
        return self._channel.calls

    async def boot(self, needs: Sequence[list[str]] = ()) -> None:
        """Start a kernel, with the tools and variables that have been sent. Raises `SetupError`."""
        args = {
            "needs": [*(["", requirement] for requirement in self.sandbox.requirements), *needs],
            "limits": vars(self.limits),
            "answer": vars(self.answer),
            "arguments": vars(self.arguments),
            "tools": self.tools,
            "reset": list(self.variables),
            "has_snapshot": self.has_snapshot,
        }
        timeout = self.limits.install_timeout + self.limits.boot_timeout
        if self.has_snapshot:  # It is loaded, and if that fails, the kernel is started again.
            timeout += self.limits.transfer_timeout + self.limits.boot_timeout
        with self.recorder.span("setup"), self._recording_install(needs):
            try:
                reply = await self._channel.run(Request("start", args, timeout), 0)
            except (ExecutorError, ValueError, TurnedAway) as error:
                if isinstance(error, TurnedAway) and self._machine.state is Lifecycle.READY:
                    raise self._refusal(error) from error.__cause__  # The next call tries again.
                text = str(error) if isinstance(error, SetupError) else f"Set-up failed. {error}"
                raise SetupError(self.redact(text)) from error.__cause__
            if reply.failure == "install":
                raise self.install_error(reply)
            if reply.status != "ok":
                late = f"It was not ready in {self.limits.boot_timeout:g} s (boot_timeout)."
                raise SetupError(self.detail(f"The kernel did not start. {reply.result or late}\n{reply.logs}"))
        self._has_kernel = True
        self._warn_of_conflicts(reply)

    async def wait_stopped(self) -> None:
        """Wait for the stop that an earlier call left under way."""
        if self._stopping:
            await wait(self._stopping.future)
            self._stopping = None

    async def act(self, request: Request, max_body: int, follower: Follower, interrupt: anyio.CancelScope) -> Reply:
        """Run an action once, whatever happens. Cancelling `interrupt` stops it."""
        self.interrupt = interrupt
        async with self._stopping_if_cancelled():
            with interrupt:
                await self._prepare()
                self._actions += 1
                return await self._run(request, max_body, follower)
            if self._stopping is None:
                return Reply("skipped")
            await wait(self._stopping.future)
            stopped, self._stopping = self._stopping.future, None
            return stopped.result()

    async def request(self, request: Request, max_body: int = _REPORT_BYTES) -> Reply:
        """Run a job that is safe to repeat, within its timeout. The reply is `ok` or `error`."""
        await anyio.lowlevel.checkpoint_if_cancelled()  # A transfer that has outlived its action must open no job.
        if self.calls:  # Only a host tool's transfer gets here during an action.
            return await self._run_errand(self.calls, request, max_body)
        # A second try at a snapshot would save the new kernel, and pass that off as the state that was lost.
        attempts = 2 if self.recover and request.op != "snapshot" else 1
        for _ in range(attempts):
            async with self._stopping_if_cancelled():
                await self._prepare()
                reply = Reply("timeout")
                with anyio.move_on_after(request.timeout):
                    reply = await self._run(request, max_body)
            if reply.status in ("ok", "error"):
                return reply
            if reply.status == "timeout":
                seconds = min(request.timeout, self.limits.transfer_timeout)
                error = ExecutionTimeout(f"The call was given up after {seconds:g} s (transfer_timeout).")
                if request.op in TRANSFERS:
                    raise error
                self.fail(Trigger.TIMED_OUT, error)
            if reply.status != "died":
                raise ProtocolError("The sandbox's reply does not fit the request.")
            self.must_report_restart = True
        self.fail(Trigger.KERNEL_DIED, KernelDied(self.detail(reply.result)))

    async def try_install(self, needs: Needs) -> SetupError | None:
        """Install what is missing of these. If the installer fails, return the error, which poisons nothing."""
        timeout = self.limits.install_timeout + _INSTALL_SLACK
        with self._recording_install(needs) as details:
            reply = await self.request(Request("install", {"needs": needs}, timeout))
            details["outcome"] = "ok" if reply.status == "ok" else SetupError.__name__
        if reply.status != "ok":
            return self.install_error(reply)
        self._warn_of_conflicts(reply)
        return None

    async def is_alive(self) -> bool:
        """Whether the kernel is there. A sandbox that answered a moment ago cannot have slept, and is not asked."""
        if self._has_kernel and self._channel.link.has_just_heard:
            return True
        with self._reporting_transport_errors():
            return (await self._channel.run(Request("ping"), 0)).status == "ok"

    def usage(self, seconds: float) -> Usage:
        link = self._channel.link
        cpu_seconds, peak_mb = link.cpu_ms / 1000, link.peak_bytes / 2**20
        usage = Usage(cpu_seconds=cpu_seconds, peak_memory_mb=peak_mb, actions=self._actions, seconds=seconds)
        return self.sandbox.measure(usage)

    def fail(self, event: Trigger, error: ExecutorError) -> NoReturn:
        """Report what has gone wrong, and raise it."""
        self._machine.report(event, error)
        raise error

    def install_error(self, reply: Reply) -> SetupError:
        return SetupError(
            f"Installing packages failed:\n{self.detail(reply.result)}\n{self.sandbox.install_hint}".strip()
        )

    def detail(self, text: str | None) -> str:
        return clip(self.redact(text or ""), 2 * DETAIL_CHARS).strip()

    def secret_digests(self) -> list[str]:
        """By these the guest can tell which of its environment variables are secret."""
        held = [secret for secret in self._secrets if not isinstance(secret, HostOnly)]
        return [hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest() for secret in held]

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def _recording_install(self, needs: Sequence[list[str]]) -> AbstractContextManager[dict[str, Any]]:
        packages = [requirement for _, requirement in needs]
        return self.recorder.recording("install", packages=packages) if packages else nullcontext({})

    def _warn_of_conflicts(self, reply: Reply) -> None:
        """The reply to a start or an install has pip's words on the requirements that it has broken."""
        if reply.logs:
            warnings.warn(self.detail(reply.logs), stacklevel=1)

    async def _prepare(self) -> None:
        if not self._has_kernel:
            logger.info("Sandbox %s: starting a new kernel", self.sandbox.label)
            try:
                await self.boot()
            except SetupError as error:
                self.fail(Trigger.RESTART_FAILED, error)

    async def _run(self, request: Request, max_body: int, follower: Follower | None = None) -> Reply:
        try:
            with self._reporting_transport_errors():
                return self._note(request, await self._channel.run(request, max_body, follower))
        except (ExecutorError, ValueError):  # With a ValueError, the request did not arrive.
            raise
        except BaseException:
            # A transfer is atomic, and the next job bars it. Anything else has to be stopped, in a task of
            # its own, which outlives this cancelled one and ends when the executor is closed.
            if request.op not in TRANSFERS and self._machine.state is Lifecycle.READY:
                self._stopping = self._tasks.start(self._stop, request)
            raise

    async def _run_errand(self, calls: Calls, request: Request, max_body: int) -> Reply:
        with anyio.move_on_after(request.timeout), self._reporting_transport_errors():
            return await calls.send_errand(request, max_body)
        raise ExecutionTimeout(
            f"The call was given up after {self.limits.transfer_timeout:g} s (transfer_timeout)."
        )

    async def _stop(self, request: Request) -> Reply:
        try:
            with self._reporting_transport_errors():
                reply = self._note(request, await self._channel.stop())
        except ProtocolError as error:
            self.fail(Trigger.MALFORMED_REPLY, error)
        if reply.kernel_lost:
            self.must_report_restart = True
        return reply

    def _note(self, request: Request, reply: Reply) -> Reply:
        if reply.kernel_lost:
            self._has_kernel = False
        if request.op == "execute" and reply.status != "skipped":
            self.resets.clear()
        if request.op in ("snapshot", "restore") and reply.is_committed:
            self.has_snapshot = True
            self.variables.clear()  # The snapshot has them now, as the code has left them.
            self.resets.clear()
        return reply

    @contextmanager
    def _reporting_transport_errors(self) -> Iterator[None]:
        try:
            yield
        except TransportError as error:
            self._machine.report(Trigger.UNREACHABLE, error)
            raise
        except TurnedAway as refusal:
            raise self._refusal(refusal) from refusal.__cause__

    def _refusal(self, refusal: TurnedAway) -> TransportError:
        """The error for a request that did not arrive. Nothing has run, so only a lost kernel can poison."""
        error = TransportError(str(refusal))
        if isinstance(refusal, SandboxStopped):
            self._has_kernel, self.must_report_restart = False, True
            self._machine.report(Trigger.STOPPED, error)
        return error

    @asynccontextmanager
    async def _stopping_if_cancelled(self) -> AsyncIterator[None]:
        try:
            yield
        except ExecutorError:
            raise
        except BaseException as error:
            if self._stopping:
                cancelled = ExecutionInterrupted("The caller was cancelled, and its code was stopped.")
                self._machine.report(Trigger.INTERRUPTED, error if isinstance(error, Exception) else cancelled)
                await wait_shielded(self._stopping.future, _STOP_WAIT)
            raise
