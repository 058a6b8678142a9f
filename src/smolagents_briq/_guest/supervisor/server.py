"""The supervisor's process, which takes commands from one of the two transports.

With `stream`, they come on its standard input and the reports go to its standard output. When the input ends,
however the host ended, so does the sandbox. With `listen`, its standard input is a listening socket, on which
each of briq's relays brings one command and takes one report.
"""

from __future__ import annotations

import json
import os
import queue
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ..._wire import framing
from ..._wire.messages import Command, Reply, Report, pack, unpack_command
from .. import processes, sockets
from ..metering import Meter
from ..script_file import ScriptFile
from .folders import Folders
from .jobs import Job, Supervisor
from .memory import MemoryWatch
from .operations import Operations
from .options import Options

_HEADROOM_MB = 512  # beyond the code's own limit, for transfers and the installer
_FRESH_SECONDS = 0.02  # A count that is this recent will do, so quick actions do not pay for one each.


class MeteredSupervisor(Supervisor):
    """Adds the sandbox's usage to each report."""

    def __init__(self, perform: Callable[[Job], Reply]) -> None:
        super().__init__(perform)
        self._meter = Meter(os.getpid())
        threading.Thread(target=self._meter.run, daemon=True).start()

    def handle(self, command: Command, is_superseded: Callable[[], bool] = lambda: False) -> Report:
        with self._meter.attending():
            report = super().handle(command, is_superseded)
        self._meter.count(unless_within=_FRESH_SECONDS)
        return replace(report, cpu_ms=round(self._meter.cpu_seconds * 1000), peak_bytes=self._meter.peak_bytes)


def main(mode: str, work: str, options_json: str) -> None:
    options = Options(**json.loads(options_json))
    processes.become_supervisor()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 receives only the signals that it handles
    processes.limit(options.memory_mb + _HEADROOM_MB if options.memory_mb else 0, options.max_processes)
    memory = MemoryWatch(options.memory_mb, options.total_memory_mb)
    memory.start()
    try:
        folders = Folders(Path.cwd(), work, options)
    except OSError as error:
        sys.exit(str(error))
    os.chdir(folders.state)
    operations = Operations(folders, memory)
    supervisor = (MeteredSupervisor if options.reports_usage else Supervisor)(operations.perform)
    threading.Thread(target=supervisor.work, daemon=True).start()
    if mode == "listen":
        _serve_relays(supervisor, socket.socket(fileno=0))
    try:
        _serve_stream(supervisor, options.silence_seconds or None)
    finally:
        try:
            operations.transfers.abandon()  # The working folder may outlive the sandbox.
            ScriptFile(folders.state).remove()
            folders.unlink_mounts()
            if sys.platform != "linux":  # Only on Linux can our parent adopt and end the processes that we leave.
                processes.kill_descendants(os.getpid())
        finally:
            os._exit(0)


def _serve_stream(supervisor: Supervisor, silence_seconds: float | None) -> None:
    """No thread is started from here on, so the host is heard even if the code has used up the process cap."""
    output = open(os.dup(1), "wb")  # noqa: SIM115 (it stays open for life)
    os.dup2(2, 1)  # a stray print must not get into the stream
    inbox: queue.SimpleQueue[tuple[int, bytearray]] = queue.SimpleQueue()
    threading.Thread(target=_answer_stream, args=(supervisor, inbox, output), daemon=True).start()
    reader = framing.FrameReader()
    while select.select([0], [], [], silence_seconds)[0] and (data := os.read(0, 2**18)):
        for number, command in reader.feed(data):
            if number:  # Otherwise it only keeps the stream alive.
                inbox.put((number, command))
                supervisor.wake()


def _answer_stream(
    supervisor: Supervisor, inbox: queue.SimpleQueue[tuple[int, bytearray]], output: BinaryIO
) -> None:
    def answer(number: int, data: bytearray) -> None:
        # A newer command means that the host has given up waiting for the answer to this one.
        report = supervisor.handle(unpack_command(data), is_superseded=lambda: not inbox.empty())
        output.writelines(framing.frames(number, pack(report)))

    with suppress(ConnectionError):
        output.write(framing.GREETING)
        while True:
            output.flush()
            answer(*inbox.get())


def _serve_relays(supervisor: Supervisor, listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=_answer_relay, args=(supervisor, connection), daemon=True).start()


def _answer_relay(supervisor: Supervisor, connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):  # the host may give up at any point
        sockets.send(connection, supervisor.handle(unpack_command(sockets.receive(connection))))
