"""A guest process on this machine, from its start until nothing of it is left."""

from __future__ import annotations

import os
import socket
import subprocess
from contextlib import ExitStack, suppress

from ..._guest import processes
from ..._guest.trees import remove_tree
from ..._wire.text import DETAIL_CHARS
from .isolation.plan import Isolation, Plan

_EXIT_GRACE = 3.0


class GuestProcess:
    """Runs a plan under an isolation, with `stream` as its standard input and output. Every method blocks.

    The guest is expected to exit when the other end of `stream` is closed.
    """

    def __init__(self, isolation: Isolation, plan: Plan, stream: socket.socket) -> None:
        with ExitStack() as files:
            command = isolation.command(plan, files)
            self.folder = command.folder
            try:
                self._process = subprocess.Popen(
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
                self._remove_folder()
                raise
        self.pid = self._process.pid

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

    def end(self, timeout: float) -> None:
        """Give it a moment to exit, kill what is left, and remove its folder. This can be repeated."""
        assert self._process.stderr is not None
        if not self._process.stderr.closed:
            if self.wait(min(_EXIT_GRACE, timeout / 2)) is None:
                processes.kill_session(self._process.pid)
                self._process.wait(timeout / 2)
            self._process.stderr.close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self.folder:
            remove_tree(self.folder)
