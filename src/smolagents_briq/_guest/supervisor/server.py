"""The supervisor's process. Each connection brings one request and takes one reply.

Its standard input is a socket. On briq that one listens, for relays. Locally the host holds its other
end and passes each connection over it; when that end closes, however the host ended, so does the sandbox.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..._wire import messages
from .. import processes
from . import files
from .jobs import Supervisor
from .operations import Operations

_HEADROOM_MB = 512  # beyond the code's own limit, for transfers and the installer


def main(mode: str, work: str, memory_mb: str = "0", max_processes: str = "0") -> None:
    home = Path.cwd()
    processes.become_supervisor()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
    processes.limit(int(memory_mb) and int(memory_mb) + _HEADROOM_MB, int(max_processes))
    supervisor = Supervisor(Operations(home, home / work, int(memory_mb)).perform)
    threading.Thread(target=supervisor.work, daemon=True).start()
    door = socket.socket(fileno=0)
    if mode == "listen":
        _serve(supervisor, iter(lambda: door.accept()[0], None))
    try:
        _serve(supervisor, _passed_connections(door))
    finally:
        try:
            if os.getpid() != 1:  # when process 1 goes, the namespaces take everything with them
                processes.kill_descendants(os.getpid())
                files.remove_tree(home)
        finally:
            os._exit(0)


def _passed_connections(door: socket.socket) -> Iterator[socket.socket]:
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(door, 1, 1)[1]:
            door.send(b"!")
            connection = socket.socket(fileno=descriptors[0])
            connection.setblocking(True)
            yield connection


def _serve(supervisor: Supervisor, connections: Iterator[socket.socket]) -> None:
    for connection in connections:
        thread = threading.Thread(target=_answer, args=(supervisor, connection), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the code has used up the cap on processes, and must still be heard from
            thread.run()


def _answer(supervisor: Supervisor, connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):  # the host may give up at any point
        messages.send(connection, supervisor.handle(messages.unpack_request(messages.receive(connection))))
