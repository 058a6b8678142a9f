"""Counting the CPU time and the memory of a tree of processes.

The host runs this on a local sandbox, where the code cannot reach it. Elsewhere the supervisor runs it on itself.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from . import processes
from .processes import Process

_BUSY_INTERVAL = (0.025, 0.075)  # drawn anew each time, so that no process can time its life to be missed
_IDLE_INTERVAL = 1.0
_SHARE_OF_A_CORE = 0.05  # the most that counting may take, however many processes there are
_NOTABLE_CHANGE = 0.02
_random = random.SystemRandom()  # The module's own generator is the application's, which may have seeded it.


class Meter:
    """The totals of a process and all of its descendants, past and present. They never decrease.

    Linux adds the time of a process that exits to that of the parent which waits for it, so most of the count is
    exact. If the parent ignores SIGCHLD, Linux drops that time. We keep what we saw of it, and charge a process
    that was running when we last looked as if it had run until we looked again.
    """

    def __init__(self, root: int) -> None:
        self.root = root
        self.cpu_seconds = 0.0
        self.peak_bytes = 0
        self.family = {root: process} if (process := processes.read(root)) else {}
        self.is_active = threading.Event()  # while anything runs, or the host waits for an answer
        self._counted: dict[int, Process] = {}
        self._counted_at = time.monotonic()
        self._awaited = 0.0  # time that we have counted, of processes that have ended, and that no parent shows yet
        self._unseen = 0.0  # how long those processes may have run on
        self._overhead = 0.0  # what counting has cost since the last count, if we are among those counted
        self._weighed = 0  # the sum of resident sizes when the exact sum was last read
        self._weigh_at = 0.0
        self._waiters = 0  # the open `attending` blocks
        self._was_attended = False  # whether one has been open since the last count
        self._keepers: set[tuple[int, int]] | None = None  # the supervisor and what is above it, by id and start
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def run(self, until_seconds: float | None = None) -> None:
        """Count until `stop`, or that much CPU time: often while the sandbox is active, and seldom while idle."""
        started = time.thread_time()
        while not self._stopped.is_set():
            earlier, started = started, time.thread_time()
            if self.root == os.getpid():
                with self._lock:
                    self._overhead += started - earlier
            self.is_active.clear()
            if self.count() or self._waiters:
                self.is_active.set()
            if until_seconds and self.cpu_seconds >= until_seconds:
                return
            cost = time.thread_time() - started
            self._weigh_family()
            if not self._stopped.wait(max(_random.uniform(*_BUSY_INTERVAL), cost / _SHARE_OF_A_CORE)):
                self.is_active.wait(_IDLE_INTERVAL)

    def stop(self) -> None:
        """Take the last count. From then on, the ids that we know may become other processes'."""
        self.count()
        self._stopped.set()
        self.is_active.set()

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Count often during this block, in which the code may start to run at any moment."""
        self._waiters += 1
        if not self.is_active.is_set():
            self.is_active.set()
        try:
            yield
        finally:
            if self._keepers is None:
                self._keepers = self._find_keepers()
            self._was_attended = True
            self._waiters -= 1

    def count(self, unless_within: float = 0.0) -> bool:
        """Bring the totals up to date, unless that was done so recently. Return whether the sandbox is active."""
        with self._lock:
            elapsed = time.monotonic() - self._counted_at
            if elapsed < unless_within or self._stopped.is_set():
                return False
            self._counted_at += elapsed
            is_active, self._was_attended = self._was_attended or self._waiters > 0, False
            self.family = processes.family(self.family)
            ended, self._counted = self._counted, dict(self.family)
            own = inherited = 0.0
            for pid, process in self.family.items():
                earlier = ended.pop(pid) if pid in ended and ended[pid].started == process.started else None
                own += process.cpu - (earlier.cpu if earlier else 0)
                inherited += process.children_cpu - (earlier.children_cpu if earlier else 0)
                is_keeper = (pid, process.started) in (self._keepers or ())
                if not is_keeper and (process != earlier or process.is_running):
                    is_active = True
                    self.peak_bytes = max(self.peak_bytes, process.resident, processes.peak_bytes(pid))
            self.cpu_seconds += self._settle(list(ended.values()), max(inherited, 0), elapsed)
            if is_active:  # Otherwise only our own watches have run, and idling must not use up a cap.
                self.cpu_seconds += max(own - self._overhead, 0)
            self._overhead = 0.0
            return is_active or bool(ended)

    def _find_keepers(self) -> set[tuple[int, int]]:
        """Before any code has run, one line leads from the root to the supervisor, with its kernel and spare."""
        self.count()
        family, keepers, pid = self.family, set(), self.root
        while children := [child for child, process in family.items() if process.parent == pid]:
            keepers.add((pid, family[pid].started if pid in family else 0))
            if len(children) > 1:
                break
            pid = children[0]
        return keepers

    def _settle(self, ended: list[Process], inherited: float, elapsed: float) -> float:
        """The time to add for processes that have ended, given how much their parents have inherited.

        A parent that was read just before its child ended shows that time one count later, so we wait that long.
        """
        newly_awaited = sum(process.cpu + process.children_cpu for process in ended)
        beyond_earlier = max(inherited - self._awaited, 0)
        self._awaited = max(newly_awaited - beyond_earlier, 0)
        if inherited:
            self._unseen = 0.0
            return max(beyond_earlier - newly_awaited, 0)
        dropped, self._unseen = self._unseen, elapsed * sum(process.is_running for process in ended)
        return dropped

    def _weigh_family(self) -> None:
        """The exact sum of their memory is slow to read, so it is read only when their sizes have changed."""
        resident = {pid: process.resident for pid, process in self.family.items()}
        total, started = sum(resident.values()), time.thread_time()
        if abs(total - self._weighed) > total * _NOTABLE_CHANGE and time.monotonic() > self._weigh_at:
            weight = processes.total_bytes(resident, self.peak_bytes, (b"Pss",))
            self._weighed = total
            self._weigh_at = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_A_CORE
            with self._lock:
                self.peak_bytes = max(self.peak_bytes, weight)
