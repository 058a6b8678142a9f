"""The standby: a fork of a kernel that has loaded a snapshot and run nothing since.

It takes the kernel's place when that snapshot is restored again, and leaves another behind, as a spare does. It is
kept only if a fork has all that the load has made: no thread, process or open file.
"""

from __future__ import annotations

import os
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from .. import processes
from . import spare

_OOM_SCORE = Path("/proc/self/oom_score_adj")


def fork(control: socket.socket) -> bool:
    """Return True in the standby."""
    random_state = random.getstate()
    if not spare.fork_spare(control):
        return False
    random.setstate(random_state)  # A fork reseeds it.
    return True


def has_other_threads() -> bool:
    """Ask this after the fork, for which a library such as OpenBLAS stops its threads."""
    for pause in (0.001, 0.005, 0):  # One that has been joined is listed for a moment longer.
        # The standby starts ZeroMQ's anew, and the one courier for host tool calls.
        if sum(not name.startswith("ZMQbg/") for name in processes.other_threads()) <= 1:
            return False
        time.sleep(pause)
    return True


def wait_for_turn(control: socket.socket, is_seeded: bool) -> socket.socket:
    """Return the socket for host tool calls, once in each process that becomes a kernel."""
    random_state, score = random.getstate(), ""
    with suppress(OSError):  # If the machine runs out of memory, Linux is to end this process first.
        score = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text("1000")
    calls = spare.wait_for_turn(control)
    with suppress(OSError):
        _OOM_SCORE.write_text(score)
    os.setpgid(0, 0)
    processes.die_with_parent()
    if is_seeded:
        random.setstate(random_state)
    else:
        random.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
    return calls
