"""A running command, with its standard input and output behind a socket."""

from __future__ import annotations

import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

import psutil

from ..._concurrency.forks import close_in_forked_children
from ..._wire.framing import FAREWELL

_CHUNK_BYTES = 2**18
_KEPT_BYTES = 2**16  # of the end of each of its outputs
_TERMINATE_GRACE = 2.0
_TICK = 0.05
_DRAIN_SECONDS = 0.2  # a process that the command leaves behind, such as ssh's master, may keep a pipe open


class CommandProcess:
    """Runs a command, and copies between its pipes and `connection`, which the caller is to close.

    The copying is done by threads, because Windows can neither give a child a socket nor poll a pipe.
    Raises `OSError` if the command cannot be run.
    """

    def __init__(self, argv: list[str], variables: Mapping[str, str]) -> None:
        self.connection, self._inner = socket.socketpair()
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=variables,
                # Ctrl-C is for the host to pass on. These are the POSIX and the Windows way to keep it away.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError:
            self.connection.close()
            self._inner.close()
            raise
        self._stderr = self._last_output = b""
        assert self._process.stdin is not None
        close_in_forked_children(self._process.stdin)  # A copy would keep the sandbox alive after its owner.
        self._threads = [
            threading.Thread(target=copy, args=[pipe], name="smolagents-briq", daemon=True)
            for copy, pipe in (
                (self._copy_input, self._process.stdin),
                (self._copy_output, self._process.stdout),
                (self._keep_stderr, self._process.stderr),
            )
        ]
        for thread in self._threads:
            thread.start()

    def wait(self, timeout: float) -> int | None:
        """Return the exit status, or None if it is still running after that long."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode

    def wait_for_farewell(self, timeout: float) -> bool:
        """Whether the guest says that it has cleaned up, in that time and before the command ends."""
        deadline = time.monotonic() + timeout
        while FAREWELL not in self._last_output and time.monotonic() < deadline:
            if self.wait(_TICK) is not None:
                self._threads[1].join(min(_TERMINATE_GRACE, timeout))  # Its last output may still be in the pipe.
                break
        return FAREWELL in self._last_output

    def read_stderr(self) -> str:
        """The end of what it has written there."""
        self._threads[-1].join(_DRAIN_SECONDS)
        return self._stderr.decode(errors="replace")

    def terminate(self, timeout: float) -> None:
        """End it and its children, unless it has exited. What lingers is killed. Raises `TimeoutExpired`."""
        if self._process.poll() is not None:
            return
        family = self._family()
        for member in family:
            with suppress(psutil.Error):
                member.terminate()
        _, lingering = psutil.wait_procs(family, min(_TERMINATE_GRACE, timeout / 2))
        for member in lingering:
            with suppress(psutil.Error):
                member.kill()
        self._process.wait(timeout / 2)

    def close(self) -> None:
        """Let the copying finish, once the command has exited and `connection` is closed."""
        for thread in self._threads:
            thread.join(_DRAIN_SECONDS)
        self._inner.close()

    def _family(self) -> list[psutil.Process]:
        try:
            command = psutil.Process(self._process.pid)
            return [command, *command.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _copy_input(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while data := memoryview(self._inner.recv(_CHUNK_BYTES)):
                while data:
                    data = data[pipe.write(data) :]

    def _copy_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(_CHUNK_BYTES):
                self._last_output = (self._last_output + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
                with suppress(OSError):  # after the host has hung up, reading on lets the command finish
                    self._inner.sendall(data)
        with suppress(OSError):
            self._inner.shutdown(socket.SHUT_RDWR)

    def _keep_stderr(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(_KEPT_BYTES):
                self._stderr = (self._stderr + data)[-_KEPT_BYTES:]
