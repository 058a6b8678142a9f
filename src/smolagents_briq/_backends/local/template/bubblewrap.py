"""Having bubblewrap make a sandbox's namespaces, for a fork of the template to move into."""

from __future__ import annotations

import json
import os
import socket
from contextlib import ExitStack, suppress
from typing import Any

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

    pid = _hold_namespaces(isolation, plan, template_namespace, files)
    # Those that the sandbox shares with the host, the fork has to leave alone.
    kinds = [kind for kind in _KINDS if _is_new(pid, kind)]
    descriptors = {kind: files.enter_context(open(f"/proc/{pid}/ns/{kind}")).fileno() for kind in ("user", *kinds)}  # noqa: SIM115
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


def _hold_namespaces(isolation: Bubblewrap, plan: Plan, template_namespace: int, files: ExitStack) -> int:
    """Start a placeholder where the supervisor would be, and return its id once bubblewrap has finished."""
    info = descriptor_with(b"", files)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        placeholder = spawn(isolation.placeholder_command(plan, template_namespace, info, files), theirs)
        files.callback(placeholder.end, _SET_UP_SECONDS)
        connection = files.enter_context(ours.dup())
    connection.settimeout(_SET_UP_SECONDS)
    with suppress(OSError):
        connection.send(b"!")
        if connection.recv(1):
            pid: int = json.loads(os.pread(info, 4096, 0))["child-pid"]
            return pid
    placeholder.wait(1)
    raise CannotFork(f"bubblewrap does not run below the template ({placeholder.read_stderr()})")


def _is_new(pid: int, kind: str) -> bool:
    with suppress(FileNotFoundError):  # A kernel may be built without cgroups.
        return not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}")
    return False
