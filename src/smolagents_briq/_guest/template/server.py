"""The template's process, from its imports to each fork's turning into a supervisor and a kernel.

It talks to the host over `control`. Its one message has its user namespace, or else says why it will not fork.
Each of the host's has the descriptors of one sandbox, which only the fork reads, so that no later one has a trace.
"""

from __future__ import annotations

import fcntl
import gc
import json
import os
import resource
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

from ..._wire.text import DETAIL_CHARS, printable
from .. import processes
from ..kernel import app, preloading
from . import namespaces
from .leftovers import Leftovers
from .seeds import Generators

_MAX_DESCRIPTORS = 16


def main(control_descriptor: str, work: str, memory_mb: str, idle_seconds: str) -> None:
    control, state = socket.socket(fileno=int(control_descriptor)), Path.cwd()
    control.set_inheritable(False)
    processes.adopt_orphans()
    generators = Generators()
    try:
        with generators.collecting():
            kernel = _prepare(work, int(memory_mb))
    except (SystemExit, Exception) as refusal:
        processes.kill_descendants(os.getpid())
        control.send(printable(str(refusal))[:DETAIL_CHARS].encode())
        os._exit(0)  # No thread of a module's is waited for.
    from ..supervisor import launcher, server

    gc.freeze()
    order = _isolate(*_wait_for_order(control, float(idle_seconds)))
    processes.limit(0, order["max_processes"])

    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        launcher.Launcher.inherited = (pid, ours)
        _become_supervisor(order["variables"], state)
        server.main(*order["arguments"])
    ours.close()
    _become_kernel(theirs, order["changes"], state)
    processes.limit(int(memory_mb))
    app.serve(kernel, work, theirs, generators.reseed)


def _prepare(work: str, memory_mb: int) -> Any:
    """Make the kernel and import the modules. Exits with the reason if forks would differ from cold starts."""
    state, limit = Path.cwd(), resource.getrlimit(resource.RLIMIT_DATA)
    # The supervisor is to have more than a kernel, so only the soft limit is lowered, and only for now.
    most = memory_mb * 2**20 if limit[1] == resource.RLIM_INFINITY else min(memory_mb * 2**20, limit[1])
    resource.setrlimit(resource.RLIMIT_DATA, (most, limit[1]))
    kernel = app.prepare(work)
    leftovers = Leftovers([work, "/tmp", "/dev/shm"])
    os.chdir(work)
    preloading.import_all()
    os.chdir(state)
    resource.setrlimit(resource.RLIMIT_DATA, limit)
    if found := list(leftovers.find()):
        sys.exit(f"importing the modules leaves {' and '.join(found)}, which forks would lose or share")
    return kernel


def _wait_for_order(control: socket.socket, idle_seconds: float) -> list[int]:
    """Return, in a new fork each time, the descriptors of a sandbox. The template itself ends here."""
    fcntl.fcntl(control, fcntl.F_SETFL, 0)
    with open("/proc/self/ns/user", "rb") as namespace:
        socket.send_fds(control, [b"ready"], [namespace.fileno()])
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Each fork tells the host itself how it ended.
    try:
        while select.select([control], [], [], idle_seconds)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, _MAX_DESCRIPTORS)
            if not descriptors:
                break
            if os.fork() == 0:
                control.close()
                signal.signal(signal.SIGCHLD, on_child)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    except ConnectionResetError:  # The host only ever peeks at our message, so this is how its end closes.
        pass
    os._exit(0)


def _isolate(link: int, order_file: int, stream: int, errors: int, *others: int) -> dict[str, Any]:
    """Return only in the isolated process. Its parent stays outside, and tells the host its id and how it ended."""
    os.setsid()
    os.dup2(errors, 2)
    try:
        with open(order_file, "rb") as file:
            order: dict[str, Any] = json.load(file)
        root = os.getpid()
        if child := namespaces.enter(order, dict(zip(order["descriptors"], others, strict=True))):
            _stand_by(child, link)
        os.dup2(stream, 0)
        os.dup2(stream, 1)
        os.write(link, str(root).encode())
        _close_all_but(0, 1, 2)
    except Exception as error:
        print(f"a fork could not isolate itself ({error})", file=sys.stderr)
        os._exit(1)
    return order


def _stand_by(child: int, link: int) -> NoReturn:
    _close_all_but(link)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(link, f"exit {status}".encode())
    os._exit(0)


def _close_all_but(*kept: int) -> None:
    first = 0
    for descriptor in sorted(kept):
        if first < descriptor:
            os.closerange(first, descriptor)
        first = descriptor + 1
    os.closerange(first, max(resource.getrlimit(resource.RLIMIT_NOFILE)))


def _become_supervisor(variables: dict[str, str], state: Path) -> None:
    """Give up what only a kernel should have. Through either, the code could steer its supervisor."""
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(state.parent)]
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    gc.enable()


def _become_kernel(control: socket.socket, changes: dict[str, list[str]], state: Path) -> None:
    """Wait for the supervisor's pipe. `changes` has the template's and our value of each variable that differs."""
    os.dup2(null := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(null, 1)
    os.close(null)
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:
        os._exit(0)
    os.dup2(descriptors[0], 1)
    os.dup2(descriptors[0], 2)
    os.close(descriptors[0])
    os.chdir(state)
    for name, (old, new) in changes.items():
        os.environ[name] = new
        sys.path[:] = [entry.replace(old, new) for entry in sys.path]
