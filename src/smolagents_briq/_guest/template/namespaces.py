"""Moving a fork into the namespaces that bubblewrap has made for its sandbox.

So the sandbox has the very mounts of a cold start. Only its process namespace is made here, since the supervisor
has to be process 1. The fork may do all this because the sandbox's user namespace lies below the template's.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from .. import libc

_CLONE_NEWPID = 0x2000_0000
_NS_GET_USERNS = 0xB701
_MS_BIND = 0x1000
_PROC_FLAGS = 0x1 | 0x2 | 0x4 | 0x8  # MS_RDONLY, MS_NOSUID, MS_NODEV and MS_NOEXEC


def enter(order: dict[str, Any], descriptors: dict[str, int]) -> int:
    """Return twice, as `os.fork` does: with the sandbox's process 1, and in that process, isolated, with zero."""
    root = Path.cwd().parent
    own_root = os.open(root, os.O_RDONLY)
    # bubblewrap mounts in one user namespace, and then leaves its command in another below that.
    owner = fcntl.ioctl(descriptors["mnt"], _NS_GET_USERNS)
    has_inner = not os.path.sameopenfile(owner, descriptors["user"])
    libc.call("setns", owner, 0)
    for name in order["namespaces"]:
        libc.call("setns", descriptors[name], 0)
    libc.call("unshare", _CLONE_NEWPID)
    if child := os.fork():
        return child
    os.setsid()
    libc.call("mount", b"proc", b"/proc", b"proc", ctypes.c_ulong(_PROC_FLAGS), None)
    for path in order["covered"]:
        libc.call("mount", b"/dev/null", os.fsencode(path), None, ctypes.c_ulong(_MS_BIND), None)
    if has_inner:
        libc.call("setns", descriptors["user"], 0)
    libc.drop_privileges()
    libc.load_filter(bytes.fromhex(order["filter"]), 0, order["numbers"])
    os.chdir(root)
    for name in ("home", "tmp", "state/ipython"):  # What the imports have left there, such as a cache of fonts.
        shutil.copytree(f"/proc/self/fd/{own_root}/{name}", name, symlinks=True, dirs_exist_ok=True)
    if "proxy" in descriptors:
        listener = socket.create_server(("127.0.0.1", order["proxy_port"]))
        with listener, socket.socket(fileno=descriptors["proxy"]) as host:
            socket.send_fds(host, [b"!"], [listener.fileno()])
    return 0
