"""The files that the warden opens for the guest, because no Landlock rule can describe them."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress

from ....._guest import libc
from ....._guest.libc import error
from .call import AT_FDCWD, Call
from .family import Family
from .shared_memory import SharedMemory

_SYSTEM_FOLDERS = (b"/proc/", b"/dev/", b"/etc/", b"/sys/")
_MACHINE_FILE = re.compile(
    r"/proc/(cpuinfo|diskstats|filesystems|loadavg|meminfo|partitions|stat|uptime|version|vmstat|zoneinfo"
    r"|sys/kernel/(cap_last_cap|ngroups_max|osrelease|ostype|pid_max|random/uuid|threads-max)"
    r"|sys/fs/(file-max|nr_open|pipe-max-size)|sys/net/core/somaxconn"
    r"|sys/vm/(max_map_count|overcommit_memory|overcommit_ratio))"
    # Programs find that these exist, and then expect to read them. The cgroups below them would name services.
    r"|/sys/fs/cgroup/([a-z,]+/)?(cpu|cpuacct|cpuset|memory|pids)\.[a-z_.]+"
)
_PROCESS_FILE = re.compile(r"/proc/(?P<process>self|thread-self|[0-9]+)(?P<task>/task/[0-9]+)?/(?P<name>[a-z_]+)")
_COUNTERS = {"stat", "statm", "status"}
_DETAILS = {
    *("auxv", "children", "cmdline", "comm", "environ", "io", "limits", "maps", "numa_maps", "oom_score"),
    *("oom_score_adj", "schedstat", "smaps", "smaps_rollup"),
}
_TERMINAL = re.compile(r"/dev/pts/(?P<index>[0-9]+)")


class Opening:
    """Gives the guest its made-up files, its own processes' part of /proc, its /dev/shm and its own terminals.

    Every other open goes ahead. That is safe whatever the path has become, since Landlock then checks it.
    """

    def __init__(self, made_up_files: dict[str, str], family: Family, shared_memory: SharedMemory) -> None:
        self._made_up_files = made_up_files
        self._family = family
        self._shared_memory = shared_memory

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {
            "open": lambda call: self._open(call, AT_FDCWD, 0),
            "openat": lambda call: self._open(call, call.integer(0), 1),
        }

    def _open(self, call: Call, start: int, index: int) -> None:
        try:
            name = call.peek_at_path(index)
            if start != AT_FDCWD and not name.startswith(b"/"):
                name = os.readlink(call.link_to(start).encode()) + b"/" + name
        except OSError:
            return call.proceed()
        if not name.startswith(_SYSTEM_FOLDERS):
            return call.proceed()
        call.confirm()
        path = "/" + "/".join(part for part in os.fsdecode(name).split("/") if part not in ("", "."))
        flags = call.integer(index + 1)
        file = self._open_ourselves(call, path, flags)
        if file is None:
            return call.proceed()
        try:
            call.return_descriptor(file, flags)
        finally:
            os.close(file)

    def _open_ourselves(self, call: Call, path: str, flags: int) -> int | None:
        if self._shared_memory.holds(path):
            return self._shared_memory.open(path, flags)
        if match := _TERMINAL.fullmatch(path):
            return _open_terminal(call, match["index"], flags)
        if flags & (os.O_WRONLY | os.O_RDWR):
            return None
        match = _PROCESS_FILE.fullmatch(path)
        text = self._made_up_files.get(f"/proc/self/{match['name']}" if match else path)
        if text is not None:
            file = libc.memory_file("made-up")
            os.pwrite(file, os.fsencode(text), 0)
            return file
        if _MACHINE_FILE.fullmatch(path):
            return os.open(path, os.O_RDONLY)
        if match and match["name"] in _COUNTERS | _DETAILS:
            return self._open_process_file(call, match["process"], match["task"] or "", match["name"])
        return None

    def _open_process_file(self, call: Call, process: str, task: str, name: str) -> int:
        if process == "self":
            process = call.status("Tgid")
        elif process == "thread-self":
            process = str(call.thread)
        # While we hold this folder, it is that of the process that we check, even if its number is reused.
        folder = os.open(f"/proc/{process}{task}", os.O_PATH)
        try:
            if not self._family.includes(int(process)):
                raise error(errno.ESRCH)  # Programs that list processes take it for one that has just ended.
            if name in _DETAILS and self._family.is_protected(int(process), call):
                raise error(errno.EACCES)
            return os.open(name, os.O_RDONLY, dir_fd=folder)
        finally:
            os.close(folder)


def _open_terminal(call: Call, index: str, flags: int) -> int | None:
    """Open a pseudo-terminal, if the caller holds its other end."""
    if not _holds_terminal(call, index):
        return None
    terminal = os.open(f"/dev/pts/{index}", os.O_RDWR | os.O_NOCTTY | flags & os.O_NONBLOCK)
    if _holds_terminal(call, index):  # It may have closed that meanwhile, and another program taken the index.
        return terminal
    os.close(terminal)
    return None


def _holds_terminal(call: Call, index: str) -> bool:
    for descriptor in os.listdir(f"/proc/{call.thread}/fd"):
        with suppress(FileNotFoundError):
            if call.status("tty-index", f"fdinfo/{descriptor}") == index:
                return True
    return False
