"""Finding, limiting and ending processes: by /proc and prctl on Linux, by `ps` elsewhere."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
HAS_PROC = os.path.exists("/proc/self/stat")
_KILL_ROUNDS = 50
_outsiders: set[tuple[str, int]] = set()  # The name and inode of each folder in /proc that Landlock hides.


class _Process(NamedTuple):
    parent: int
    is_alive: bool


def become_supervisor() -> None:
    adopt_orphans()
    if os.getpid() == 1:
        _prctl(_PR_SET_DUMPABLE, 0)  # the code cannot trace us, or reach our descriptors


def adopt_orphans() -> None:
    """Keep every process that we start among our descendants, even after its parent has exited."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def limit(memory_mb: int, processes: int = 0) -> None:
    """Lower the hard limits for good. Zero leaves one as it is.

    RLIMIT_DATA counts private memory that can be written, and not the addresses that a runtime only reserves.
    """
    for kind, value in ((resource.RLIMIT_DATA, memory_mb * 2**20), (resource.RLIMIT_NPROC, processes)):
        if value:
            with suppress(ValueError):  # it is lower already, or this is macOS
                resource.setrlimit(kind, (value, value))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def running() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} if HAS_PROC else set(_process_table())


def descendants(root: int, spared: Collection[int] = ()) -> list[int]:
    """The live processes below the root, without the spared ones and theirs."""
    table = _process_table()
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        if pid not in spared:
            children.setdefault(process.parent, []).append(pid)
    found = [root]
    for pid in found:  # The search passes through the dead, since a child may have been read before they died.
        found += children.pop(pid, [])
    return [pid for pid in found[1:] if table[pid].is_alive]


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(root: int, spared: Collection[int] = (), but: int = 0) -> None:
    """Kill them until none is left, since they may fork meanwhile. `but` is left, and its children are not."""
    for _ in range(_KILL_ROUNDS):
        victims = [pid for pid in descendants(root, spared) if pid != but]
        if not victims:
            return
        send_signal(victims, signal.SIGKILL)


def kill_session(leader: int) -> None:
    for pid in running():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                kill_descendants(pid)
                os.kill(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", perhaps for want of memory" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({names.get(-status, 'unnamed')}){hint}"


def _process_table() -> dict[int, _Process]:
    if not HAS_PROC:
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,stat=,comm="], capture_output=True).stdout
        rows = [line.split() for line in listing.splitlines()]
        return {int(row[0]): _Process(int(row[1]), row[2][:1] != b"Z") for row in rows if row[-1] != b"ps"}
    table = {}
    folders = {(entry.name, entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
    _outsiders.intersection_update(folders)
    for name, inode in folders - _outsiders:
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except ProcessLookupError:
            _outsiders.add((name, inode))  # Each refusal is slow, and the machine may run thousands of them.
        except OSError:
            continue
        else:
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            # A process whose first thread has ended looks like a zombie.
            table[int(name)] = _Process(parent, is_alive=state != b"Z" or threads > 1)
    return table


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError):  # some builds of Python lack ctypes
            import ctypes

            ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
