"""A guest process on this machine, from its start until nothing of it is left."""

from __future__ import annotations

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol

from ..._guest import processes
from ..._guest.trees import remove_tree
from ..._wire.text import DETAIL_CHARS
from .isolation.plan import Command

_EXIT_GRACE = 3.0


class Process(Protocol):
    """A `Popen`, or a fork of the template."""

    @property
    def pid(self) -> int: ...
    @property
    def returncode(self) -> int | None: ...
    @property
    def stderr(self) -> IO[bytes] | None: ...
    def wait(self, timeout: float) -> int: ...


def spawn(command: Command, stream: socket.socket) -> GuestProcess:
    """Run the command with `stream` as its standard input and output."""
    try:
        process = subprocess.Popen(
            command.argv,
            stdin=stream.fileno(),
            stdout=stream.fileno(),
            stderr=subprocess.PIPE,
            pass_fds=command.descriptors,
            cwd=command.folder or "/",
            env=command.variables,
            start_new_session=True,  # The terminal's Ctrl-C is for the host to pass on.
        )
    except BaseException:
        if command.folder:
            remove_tree(command.folder)
        raise
    return GuestProcess(process, command.folder)


class GuestProcess:
    """A guest that is expected to exit when the other end of its stream is closed. Every method blocks."""

    def __init__(self, process: Process, folder: Path | None) -> None:
        self.pid = process.pid
        self.folder = folder
        self._process = process

    def wait(self, timeout: float) -> int | None:
        """Its exit status, or None if it is still running after `timeout`."""
        with suppress(subprocess.TimeoutExpired):
            if self._process.returncode is None and self._process.wait(timeout) != 0:
                # It may have left processes behind. Later, its number could be that of a stranger's session.
                processes.kill_session(self._process.pid)
        return self._process.returncode

    def read_stderr(self) -> str:
        """The start of what it has written there so far."""
        assert self._process.stderr is not None
        try:
            os.set_blocking(self._process.stderr.fileno(), False)
            return (self._process.stderr.read(DETAIL_CHARS) or b"").decode(errors="replace").strip()
        except ValueError:  # `end` has closed it.
            return ""

    def outlast(self) -> None:
        """Discard its messages, so that it never waits to write one, and reap it when it ends."""
        assert self._process.stderr is not None
        while self._process.stderr.read(DETAIL_CHARS):
            pass
        self.end(2 * _EXIT_GRACE)

    def end(self, timeout: float) -> None:
        """Give it a moment to exit, kill what is left, and remove its folder. This can be repeated."""
        assert self._process.stderr is not None
        if not self._process.stderr.closed:
            if self.wait(min(_EXIT_GRACE, timeout / 2)) is None:
                processes.kill_session(self._process.pid)
                self._process.wait(timeout / 2)
            self._process.stderr.close()
        if self.folder:
            remove_tree(self.folder)
