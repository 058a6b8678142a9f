"""Finding, reading, limiting and ending processes: by /proc and prctl on Linux, by `ps` elsewhere."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36
HAS_PROC = os.path.exists("/proc/self/stat")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_TICKS = os.sysconf("SC_CLK_TCK")
_ANY_KIND_OF_CHILD = 0x4000_0000  # __WALL
_KILL_ROUNDS = 50
_CONFIRMATION_DELAY = 0.02
_outsiders: set[tuple[str, int]] = set()  # The name and inode of each folder in /proc that Landlock hides.


class Process(NamedTuple):
    """One reading of a process. Two of one id are of the same process only if `started` is the same."""

    parent: int
    is_alive: bool
    is_running: bool  # whether its first thread is on a CPU, or waits for one
    started: int
    cpu: float  # in seconds
    children_cpu: float  # that of the children which it has waited for, and of theirs
    resident: int  # in bytes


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


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _ANY_KIND_OF_CHILD)
    except ChildProcessError:
        return False
    return True


def open_descriptors() -> set[int]:
    """Those of this process, where there is a /proc to list them."""
    listed = os.listdir("/proc/self/fd") if HAS_PROC else []
    return {int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")}  # One was the listing's own.


def other_threads() -> list[str]:
    """The name of each thread of this process that a fork would miss. jemalloc does without its own."""
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/self/task/{thread}/comm", "rb") as file:
            names.append(file.read().decode(errors="replace").strip())
    return [name for name in names if name != "jemalloc_bg_thd"]


def kill_descendants(root: int, spared: Collection[int] = (), but: int = 0) -> None:
    """Kill them until none is left, since they may fork meanwhile. `but` is left, and its children are not."""
    if HAS_PROC and root == os.getpid() and not has_children():
        return  # So it is at each start, where a search of the machine's processes is slow.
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


def read(pid: int) -> Process | None:
    """The process of that id, if there is one."""
    if not HAS_PROC:
        return _process_table().get(pid)
    try:
        return read_stat(pid)
    except OSError:
        return None


def family(known: dict[int, Process]) -> dict[int, Process]:
    """Read those of these processes that are still there, and their descendants, each after its parent.

    Where Linux lists each thread's children, the cost does not grow with the machine's other processes.
    """
    table = {} if _LISTS_CHILDREN else _process_table()
    found: dict[int, Process] = {}
    pending = list(known)
    for pid in pending:
        if pid in found:
            continue
        process = read(pid) if _LISTS_CHILDREN else table.get(pid)
        if process and (process.parent in found or (pid in known and known[pid].started == process.started)):
            found[pid] = process
            pending += _children(pid) if _LISTS_CHILDREN else [each for each in table if table[each].parent == pid]
    return found


def peak_bytes(pid: int) -> int:
    """The most memory that the process has had resident."""
    return read_bytes(pid, "status", (b"VmHWM",))


def read_bytes(pid: int, file: str, fields: tuple[bytes, ...], if_hidden: int = 0) -> int:
    """The sum of those fields in one of the process's files in /proc, or zero if it has ended."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return 0
    for thread in threads:  # The first one has the answer, unless it has ended.
        try:
            with open(f"/proc/{pid}/task/{thread}/{file}", "rb") as lines:
                rows = [line.partition(b":") for line in lines]
        except PermissionError:
            return if_hidden
        except OSError:
            continue
        if sizes := [int(value.split()[0]) * 1024 for name, _, value in rows if name in fields]:
            return sum(sizes)
    return 0


def total_bytes(usage: dict[int, int], limit: int, fields: tuple[bytes, ...]) -> int:
    """The memory of these processes together. It is exact only if it is over `limit`.

    The sum of `usage` counts a shared page more than once. That of those `fields` does not, but is slow to read.
    """
    if sum(usage.values()) <= limit:
        return sum(usage.values())
    shares = {pid: read_bytes(pid, "smaps_rollup", fields, usage[pid]) for pid in usage}
    if sum(shares.values()) <= limit:
        return sum(shares.values())
    time.sleep(_CONFIRMATION_DELAY)  # Between vfork and exec, a child seems to have a copy of its parent's memory.
    return sum(min(share, read_bytes(pid, "smaps_rollup", fields, share)) for pid, share in shares.items())


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                children += map(int, file.read().split())
    return children


def _process_table() -> dict[int, Process]:
    if not HAS_PROC:
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,stat=,time=,rss=,comm="], capture_output=True)
        rows = [line.split() for line in listing.stdout.splitlines()]
        return {int(row[0]): _from_ps(*row[1:5]) for row in rows if row[-1] != b"ps"}
    table = {}
    folders = {(entry.name, entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
    _outsiders.intersection_update(folders)
    for name, inode in folders - _outsiders:
        try:
            table[int(name)] = read_stat(int(name))
        except ProcessLookupError:
            _outsiders.add((name, inode))  # Each refusal is slow, and the machine may run thousands of them.
        except OSError:
            continue
    return table


def read_stat(pid: int) -> Process:
    """The process or thread of that id, on Linux. Raises `OSError` if there is none."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        # proc_pid_stat(5) numbers the fields from 1, and the state is the third.
        state, *fields = file.read().rpartition(b")")[2].split()
    user, system, children_user, children_system = map(int, fields[10:14])
    return Process(
        parent=int(fields[0]),
        is_alive=state != b"Z" or int(fields[16]) > 1,  # One whose first thread has ended looks like a zombie.
        is_running=state == b"R",
        started=int(fields[18]),
        cpu=(user + system) / _TICKS,
        children_cpu=(children_user + children_system) / _TICKS,
        resident=int(fields[20]) * resource.getpagesize(),
    )


def _from_ps(parent: bytes, state: bytes, cpu_time: bytes, kibibytes: bytes) -> Process:
    """`ps` writes a time as [[days-]hours:]minutes:seconds."""
    parts = reversed(cpu_time.replace(b"-", b":").split(b":"))
    cpu = sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
    return Process(int(parent), state[:1] != b"Z", state[:1] == b"R", 0, cpu, 0, int(kibibytes) * 1024)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError):  # some builds of Python lack ctypes
            import ctypes

            ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
