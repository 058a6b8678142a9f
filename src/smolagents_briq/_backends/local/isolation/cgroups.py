"""The cgroup that the code seems to be in. Libraries size their thread pools and their caches by its limits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PERIOD = 100_000  # microseconds


def made_up_files(memory_mb: int) -> dict[str, str]:
    """A cgroup with the tightest of the limits that hold for the code, the host's own included."""
    memory, quotas = [memory_mb * 2**20], []
    for folder in _own_cgroups():
        memory += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        if cpu := _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            quotas.append(cpu[0] * _PERIOD // cpu[1])
    return {
        "/sys/fs/cgroup/cgroup.controllers": "cpu memory\n",
        "/sys/fs/cgroup/cpu.max": f"{min(quotas, default='max')} {_PERIOD}\n",
        "/sys/fs/cgroup/memory.max": f"{min(memory)}\n",
        "/sys/fs/cgroup/memory.current": "0\n",  # Programs subtract it from the limit. Nothing counts it here.
        # Under Landlock, a program on a machine with version 1 finds that only these exist.
        "/sys/fs/cgroup/memory/memory.limit_in_bytes": f"{min(memory)}\n",
        "/sys/fs/cgroup/memory/memory.usage_in_bytes": "0\n",
    }


def _own_cgroups() -> Iterator[Path]:
    """This process's cgroups for CPU and memory, of either version, and those above them."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if {"", "cpu", "memory"} & set(controllers.split(",")):
                own = Path(path.lstrip("/"))
                yield from (_ROOT / controllers / folder for folder in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files, or none if there is no limit."""
    try:
        words = [word for name in names for word in (folder / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []
