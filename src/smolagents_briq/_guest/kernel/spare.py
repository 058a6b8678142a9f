"""The spare kernel: a fork, made before any code has run, that waits to take over when the kernel is lost.

It has the imports done, which are nearly all of a start. `random` reseeds itself in every fork.
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress

_kernel_pid = 0


def is_kernel() -> bool:
    """Whether this process is the kernel, and not one that the code has forked from it."""
    return os.getpid() == _kernel_pid


def wait_for_turn(control: socket.socket) -> socket.socket:
    """Wait until the supervisor wants a kernel, leave a spare behind, and return the socket for host tool calls.

    This returns once in each process that becomes a kernel.
    """
    global _kernel_pid
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # the supervisor has gone
            os._exit(0)
        calls = socket.socket(fileno=descriptors[0])
        if not fork_spare(control):
            control.close()
            _kernel_pid = os.getpid()
            return calls
        calls.close()


def fork_spare(control: socket.socket) -> bool:
    """Return True in the spare. The supervisor is sent its process id, or 0 if there is none.

    The spare's parent exits at once. So the supervisor adopts it, and the code does not find it among its children.
    """
    if sys.platform == "linux":  # elsewhere, the supervisor cannot adopt a process
        with suppress(OSError):
            if parent := os.fork():
                if os.waitpid(parent, 0)[1] == 0:
                    return False
            else:
                return _fork_and_exit(control)
    control.send(b"0")
    return False


def _fork_and_exit(control: socket.socket) -> bool:
    try:
        if pid := os.fork():
            control.send(str(pid).encode())
            os._exit(0)
    except OSError:
        os._exit(1)
    return True
