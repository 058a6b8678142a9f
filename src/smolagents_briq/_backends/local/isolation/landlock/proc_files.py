"""The files of /proc that the guest gets in place of the real ones, which name other people's things."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

# It holds the made-up limits. Its number is one that Linux does not reach, and its parent is filled in.
_CGROUP_MOUNT = "2000000000 {} 0:0 / /sys/fs/cgroup ro - cgroup2 cgroup2 ro\n"


def made_up_files(paths: Iterable[str]) -> dict[str, str]:
    """Only the mounts that lead to these paths are listed. A file in /proc/self stands for every process's."""
    mountinfo, mounts = _mount_tables(paths)
    return {
        "/proc/self/mountinfo": mountinfo,
        **dict.fromkeys(("/proc/self/mounts", "/proc/mounts", "/etc/mtab"), mounts),
        "/proc/self/cgroup": re.sub(r":/.*", ":/", _read("/proc/self/cgroup")),
        "/proc/self/cpuset": "/\n",
        "/proc/swaps": "Filename Type Size Used Priority\n",
        "/proc/net/dev": f"Inter-| Receive | Transmit\n face | bytes packets | bytes packets\n    lo:{' 0' * 16}\n",
    }


def _mount_tables(paths: Iterable[str]) -> tuple[str, str]:
    """In both formats, without the names of servers, source folders and layers."""
    places = {str(place) for path in (*paths, "/proc", "/sys", "/dev") for place in (path, *Path(path).parents)}
    mountinfo, mounts = [], []
    for line in _read("/proc/self/mountinfo").split("\n")[:-1]:
        mount, _, file_system = line.partition(" - ")
        number, parent, device, _, place, options, *_ = mount.split(" ")
        kind, source, *_ = file_system.split(" ")
        if _unescape(place) in places:
            source = source if source.startswith("/dev/") else kind
            mountinfo.append(f"{number} {parent} {device} / {place} {options} - {kind} {source} {options[:2]}\n")
            mounts.append(f"{source} {place} {kind} {options} 0 0\n")
    root = next((line.split()[0] for line in mountinfo if line.split()[4] == "/"), "0")
    mountinfo.append(_CGROUP_MOUNT.format(root))
    mounts.append("cgroup2 /sys/fs/cgroup cgroup2 ro 0 0\n")
    return "".join(mountinfo), "".join(mounts)


def _read(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except FileNotFoundError:  # Linux can be built without cgroups.
        return ""


def _unescape(place: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), place)
