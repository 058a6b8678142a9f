"""Holding folders on the host's own disk to a size, which no file system does for an ordinary user."""

from __future__ import annotations

import errno
import os
import resource
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from ..._guest.metering import Meter

_MIB = 2**20
_LEAST_BYTES = 4096  # what even an empty file counts for, so that their number is bounded too
_LEAST_MARGIN = 256 * _MIB
_ACTIVE_INTERVAL, _IDLE_INTERVAL = 0.01, 0.1
_FASTEST_GROWTH = 4096 * _MIB  # bytes a second
_RECOUNT_SECONDS = 0.25
_SHARE_OF_A_CORE = 0.02  # the most that recounts may take while the limit is far off


class Quota:
    """How much a folder may grow, and how much it has.

    Counting a folder is slow, and asking its file system for the free space is quick. So the free space says when a
    count may be worth making. It cannot replace one, since other programs write and delete there too.
    """

    def __init__(self, folder: str, limit_mb: int, *other_places: str) -> None:
        self.limit = limit_mb * _MIB
        self.growth = 0
        self._folder = folder
        self._places = (folder + os.sep, *other_places)  # how /proc names the open files that count
        self._is_partial = False  # whether the latest count met something that it could not see
        self._free = self._free_bytes()
        self._initial = self._count_names()
        self._recount_at = 0.0

    @property
    def ceiling(self) -> int:
        """Writes under way as the limit is reached stay below this. Code that passes it has evaded the limit."""
        return self.limit + max(self.limit, _LEAST_MARGIN)

    def update(self, meter: Meter) -> int:
        """Count again if that is due, and return an estimate of the bytes that are left."""
        free = self._free_bytes()
        estimate = self.growth + self._free - free
        has_crossed = (estimate > self.limit) != (self.growth > self.limit) or estimate > self.ceiling
        if has_crossed or (meter.is_active.is_set() and time.monotonic() > self._recount_at):
            self.count(meter)
            return self.limit - self.growth
        return self.limit - estimate

    def count(self, meter: Meter) -> None:
        started, free = time.thread_time(), self._free_bytes()
        self._is_partial = False
        counted = self._count_names() + self._count_nameless(meter) - self._initial
        # What is hidden from us is taken to be all that the file system has gained.
        self.growth = max(counted, self.growth + self._free - free) if self._is_partial else counted
        self._free = free
        self._recount_at = time.monotonic() + max(
            _RECOUNT_SECONDS, (time.thread_time() - started) / _SHARE_OF_A_CORE
        )

    def _free_bytes(self) -> int:
        with suppress(OSError):  # The user may have removed a workdir.
            system = os.statvfs(self._folder)
            return system.f_bfree * system.f_frsize
        return 0

    def _count_names(self) -> int:
        sizes = {(each.st_dev, each.st_ino): max(each.st_blocks * 512, _LEAST_BYTES) for each in self._walk()}
        return sum(sizes.values())

    def _walk(self) -> Iterator[os.stat_result]:
        pending = [(self._folder, os.geteuid())]
        while pending:
            folder, owner = pending.pop()
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        with suppress(FileNotFoundError):
                            yield (status := entry.stat(follow_symlinks=False))
                            if stat.S_ISDIR(status.st_mode):
                                pending.append((entry.path, status.st_uid))
            except OSError as error:
                # The code can lock a folder of its own, or nest it too deeply, and still write in it.
                self._is_partial |= error.errno not in (errno.ENOENT, errno.ENOTDIR) and owner == os.geteuid()

    def _count_nameless(self, meter: Meter) -> int:
        """The files that have been deleted and are still open, as a `TemporaryFile` is."""
        sizes, family = {}, meter.family
        for pid, process in family.items():
            try:
                descriptors = [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
                for path in descriptors:
                    with suppress(FileNotFoundError):
                        if os.readlink(path).startswith(self._places) and not (status := os.stat(path)).st_nlink:
                            sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
            except PermissionError:  # Under bubblewrap the supervisor, which is the root's child, is always hidden.
                self._is_partial |= process.is_alive and process.parent != meter.root
            except OSError:
                continue
        return sum(sizes.values())


class DiskWatch:
    """Makes the sandbox's writes to files fail while a folder is over its quota, as they would on a full disk.

    It lowers each process's soft RLIMIT_FSIZE to zero, since a hard limit could never be raised again. The code can
    undo that, so whoever runs the watch must end the sandbox once `is_evaded`.
    """

    def __init__(self, quotas: list[Quota], meter: Meter) -> None:
        self.is_full = False
        self._quotas = quotas
        self._meter = meter
        self._lock = threading.Lock()

    @property
    def is_evaded(self) -> bool:
        return any(quota.growth > quota.ceiling for quota in self._quotas)

    def run(self, stopped: threading.Event) -> None:
        """Watch until stopped, or until the limit is evaded."""
        while not (stopped.is_set() or self.is_evaded):
            with self._lock:
                room = min(quota.update(self._meter) for quota in self._quotas)
                self._apply()
            if self._meter.is_active.wait(min(max(room / _FASTEST_GROWTH, _IDLE_INTERVAL), 1)):
                stopped.wait(_ACTIVE_INTERVAL)

    def recount(self) -> None:
        with self._lock:
            for quota in self._quotas:
                quota.count(self._meter)
            self._apply()

    def _apply(self) -> None:
        was_full, self.is_full = self.is_full, any(quota.growth > quota.limit for quota in self._quotas)
        if was_full or self.is_full:
            self._meter.count()  # to find the newest processes
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
            for pid in self._meter.family.keys() - {self._meter.root}:
                with suppress(OSError, ValueError):  # It has ended, or has lowered its hard limit itself.
                    hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)[1]
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0 if self.is_full else usual, hard))
