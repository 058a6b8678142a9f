"""The warden from start to end: it confines the guest, serves it, and leaves nothing of it behind."""

from __future__ import annotations

import json
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from landlockpy import Ruleset
from seccompy import Filter
from seccompy.notify import Listener

from ....._guest import processes
from ....._guest.trees import remove_tree
from . import libc, rulesets, syscalls
from .broker import Broker
from .policy import Policy


def main(descriptor: int) -> NoReturn:
    with open(descriptor, "rb") as file:
        policy = Policy(**json.load(file))
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit("landlock: the warden was terminated"))
    try:
        status = _run(policy)
    except OSError as error:
        sys.exit(f"landlock: {error}")
    finally:
        _kill_family()
        remove_tree(Path(policy.folder))
    sys.exit(status)


def _run(policy: Policy) -> int:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc belongs to another PID namespace")
    processes.adopt_orphans()
    libc.drop_capabilities()
    rulesets.restrict_warden(policy)
    ruleset, syscall_filter = rulesets.build_ruleset(policy), syscalls.build_filter(policy)
    ours, theirs = socket.socketpair()
    guest = os.fork()
    if guest == 0:
        _become_guest(policy, ruleset, syscall_filter, theirs)
    theirs.close()
    for stream in (0, 1):  # The host must see the stream end when the guest does.
        os.dup2(2, stream)
    _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
    if descriptors:
        try:
            os.close(os.open(f"/proc/{guest}/mem", os.O_RDONLY))
        except PermissionError:
            raise OSError("a process may not read its child's memory here (kernel.yama.ptrace_scope)") from None
        Broker(policy, Listener(descriptors[0]), guest).serve()
    return os.waitstatus_to_exitcode(os.waitpid(guest, 0)[1])


def _become_guest(policy: Policy, ruleset: Ruleset, syscall_filter: Filter, warden: socket.socket) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.chdir(policy.root)
        processes.die_with_parent()
        if policy.proxy is not None:
            os.close(policy.proxy)
        ruleset.restrict()
        listener = syscall_filter.load()
        assert listener is not None
        # Until the warden has this, opening a file would wait for ever, and `socket.send_fds` may import a module.
        warden.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener.fileno()))])
        os.execve(policy.argv[0], policy.argv, policy.variables)
    except OSError as error:
        print(f"landlock: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _kill_family() -> None:
    """Return only when every descendant is dead.

    A process that keeps forking and exiting can stay ahead of any search. But it leaves its dead parents to us,
    it cannot leave their group now that we do not answer, and a signal to a group misses no new child.
    """
    with suppress(ChildProcessError):
        while True:
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                group = os.getpgid(dead.si_pid)
                if group != os.getpgrp():
                    os.killpg(group, signal.SIGKILL)
                os.waitpid(dead.si_pid, 0)
            processes.kill_descendants(os.getpid())
