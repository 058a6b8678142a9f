"""What each kind of job does. All of it runs in the supervisor's one worker thread."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..._wire.messages import TRANSFERS, Reply
from ..install.environment import Environment
from ..install.installer import InstallFailed
from .folders import Folders
from .jobs import Job
from .keeper import KernelKeeper
from .memory import MemoryWatch
from .transfers import Transfers

if TYPE_CHECKING:
    from .snapshots import Snapshots


class Operations:
    """Performs jobs: transfers and installs by itself, and the rest in the kernel that it keeps."""

    def __init__(self, folders: Folders, memory: MemoryWatch) -> None:
        self._environment = Environment(folders.state)
        self._work = folders.work.resolve()
        self.transfers = Transfers(self._work, folders.mounts)
        self._memory = memory
        self._limits: dict[str, Any] = {}
        self._folders = folders
        self._keeper: KernelKeeper

    @cached_property
    def _snapshots(self) -> Snapshots:
        from .snapshots import Snapshots  # Its imports would slow every start.

        return Snapshots(self._keeper, self._folders)

    def perform(self, job: Job) -> Reply:
        request = job.request
        if request.op in TRANSFERS:
            return self.transfers.perform(request, self._limits)
        self.transfers.abandon()
        try:
            if request.op == "start":
                return self._start(job)
            self._keeper.install(job, request.args.get("needs", []))
        except InstallFailed as error:
            return Reply("stopped" if job.is_stopping else "error", failure="install", result=str(error))
        if request.op == "install":
            return Reply("ok", logs=self._environment.take_conflicts())
        if request.op == "restore":
            return self._snapshots.restore(job)
        if death := self._keeper.death():
            self._keeper.kill()
            return Reply("died", result=f"The kernel {death}, before this call. It did not run.", kernel_lost=True)
        if request.op == "ping":
            return Reply("ok")
        if request.op == "snapshot":
            return self._snapshots.take(job)
        if request.op == "execute":
            return self._keeper.execute(job)
        return self._keeper.run(job, request)

    def _start(self, job: Job) -> Reply:
        if not self._limits:
            self._limits = job.request.args["limits"]
            self._keeper = KernelKeeper(self._environment, self._work, self._memory, self._limits)
        reply = self._keeper.start(job)
        if reply.status == "ok" and job.request.args["has_snapshot"]:
            return self._snapshots.resume(job)
        return replace(reply, logs=self._environment.take_conflicts()) if reply.status == "ok" else reply
