"""A supervisor as a child process, with the stream transport on its standard input and output."""

from __future__ import annotations

import json
import socket
import sys
import threading
import uuid
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..._concurrency.threads import in_thread
from ..._concurrency.timer import Timer
from ..._errors import SetupError, TransportError
from ..._guest.supervisor import mount_links
from ..._guest.supervisor.options import Options
from ..._limits import Limits
from .. import workdirs
from ..allowlist import Allowlist
from ..protocol import KERNEL_REQUIREMENTS, Needs, Record, ReplyLost
from ..stream import StreamTransport
from ..usage import Usage
from .caps import Caps
from .folders import confirm_unchanged, warn_if_git_is_outside
from .interpreter import Interpreter, find_interpreter
from .isolation.choice import choose_isolation
from .isolation.plan import Isolation, Plan
from .packages.view import PackageView
from .process import GuestProcess, spawn
from .proxy.gateway import Gateway
from .settings import Settings
from .template.template import Template

_OFFLINE_HINT = (
    "The code's sandbox may not be able to reach the package index. Use LocalBackend(install_network=True), or "
    "install the package for its interpreter."
)


@dataclass(frozen=True)
class LocalHandle:
    """What users see as `executor.sandbox`. `isolation` is the one in use, so it is never "auto"."""

    id: str
    isolation: str


class LocalSandbox:
    """One supervisor, started under the isolation that the settings name."""

    poll_interval = 0.05

    def __init__(self, settings: Settings, template: Template | None) -> None:
        self.handle: LocalHandle | None = None
        self.may_exist = False
        self.label = f"local-{uuid.uuid4().hex[:12]}"
        can_fetch = settings.install_network or settings.network is True or settings.isolation == "none"
        self.install_hint = "" if can_fetch else _OFFLINE_HINT
        # This interpreter has them as our dependencies, and checking would be a tenth of a start.
        self.requirements: tuple[str, ...] = () if settings.python == sys.executable else KERNEL_REQUIREMENTS
        self._settings = settings
        self._template = template
        self._isolation: Isolation
        self._process: GuestProcess | None = None
        self._transport: StreamTransport | None = None
        self._caps: Caps | None = None
        self._gateway: Gateway | None = None
        self._packages: PackageView | None = None
        self._may_code_run = False

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        template, self._template = self._template, None  # It is to end with its backend, which we may outlive.
        interpreter = find_interpreter(self._settings.python)
        self._isolation = choose_isolation(self._settings.isolation)
        plan = self._plan_supervisor(interpreter)
        self.may_exist = True
        if self._settings.workdir:
            workdirs.lend(self._settings.workdir, self.label)
        if self._settings.install_network:
            plan = self._add_packages(plan)
        if isinstance(self._settings.network, Allowlist):
            self._gateway = Gateway(
                self._settings.network, self.label, self._settings.hidden, self._settings.secrets
            )
            plan = self._gateway.add_to(plan)
        ours, theirs = socket.socketpair()
        self._transport = StreamTransport(ours)
        with theirs, ExitStack() as files:
            fork = template and template.fork(self._isolation, plan, theirs, timeout, abandoned)
            self._process = fork or spawn(self._isolation.command(plan, files), theirs)
        self._caps = Caps(self._process, self._settings, self._transport.close)
        self.handle = LocalHandle(self.label, self._isolation.name)

    def destroy(self, timeout: float) -> None:
        if self._caps:
            self._caps.stop()
        if self._transport:
            self._transport.close()
        if self._process:
            self._process.end(timeout)
            if self._settings.workdir and self._settings.mounts:  # The supervisor may have been killed.
                mount_links.remove_unused(Path(self._settings.workdir))
        workdirs.take_back(self.label)
        if self._gateway:
            self._gateway.close()
        if self._packages:
            self._packages.close()
        self.handle, self.may_exist = None, False

    async def serve(self, record: Record) -> None:
        if self._gateway:
            await self._gateway.serve(record)

    async def provide(self, needs: Needs, limits: Limits) -> Needs:
        return await self._packages.provide(needs, limits, self._may_code_run) if self._packages else needs

    def take_notice(self) -> str:
        refusal = self._gateway.proxy.take_notice() if self._gateway else ""
        return f"{refusal} {self._caps.notice if self._caps else ''}".strip()

    def measure(self, usage: Usage) -> Usage:
        if self._caps is None:
            return usage
        meter = self._caps.meter
        meter.count()
        return replace(usage, cpu_seconds=meter.cpu_seconds, peak_memory_mb=meter.peak_bytes / 2**20)

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self._transport is not None and self._caps is not None
        self._may_code_run = True  # No kernel starts before the first message.
        if self._caps.disk.is_full:  # The last action may have made room, which this one must find.
            await in_thread(self._caps.disk.recount)
        try:
            with self._caps.meter.attending():
                return await self._transport.exchange(message, timer, max_bytes)
        except OSError:
            if self._caps.verdict:
                raise TransportError(f"The sandbox was ended. {self._caps.verdict}") from None
            raise await in_thread(self._explain_silence, boot) from None

    def _plan_supervisor(self, interpreter: Interpreter) -> Plan:
        settings = self._settings
        writable = [settings.workdir] if settings.workdir else []
        for folder in (*writable, *settings.mounts.values()):
            confirm_unchanged(folder)
        if settings.workdir and self._isolation.name != "none":
            warn_if_git_is_outside(settings.workdir)
        # A real mount needs a folder to cover, and that would be left behind in a workdir. A link can be removed.
        if self._isolation.can_mount and not settings.workdir:
            places, readable = {name: f"work/{name}" for name in settings.mounts}, []
            mounts = {places[name]: folder for name, folder in settings.mounts.items()}
        else:
            places, readable, mounts = settings.mounts, list(settings.mounts.values()), {}
        options = Options(
            memory_mb=settings.memory_mb,
            total_memory_mb=settings.total_memory_mb or 0,
            max_processes=self._isolation.max_processes,
            is_workdir=settings.workdir is not None,
            mounts=places,
        )
        module = "watchdog" if self._isolation.name == "none" else "supervisor.server"
        return Plan(
            interpreter=interpreter,
            arguments=[module, "stream", settings.workdir or "work", json.dumps(asdict(options))],
            memory_mb=settings.memory_mb,
            disk_mb=settings.disk_mb,
            variables=settings.variables,
            readable=readable,
            writable=writable,
            mounts=mounts,
            network=settings.network is True,
        )

    def _add_packages(self, plan: Plan) -> Plan:
        view = self._packages = PackageView(self._isolation, plan)
        if any(view.folder.is_relative_to(folder) for folder in plan.writable):
            raise SetupError(
                "The workdir holds the cache of installed packages, which the code must not change. Choose a "
                "narrower workdir, or set XDG_CACHE_HOME to a folder outside it."
            )
        return replace(
            plan, readable=[*plan.readable, str(view.folder)], variables={**plan.variables, **view.variables}
        )

    def _explain_silence(self, boot: bool) -> Exception:
        assert self._process is not None
        if self._process.wait(1) is None:
            return ReplyLost("the supervisor hung up")
        stderr = self._process.read_stderr()
        if boot:
            return SetupError(f"The sandbox did not start. {stderr}".strip())
        return TransportError(f"The sandbox is gone. {stderr}".strip())
