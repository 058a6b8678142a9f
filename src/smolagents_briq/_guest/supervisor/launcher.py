"""Starting and ending kernel processes."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from .. import processes
from ..install.environment import SHARED_PACKAGES, Environment
from ..script_file import ScriptFile
from .memory import MemoryWatch

_ENTRY = str(Path(__file__).parent.with_name("__main__.py"))


class Launcher:
    """Keeps one kernel process at a time. Each leaves a spare behind, which is the next one if it still can be."""

    # In a fork of a template, the process id and the control socket of the spare that was forked with it.
    inherited: ClassVar[tuple[int, socket.socket] | None] = None

    def __init__(self, environment: Environment, work: Path, output: int, memory: MemoryWatch) -> None:
        self.pid = 0
        self.is_from_standby = False
        self._environment = environment
        self._work = work
        self._output = output
        self._memory = memory
        self._status: int | None = None
        self._spare = 0
        self._control: socket.socket | None = None
        self._packages_changed_at = 0
        # The template has imported its modules without the packages that the host has installed since.
        if self.inherited and not os.path.exists(os.environ.get(SHARED_PACKAGES, "")):
            self._spare, self._control = self.inherited
            self._packages_changed_at = environment.changed_at()
            with suppress(ConnectionError):  # It has died, which `launch` will find.
                socket.send_fds(self._control, [b"o"], [output])

    def launch(self, from_standby: bool) -> socket.socket:
        """Replace the kernel, and return the socket on which the new one calls host tools."""
        self.kill()
        ours, theirs = socket.socketpair()
        with theirs:
            self.is_from_standby = from_standby and self._wake_standby(theirs)
            if not self.is_from_standby:
                if not self._wake_spare(theirs):
                    self._start_interpreter(theirs)
                self._spare = 0
        self._status = None
        return ours

    def death(self) -> str | None:
        """How the kernel ended, if it has. This also reaps the orphans that we inherit."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self.pid:
                    self._status = os.waitstatus_to_exitcode(child[1])
                elif child[0] == self._find_spare():
                    self._spare = 0
        return None if self._status is None else self._memory.describe_exit(self.pid, self._status)

    def kill(self) -> None:
        """End the kernel and every process that its code has started."""
        processes.kill_descendants(os.getpid(), spared=[self._find_spare(), self._memory.standby.pid])
        if self.pid and self._status is None:
            processes.send_signal([self.pid], signal.SIGKILL)  # it may be a zombie whose threads still run
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.death()
        ScriptFile(self._environment.state).remove()

    def _find_spare(self) -> int:
        """The spare's process id, or 0 if there is none."""
        if self._control:
            with suppress(OSError, ValueError):
                self._spare = int(self._control.recv(16, socket.MSG_DONTWAIT))
        return self._spare

    def _wake_standby(self, calls: socket.socket) -> bool:
        if pid := self._memory.standby.wake(calls):
            self.pid = pid
            processes.send_signal([pid], signal.SIGCONT)  # the code may have stopped it
        return bool(pid)

    def _wake_spare(self, calls: socket.socket) -> bool:
        # After an install, the modules that the spare has imported may be out of date.
        if not (self._control and self._spare) or self._packages_changed_at != self._environment.changed_at():
            return False
        try:
            socket.send_fds(self._control, [b"k"], [calls.fileno()])
        except ConnectionError:
            return False
        self.pid = self._spare
        processes.send_signal([self.pid], signal.SIGCONT)  # the code may have stopped it
        return True

    def _start_interpreter(self, calls: socket.socket) -> None:
        processes.kill_descendants(os.getpid())
        if self._control:
            self._control.close()
        self._packages_changed_at = self._environment.changed_at()
        self._control, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"k"], [calls.fileno()])
            arguments = ["kernel.app", str(self._work), str(theirs.fileno()), str(self._memory.memory_mb)]
            self._process = subprocess.Popen(  # kept, since a dropped Popen reaps its process by itself
                [self._environment.python, _ENTRY, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=self._environment.variables,
            )
        self.pid = self._process.pid
