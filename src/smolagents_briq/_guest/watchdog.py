"""Runs the supervisor where no isolation will clean up after it, and does that however it ends.

The current folder is a temporary one that was made for this sandbox alone.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from .._wire.framing import FAREWELL
from . import processes
from .supervisor import server
from .trees import remove_tree

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_KILL_SECONDS = 10.0


def main(*arguments: str) -> None:
    root = Path.cwd()
    processes.become_supervisor()
    supervisor = os.fork()
    if not supervisor:
        server.main(*arguments)
        return
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *details: processes.send_signal([supervisor], signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _end_descendants()
    try:
        remove_tree(root)
    except OSError as error:
        sys.exit(f"{root} could not be removed: {error}")
    with suppress(ConnectionError):  # The host may have gone.
        os.write(1, FAREWELL)
    if status:
        sys.exit(f"The supervisor {processes.describe_exit(status)}.")


def _end_descendants() -> None:
    """One search can miss the child of a process that is just dying. Only having no child at all is proof."""
    deadline = time.monotonic() + _KILL_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            processes.kill_descendants(os.getpid())
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.005)
