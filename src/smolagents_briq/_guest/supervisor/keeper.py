"""Keeping a kernel ready: its packages, its start, its output, and its replacement."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._wire import exceptions
from ..._wire.messages import Reply, Request, ToolCall, ToolResult
from ..._wire.text import DETAIL_CHARS, clip
from ..install.environment import Environment
from ..install.installer import Installer, InstallFailed
from .jobs import Job
from .kernel_process import Bell, KernelProcess
from .launcher import Launcher
from .memory import MemoryWatch
from .transcript import OutputPipe


class KernelKeeper:
    """Runs requests in the present kernel, and starts the next one."""

    def __init__(self, environment: Environment, work: Path, memory: MemoryWatch, limits: dict[str, Any]) -> None:
        self.environment = environment
        self.limits = limits
        self.is_used = False  # whether the kernel has run any code, or holds any variables
        self.memory = memory
        self._work = work
        self._output = OutputPipe(limits["output_chars"])
        self._launcher = Launcher(environment, work, self._output.writer, memory)
        self._bell = Bell()
        self._kernel: KernelProcess | None = None
        self._settings: dict[str, Any] = {}

    def start(self, job: Job) -> Reply:
        self._settings = job.request.args
        # Usually nothing is missing, so the kernel starts while that is checked.
        self._replace()
        if self.install(job, self._settings["needs"]):
            self._replace()
        self.environment.lend_to_supervisor()
        return self._set_up(job, self._settings)

    def restart(self, job: Job, **changes: Any) -> Reply:
        """Start a kernel as the last one was started, but for these changes."""
        self._replace()
        return self._set_up(job, self._settings | changes)

    def wake_standby(self, job: Job, **changes: Any) -> bool:
        """Make the standby the kernel, and return whether it answers."""
        self._replace(from_standby=True)
        is_awake = self._set_up(job, self._settings | changes).status == "ok"
        self.is_used = True
        return is_awake and self._launcher.is_from_standby

    def ask_for_standby(self) -> None:
        assert self._kernel is not None
        self._kernel.hand_over(self.memory.standby.expect())

    def death(self) -> str | None:
        """How the kernel ended, if it has."""
        return self._launcher.death()

    def kill(self) -> None:
        if self._kernel:
            self._kernel.kill()

    def tell_model(self, text: str) -> None:
        """Put the text in the next action's logs."""
        self._output.transcript.write(text)

    def install(self, job: Job, needs: list[Any]) -> list[str]:
        return self.installer(job).ensure(needs)

    def installer(self, job: Job) -> Installer:
        return Installer(self.environment, self._work, self.limits["install_timeout"], lambda: job.is_stopping)

    def execute(self, job: Job) -> Reply:
        job.transcript = self._output.transcript
        reply = self.run(job, job.request)
        transcript, budget = self._output.take(), self._output.budget
        result = reply.result
        if result is not None:
            result = clip(result, max(budget // 2, budget - transcript.chars))
        return replace(reply, result=result, logs=transcript.within(budget - len(result or "")))

    def run(self, job: Job, request: Request) -> Reply:
        assert self._kernel is not None
        job.on_result = self._bell.ring
        if request.op in ("execute", "variables", "restore"):
            self.is_used = True
        return self._kernel.run(request, _JobsHost(self, job, self._output))

    def _replace(self, from_standby: bool = False) -> None:
        self.kill()
        self._output.take()
        self._work.mkdir(exist_ok=True)
        self._kernel = KernelProcess(self._launcher, self._bell, from_standby)

    def _set_up(self, job: Job, settings: dict[str, Any]) -> Reply:
        assert self._kernel is not None
        self._kernel.connect()
        self.is_used = bool(settings["reset"])
        reply = self.run(job, Request("start", settings, self.limits["boot_timeout"], id=job.request.id))
        output = self._output.take().within(min(DETAIL_CHARS, self._output.budget))
        return reply if reply.status == "ok" else replace(reply, logs=self.memory.explain_failed_start() + output)


class _JobsHost:
    """Passes a job's calls to the host, and installs what their results need."""

    def __init__(self, keeper: KernelKeeper, job: Job, output: OutputPipe) -> None:
        self._keeper = keeper
        self._job = job
        self._output = output

    def is_stopping(self) -> bool:
        return self._job.is_stopping

    def ask(self, call: ToolCall) -> None:
        self._output.drain()  # What was printed before the call reaches `on_output` before it, too.
        self._job.ask_host(call)

    def take_results(self) -> list[ToolResult]:
        return [self._install_for(result) for result in self._job.take_results()]

    def _install_for(self, result: ToolResult) -> ToolResult:
        try:
            self._keeper.install(self._job, result.needs)
        except InstallFailed as error:
            return ToolResult(number=result.number, error=exceptions.describe(ImportError(), str(error)))
        return result
