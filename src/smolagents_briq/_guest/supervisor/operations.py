"""What each kind of job does. All of it runs in the supervisor's one worker thread."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._wire import exceptions
from ..._wire.messages import Reply, Request, Stop, ToolCall, ToolResult
from ..._wire.text import DETAIL_CHARS, clip
from ..install.environment import Environment
from ..install.installer import InstallCutShort, Installer, InstallFailed
from .folders import Folders
from .jobs import Job
from .kernel_process import KernelProcess
from .launcher import Launcher
from .memory import MemoryWatch
from .transcript import OutputPipe
from .transfers import Transfers


class Operations:
    """Performs jobs: transfers and installs by itself, and the rest in the kernel that it keeps."""

    def __init__(self, folders: Folders, memory: MemoryWatch) -> None:
        self._environment = Environment(folders.state)
        self._work = folders.work.resolve()
        self.transfers = Transfers(self._work, folders.mounts)
        self._memory = memory
        self._limits: dict[str, Any] = {}
        self._kernel: KernelProcess | None = None
        self._output: OutputPipe
        self._launcher: Launcher

    def perform(self, job: Job) -> Reply:
        request = job.request
        if request.op in ("upload", "download", "list"):
            return self.transfers.perform(request, self._limits)
        self.transfers.abandon()
        try:
            if request.op == "start":
                return self._start(job)
            self._install(job, request.args.get("needs", []))
        except (InstallFailed, InstallCutShort) as error:
            return Reply("stopped" if job.is_stopping else "error", failure="install", result=str(error))
        if request.op == "install":
            return Reply("ok")
        assert self._kernel is not None
        if death := self._kernel.death():
            self._kernel.kill()
            return Reply("died", result=f"The kernel {death}, before this call. It did not run.", kernel_lost=True)
        if request.op == "ping":
            return Reply("ok")
        if request.op == "execute":
            return self._execute(job)
        return self._run(job, request)

    def _start(self, job: Job) -> Reply:
        if not self._limits:
            self._limits = job.request.args["limits"]
            self._output = OutputPipe(self._limits["output_chars"])
            self._launcher = Launcher(self._environment, self._work, self._output.writer, self._memory)
        # Usually nothing is missing, so the kernel starts while that is checked.
        self._replace_kernel()
        if self._install(job, job.request.args["needs"]):
            self._replace_kernel()
        assert self._kernel is not None
        self._environment.lend_to_supervisor()
        self._kernel.connect()
        reply = self._run(job, replace(job.request, timeout=self._limits["boot_timeout"]))
        output = self._output.take().within(min(DETAIL_CHARS, self._output.budget))
        return reply if reply.status == "ok" else replace(reply, logs=self._memory.explain_failed_start() + output)

    def _replace_kernel(self) -> None:
        if self._kernel:
            self._kernel.kill()
        self._output.take()
        self._work.mkdir(exist_ok=True)
        self._kernel = KernelProcess(self._launcher)

    def _install(self, job: Job, needs: list[Any]) -> list[str]:
        installer = Installer(
            self._environment, self._work, self._limits["install_timeout"], lambda: job.is_stopping
        )
        return installer.ensure(needs)

    def _execute(self, job: Job) -> Reply:
        job.transcript = self._output.transcript
        reply = self._run(job, job.request)
        transcript, budget = self._output.take(), self._output.budget
        result = reply.result
        if result is not None:
            result = clip(result, max(budget // 2, budget - transcript.chars))
        return replace(reply, result=result, logs=transcript.within(budget - len(result or "")))

    def _run(self, job: Job, request: Request) -> Reply:
        def call_host(call: ToolCall) -> ToolResult | Stop:
            self._output.drain()
            result = job.call_host(call)
            if result is None:
                return Stop()
            try:
                self._install(job, result.needs)
            except (InstallFailed, InstallCutShort) as error:
                return ToolResult(error=exceptions.describe(ImportError(), str(error)))
            return result

        assert self._kernel is not None
        return self._kernel.run(request, lambda: job.is_stopping, call_host)
