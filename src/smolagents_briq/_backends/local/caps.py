"""`cpu_seconds` and `disk_mb`, enforced from the host's side.

The watches are threads and not tasks, since the code runs on while an event loop is busy or paused.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures

from ..._concurrency.threads import start_thread
from ..._guest.metering import Meter
from .disk import DiskWatch, Quota
from .process import GuestProcess
from .settings import Settings

_END_SECONDS = 2.0
_SHARED_MEMORY = "/memfd:shm"  # how /proc names the files that stand in for /dev/shm under Landlock


class Caps:
    """Meters a local sandbox, and ends it once it has broken a cap. `verdict` then says which.

    `hang_up` ends the sandbox's stream. Creating this blocks, to count what a workdir holds already.
    """

    def __init__(self, process: GuestProcess, settings: Settings, hang_up: Callable[[], None]) -> None:
        self.meter = Meter(process.pid)
        self.verdict = ""
        self._process = process
        self._hang_up = hang_up
        self._cpu_seconds = settings.cpu_seconds
        self._disk_mb = settings.disk_mb or settings.memory_mb
        quotas = []
        if process.folder and settings.isolation != "none":  # bubblewrap has none, since it mounts its own.
            quotas.append(Quota(str(process.folder), self._disk_mb, _SHARED_MEMORY))
        if settings.workdir and settings.disk_mb:
            quotas.append(Quota(settings.workdir, self._disk_mb))
        self.disk = DiskWatch(quotas, self.meter)
        self._stopped = threading.Event()
        self._threads = [start_thread(self._enforce, self._watch_cpu)]
        if quotas:
            self._threads.append(start_thread(self._enforce, self._watch_disk))

    @property
    def notice(self) -> str:
        """Why writes fail, in words for the model. The error itself says only that a file is too large."""
        if not self.disk.is_full:
            return ""
        return (
            f"The files are over the limit of {self._disk_mb:,} MiB (disk_mb). Writes fail until some are deleted."
        )

    def stop(self) -> None:
        """Take the last count. This can be repeated."""
        self._stopped.set()
        self.meter.stop()
        futures.wait(self._threads)

    def _watch_cpu(self) -> str:
        self.meter.run(until_seconds=self._cpu_seconds)
        return f"Its code has used up its {self._cpu_seconds or 0:g} s of CPU time (cpu_seconds)."

    def _watch_disk(self) -> str:
        self.disk.run(self._stopped)
        return f"Its code has written far more than the limit of {self._disk_mb:,} MiB (disk_mb)."

    def _enforce(self, watch: Callable[[], str]) -> None:
        """A watch that fails ends the sandbox too, so that no code runs without its caps."""
        try:
            verdict = watch()
        except Exception as error:
            verdict = f"Its use of CPU and disk could not be watched: {error!r}."
        if not self._stopped.is_set():
            self._stopped.set()
            self.verdict = verdict
            self.meter.stop()
            self._hang_up()
            self._process.end(_END_SECONDS)
