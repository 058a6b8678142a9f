"""The watch on the memory that the code has in use, for what a limit on each process's allocations cannot bound."""

from __future__ import annotations

import os
import signal
import threading
import time

from .. import processes
from .standby import Standby

_MIB = 2**20
_FASTEST_GROWTH = 4096 * _MIB  # Bytes a second. We look again before memory filled at this rate could pass a limit.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 1.0
_KERNEL_MB = 128  # A kernel starts in less than this.
_USUAL_MB = 1024  # What a sandbox with no limit of ours is taken to have.
_IN_USE = (b"RssAnon", b"RssShmem", b"VmSwap")
_SHARE_IN_USE = (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")  # A page that n processes map counts 1/n in each.


class MemoryWatch:
    """Kills the code's processes if one uses more than `memory_mb`, or all together more than `total_memory_mb`.

    It counts private and shared memory, and not files that are only mapped. Zero means no limit.
    The standby counts too, and is given up first.
    """

    def __init__(self, memory_mb: int, total_memory_mb: int) -> None:
        self.memory_mb = memory_mb
        self.standby = Standby()
        self._total_memory_mb = total_memory_mb
        self._kills: dict[int, str] = {}

    def start(self) -> None:
        if self.memory_mb and processes.HAS_PROC:
            threading.Thread(target=self._watch, daemon=True).start()

    def can_keep(self, size: int) -> bool:
        """Whether the supervisor can spare so many bytes for a snapshot that may be restored again."""
        return size <= (self.memory_mb or _USUAL_MB) * _MIB // 4

    def describe_exit(self, pid: int, status: int) -> str:
        """How a process ended, naming the limit that may have caused it."""
        if pid in self._kills:
            return self._kills[pid]
        if self.memory_mb and status == -signal.SIGABRT:  # Native code aborts when an allocation is refused.
            return f"{processes.describe_exit(status)}, perhaps at the limit of {self.memory_mb:,} MiB (memory_mb)"
        return processes.describe_exit(status)

    def explain_failed_start(self) -> str:
        if 0 < self.memory_mb < _KERNEL_MB:
            return f"memory_mb={self.memory_mb} may be too little for the kernel. Give it {_KERNEL_MB} or more.\n"
        return ""

    def _watch(self) -> None:
        while True:
            usage = {
                pid: processes.read_bytes(pid, "status", _IN_USE) for pid in processes.descendants(os.getpid())
            }
            room = self._check("one process", max(usage.values(), default=0), self.memory_mb, "memory_mb")
            if self._total_memory_mb:
                limit, kept = self._total_memory_mb * _MIB, len(self.standby.contents or b"")
                total = processes.total_bytes(usage, limit - kept, _SHARE_IN_USE) + kept
                if total > limit and self.standby.give_up():
                    time.sleep(_SHORTEST_INTERVAL)
                    continue
                room = min(
                    room, self._check("the code's processes", total, self._total_memory_mb, "total_memory_mb")
                )
            time.sleep(min(max(room / _FASTEST_GROWTH, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))

    def _check(self, user: str, used: int, limit_mb: int, option: str) -> int:
        """Return the bytes that are left below the limit."""
        if used > limit_mb * _MIB:
            reason = f"was stopped: {user} used {used // _MIB:,} MiB, over the limit of {limit_mb:,} ({option})"
            self._kills.update(dict.fromkeys(processes.descendants(os.getpid()), reason))
            processes.kill_descendants(os.getpid())
        return limit_mb * _MIB - used
