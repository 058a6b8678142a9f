"""The warden from start to end: it confines the guest, serves it, and leaves nothing of it behind."""

from __future__ import annotations

import errno
import json
import os
import signal
import socket
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ....._guest import libc, processes
from ....._guest.trees import remove_tree
from .broker import Broker
from .policy import Policy

_ELSEWHERE = "Install bubblewrap, or use CommandBackend to run the sandbox in a container or a virtual machine."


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
    libc.drop_privileges()
    libc.enforce_ruleset(policy.warden_ruleset, policy.numbers)
    ours, theirs = socket.socketpair()
    guest = os.fork()
    if guest == 0:
        _become_guest(policy, theirs)
    theirs.close()
    for stream in (0, 1):  # The host must see the stream end when the guest does.
        os.dup2(2, stream)
    _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
    if not descriptors:
        return _wait_for(guest)
    _check_memory_is_readable(guest)
    broker = Broker(policy, descriptors[0], guest)
    threading.Thread(target=_serve, args=(broker, guest), daemon=True).start()
    try:
        return _wait_for(guest)
    finally:
        broker.stop()


def _wait_for(guest: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(guest, 0)[1])


def _serve(broker: Broker, guest: int) -> None:
    try:
        broker.serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os.kill(guest, signal.SIGKILL)  # It would wait for an answer for ever.


def _check_memory_is_readable(guest: int) -> None:
    try:
        libc.read_memory(guest, 0, 1)
    except OSError as error:
        if error.errno != errno.EFAULT:  # That is the answer for an address where there is nothing.
            raise OSError(
                "a process may not read its child's memory here, because kernel.yama.ptrace_scope is 2 or more, or "
                f"a container's seccomp profile refuses process_vm_readv. {_ELSEWHERE}"
            ) from None


def _become_guest(policy: Policy, warden: socket.socket) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.chdir(policy.root)
        processes.die_with_parent()
        if policy.proxy is not None:
            os.close(policy.proxy)
        _enforce_rules(policy)
        listener = _load_filter(policy)
        # Until the warden has this, opening a file would wait for ever, and `socket.send_fds` may import a module.
        warden.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.execve(policy.argv[0], policy.argv, policy.variables)
    except OSError as error:
        print(f"landlock: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _enforce_rules(policy: Policy) -> None:
    """Some file systems do not keep to Landlock's rules, and then refuse everything. Only trying shows it."""
    samples = {path: folder for folder in policy.given for path in _samples(folder) if not _is_refused(path)}
    libc.enforce_ruleset(policy.guest_ruleset, policy.numbers)
    for path, folder in samples.items():
        if _is_refused(path):
            raise OSError(
                f"the code would be refused {folder}, because Landlock's rules do not work on its file system. "
                "That is so for folders that Docker Desktop shares, and for 9p, such as WSL's Windows drives. "
                "Copy the folder to a Linux file system or a Docker volume, or upload it."
            )


def _samples(folder: str) -> list[str]:
    """The folder, and the first plain file in it."""
    with suppress(OSError, StopIteration), os.scandir(folder) as entries:
        return [folder, next(entry.path for entry in entries if entry.is_file(follow_symlinks=False))]
    return [folder]


def _is_refused(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.EACCES
    return False


def _load_filter(policy: Policy) -> int:
    try:
        return libc.load_filter(bytes.fromhex(policy.filter_program), policy.filter_flags, policy.numbers)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        raise OSError(
            "another program already answers this process's system calls, and Linux allows only one. WSL 2 can do "
            f"so, and so do some container managers and sandboxes. {_ELSEWHERE}"
        ) from None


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
