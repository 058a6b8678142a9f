"""Having bubblewrap make a sandbox's namespaces, for a fork of the template to move into."""

from __future__ import annotations

import json
import os
import socket
from contextlib import ExitStack, suppress
from typing import Any

from ...._concurrency.forks import close_in_forked_children
from ..isolation.bubblewrap import Bubblewrap
from ..isolation.plan import PROXY_PORT, Plan, descriptor_with
from ..process import spawn
from .forked import CannotFork

_KINDS = ("mnt", "net", "ipc", "uts", "cgroup")
_SET_UP_SECONDS = 30.0


def prepare(
    isolation: Bubblewrap, plan: Plan, template_namespace: int, files: ExitStack
) -> tuple[dict[str, Any], dict[str, int]]:
    """What `_guest/template/namespaces.py` needs: its order, and descriptors that last until `files` is closed."""
    from seccompy import syscall_nr  # It is installed only on Linux.

    ours, theirs = socket.socketpair()
    close_in_forked_children(ours)
    with ours, theirs:  # Closing ours ends the placeholder, and then only the descriptors keep the namespaces.
        pid = _start_placeholder(isolation, plan, template_namespace, ours, theirs, files)
        kinds = [kind for kind in _KINDS if _is_new(pid, kind)]  # The fork is in the others already.
        descriptors = {}
        for kind in ("user", *kinds):
            descriptors[kind] = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
            files.callback(os.close, descriptors[kind])
    if plan.proxy:
        descriptors["proxy"] = plan.proxy.fileno()
    order = {
        "namespaces": kinds,
        "variables": isolation.environment(plan),
        "covered": isolation.covered,
        "filter": isolation.filter.hex(),
        "numbers": {"seccomp": syscall_nr("seccomp")},
        "proxy_port": PROXY_PORT,
    }
    return order, descriptors


def _start_placeholder(
    isolation: Bubblewrap,
    plan: Plan,
    template_namespace: int,
    ours: socket.socket,
    theirs: socket.socket,
    files: ExitStack,
) -> int:
    """Start a placeholder where the supervisor would be, and return its id once bubblewrap has finished."""
    info = descriptor_with(b"", files)
    with theirs:
        placeholder = spawn(isolation.placeholder_command(plan, template_namespace, info, files), theirs)
    files.callback(placeholder.end, _SET_UP_SECONDS)
    ours.settimeout(_SET_UP_SECONDS)
    with suppress(OSError):
        ours.send(b"!")
        if ours.recv(1):
            pid: int = json.loads(os.pread(info, 4096, 0))["child-pid"]
            return pid
    placeholder.wait(1)
    raise CannotFork(f"bubblewrap does not run below the template ({placeholder.read_stderr()})")


def _is_new(pid: int, kind: str) -> bool:
    with suppress(FileNotFoundError):  # A kernel may be built without cgroups.
        return not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")
    return False
