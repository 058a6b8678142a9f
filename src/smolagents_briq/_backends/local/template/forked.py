"""The host's hold on a fork of the template, which is not its own child."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from ..process import GuestProcess


class CannotFork(Exception):
    """The sandbox has to be started cold. The text says why."""


class ForkedProcess:
    """As much of a `Popen` as `GuestProcess` needs. Over `link` comes the process's id, and later its status."""

    def __init__(self) -> None:
        self.pid = 0
        self.returncode: int | None = None
        self.link, self._other_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reader, self._writer = os.pipe()
        self.stderr = open(reader, "rb")  # noqa: SIM115 (it lasts as long as the process)

    @contextmanager
    def other_ends(self) -> Iterator[tuple[int, int]]:
        """The fork's ends of the link and of its standard error, which are closed here after the block."""
        with self._other_link, open(self._writer, "wb"):
            yield self._other_link.fileno(), self._writer

    def read_id(self) -> bool:
        """Whether the fork has isolated itself. Otherwise it has ended, and has not touched its stream."""
        message = self.link.recv(64)
        self.pid = int(message) if message.isdigit() else 0
        return bool(self.pid)

    def wait(self, timeout: float) -> int:
        if self.returncode is None:
            poller = select.poll()
            poller.register(self.link, select.POLLHUP)  # It is closed as the process exits.
            if not poller.poll(timeout * 1000):
                raise subprocess.TimeoutExpired("the sandbox", timeout)
            status = self.link.recv(64, socket.MSG_PEEK)  # Another thread may be waiting too.
            self.returncode = int(status.removeprefix(b"exit ")) if status else -signal.SIGKILL
        return self.returncode

    def close(self) -> None:
        self.link.close()
        self.stderr.close()


class ForkedGuest(GuestProcess):
    """A guest whose process has a link to close."""

    def __init__(self, process: ForkedProcess) -> None:
        super().__init__(process, None)
        self._link = process.link

    def end(self, timeout: float) -> None:
        super().end(timeout)
        self._link.close()
