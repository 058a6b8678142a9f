"""The kernel as the host knows it: what it has been given, and what follows when a job goes wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

from .._backends.protocol import Sandbox
from .._errors import ExecutionInterrupted, ExecutionTimeout, ExecutorError, KernelDied, ProtocolError, SetupError
from .._limits import Limits
from .._telemetry import logger, span
from .._threads import Detached, Loop, wait, wait_shielded
from .._wire.messages import Reply, Request
from .._wire.text import DETAIL_CHARS, clip
from .._wire.values.format import Allowance
from .channel import Channel, Follower
from .lifecycle import Lifecycle, StateMachine

E = TypeVar("E", bound=ExecutorError)

STOP_WAIT = 1.7  # how long a cancelled caller stays to see the code stopped
VARIABLES_GONE = (
    "The next action gets a new kernel. Variables, imports and functions from earlier actions are gone; "
    "the tools, the variables that you were given, packages and files remain."
)
_TRANSFERS = ("upload", "download", "list")
_REPORT_BYTES = 2**20
_SHORTEST_SECRET = 4  # hiding a shorter one would garble the text, and give it away too


class Session:
    def __init__(
        self,
        sandbox: Sandbox,
        lifecycle: StateMachine,
        limits: Limits,
        secrets: Iterable[str],
        *,
        recover: bool,
        rich_values: bool,
    ) -> None:
        self.sandbox = sandbox
        self.limits = limits
        self.recover = recover
        self.arguments = Allowance(rich_values, False, size=limits.value_bytes, pixels=limits.image_pixels)
        size = limits.value_bytes if rich_values else 0
        self.answer = dataclasses.replace(self.arguments, chars=limits.answer_chars, size=size)
        self.tools: dict[str, str] = {}  # by name, the digest of each
        self.variables: dict[str, str] = {}
        self.resets: set[str] = set()  # variables to put back before the next action
        self.has_untold_loss = False  # of a kernel, which the model is yet to hear of
        self._lifecycle = lifecycle
        self._secrets = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._channel = Channel(sandbox, limits, recover)
        self._has_kernel = False
        self._stopping: Detached[Reply] | None = None

    async def boot(self, needs: Iterable[list[str]] = ()) -> None:
        """Start a kernel, with the tools and variables that have been sent. Raises `SetupError`."""
        args = {
            "needs": [*(["", requirement] for requirement in self.sandbox.requirements), *needs],
            "limits": vars(self.limits),
            "answer": vars(self.answer),
            "arguments": vars(self.arguments),
            "tools": self.tools,
            "reset": list(self.variables),
        }
        timeout = self.limits.install_timeout + self.limits.boot_timeout
        with span("setup", self.sandbox):
            try:
                reply = await self._channel.run(Request("start", args, timeout), 0)
            except ExecutorError as error:
                text = str(error) if isinstance(error, SetupError) else f"Set-up failed. {error}"
                raise SetupError(self.redact(text)) from error.__cause__
            if reply.failure == "install":
                raise self.install_error(reply)
            if reply.status != "ok":
                late = f"It was not ready in {self.limits.boot_timeout:g} s (boot_timeout)."
                raise SetupError(self.detail(f"The kernel did not start. {reply.result or late}\n{reply.logs}"))
        self._has_kernel = True

    async def settle(self) -> None:
        """Wait for the stop that an earlier caller left under way."""
        if self._stopping:
            await wait(self._stopping.future)
            self._stopping = None

    async def act(self, request: Request, max_body: int, follower: Follower, interrupt: anyio.CancelScope) -> Reply:
        """Run an action once, whatever happens. Cancelling `interrupt` stops it."""
        async with self._stopping_if_cancelled():
            with interrupt:
                await self._prepare()
                return await self._run(request, max_body, follower)
            if self._stopping is None:
                return Reply("skipped")
            await wait(self._stopping.future)
            stopped, self._stopping = self._stopping.future, None
            return stopped.result()

    async def request(self, request: Request, max_body: int = _REPORT_BYTES) -> Reply:
        """Run a job that is safe to repeat, within its timeout. The reply is `ok` or `error`."""
        for _ in range(1 + self.recover):
            async with self._stopping_if_cancelled():
                await self._prepare()
                reply = Reply("timeout")
                with anyio.move_on_after(request.timeout):
                    reply = await self._run(request, max_body)
            if reply.status in ("ok", "error"):
                return reply
            if reply.status == "timeout":
                error = ExecutionTimeout(f"The call was given up after {request.timeout:g} s (transfer_timeout).")
                raise error if request.op in _TRANSFERS else self.lose_control(error)
            if reply.status != "died":
                raise ProtocolError("The sandbox's reply does not fit the request.")
            self.has_untold_loss = True
        raise self.lose_control(KernelDied(self.detail(reply.result)))

    async def is_alive(self) -> bool:
        return (await self._channel.run(Request("ping"), 0)).status == "ok"

    def lose_control(self, error: E) -> E:
        """For the rows of the lifecycle table that `recover` turns from poisoned to ready."""
        if not self.recover:
            self._lifecycle.poison(error)
        return error

    def abandon(self) -> None:
        """Give up a stop that is under way, since the sandbox is being destroyed."""
        if stopping := self._stopping:
            stopping.cancel()

    def install_error(self, reply: Reply) -> SetupError:
        return SetupError(
            f"Installing packages failed:\n{self.detail(reply.result)}\n{self.sandbox.install_hint}".strip()
        )

    def detail(self, text: str | None) -> str:
        return clip(self.redact(text or ""), 2 * DETAIL_CHARS).strip()

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    async def _prepare(self) -> None:
        if not self._has_kernel:
            logger.info("Sandbox %s: starting a new kernel", self.sandbox.label)
            try:
                await self.boot()
            except SetupError as error:
                self._lifecycle.poison(error)
                raise

    async def _run(self, request: Request, max_body: int, follower: Follower | None = None) -> Reply:
        try:
            return self._note(request, await self._channel.run(request, max_body, follower))
        except ExecutorError:
            raise
        except BaseException:
            # A transfer is atomic, and the next job bars it. Anything else has to be stopped, by a
            # task that a second cancellation cannot reach.
            if request.op not in _TRANSFERS and self._lifecycle.state is Lifecycle.READY:
                self._stopping = Detached(Loop(), self._stop, request)
            raise

    async def _stop(self, request: Request) -> Reply:
        try:
            reply = self._note(request, await self._channel.stop())
        except ExecutorError as error:
            self._lifecycle.poison(error)
            raise
        self.has_untold_loss |= reply.kernel_lost
        return reply

    def _note(self, request: Request, reply: Reply) -> Reply:
        if reply.kernel_lost:
            self._has_kernel = False
        if request.op == "execute" and reply.status != "skipped":
            self.resets.clear()
        return reply

    @asynccontextmanager
    async def _stopping_if_cancelled(self) -> AsyncIterator[None]:
        try:
            yield
        except ExecutorError:
            raise
        except BaseException:
            if self._stopping:
                self.lose_control(ExecutionInterrupted("The caller was cancelled, and its code was stopped."))
                await wait_shielded(self._stopping.future, STOP_WAIT)
            raise
