"""A supervisor as a child process, with the stream transport on its standard input and output."""

from __future__ import annotations

import socket
import threading
import uuid
from dataclasses import dataclass

from ..._concurrency.timer import Timer
from ..._errors import SetupError, TransportError
from ..._threads import in_thread
from ..protocol import KERNEL_REQUIREMENTS, ReplyLost
from ..stream import StreamTransport
from .interpreter import find_interpreter
from .isolation.choice import choose_isolation
from .isolation.plan import Isolation, Plan
from .process import GuestProcess
from .settings import Settings

_MAX_PROCESSES = 256  # Threads count too.
_OFFLINE_HINT = "The sandbox has no network. Use LocalBackend(network=True), or install it for its interpreter."


@dataclass(frozen=True)
class LocalHandle:
    """What users see as `executor.sandbox`. `isolation` is the one in use, so it is never "auto"."""

    id: str
    isolation: str


class LocalSandbox:
    """One supervisor, started under the isolation that the settings name."""

    poll_interval = 0.05
    requirements: tuple[str, ...] = KERNEL_REQUIREMENTS

    def __init__(self, settings: Settings) -> None:
        self.handle: LocalHandle | None = None
        self.may_exist = False
        self.label = f"local-{uuid.uuid4().hex[:12]}"
        self.install_hint = "" if settings.network or settings.isolation == "none" else _OFFLINE_HINT
        self._settings = settings
        self._isolation: Isolation
        self._process: GuestProcess | None = None
        self._transport: StreamTransport | None = None

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        interpreter = find_interpreter(self._settings.python)
        self._isolation = choose_isolation(self._settings.isolation)
        max_processes = _MAX_PROCESSES if self._isolation.name == "bubblewrap" else 0
        plan = Plan(
            interpreter=interpreter,
            arguments=["supervisor.server", "stream", "work", str(self._settings.memory_mb), str(max_processes)],
            memory_mb=self._settings.memory_mb,
            variables=self._settings.variables,
            network=self._settings.network,
        )
        ours, theirs = socket.socketpair()
        self._transport = StreamTransport(ours)
        self.may_exist = True
        with theirs:
            self._process = GuestProcess(self._isolation, plan, theirs)
        self.handle = LocalHandle(self.label, self._isolation.name)

    def destroy(self, timeout: float) -> None:
        if self._transport:
            self._transport.close()
        if self._process:
            self._process.end(timeout)
        self.handle, self.may_exist = None, False

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self._transport is not None
        try:
            return await self._transport.exchange(message, timer, max_bytes)
        except OSError:
            raise await in_thread(self._explain_silence, boot) from None

    def _explain_silence(self, boot: bool) -> Exception:
        assert self._process is not None
        if self._process.wait(1) is None:
            return ReplyLost("the supervisor hung up")
        stderr = self._process.read_stderr()
        if boot:
            return SetupError(f"The sandbox did not start. {stderr}\n{self._isolation.advice(stderr)}".strip())
        return TransportError(f"The sandbox is gone. {stderr}".strip())
