"""Runs the supervisor behind a command, and cleans up after it however it ends.

The current folder is a temporary one that the boot has made for this sandbox alone.
"""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from . import processes
from .supervisor import server
from .supervisor.files import remove_tree

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main() -> None:
    root = Path.cwd()
    processes.become_supervisor()
    supervisor = os.fork()
    if not supervisor:
        server.main("stream", "work")
        return
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *details: processes.send_signal([supervisor], signal.SIGKILL))
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    processes.kill_descendants(os.getpid())
    remove_tree(root)
    if status:
        sys.exit(f"The supervisor {processes.describe_exit(status)}.")
