"""The supervisor's hold on its kernel: starting it, running one request in it, and stopping that."""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._wire import messages
from ..._wire.messages import STOP_GRACE, Reply, Request, Status
from .. import processes
from ..install.environment import Environment

MESSAGE_TYPE = "briq_request"
_TICK = 0.025
_SIGNAL_INTERVAL = 0.25  # one that arrives just before the code starts is lost, so they repeat
_STOPPING = Request("stop")  # in place of a host tool's result

CallHost = Callable[[Reply], Request | None]


class KernelProcess:
    def __init__(self, environment: Environment, work: Path, output: int, memory_mb: int) -> None:
        self._calls, theirs = socket.socketpair()
        self._calls.settimeout(10)
        with theirs:
            entry = str(Path(__file__).parent.with_name("__main__.py"))
            self._process = subprocess.Popen(
                [environment.python, entry, "kernel.app", str(work), str(theirs.fileno()), str(memory_mb)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**environment.variables, "JPY_PARENT_PID": str(os.getpid())},
            )
        self._shell: Any = None

    def connect(self) -> None:
        """Apart from starting, so that our imports and the kernel's overlap."""
        import zmq
        from jupyter_client.session import Session

        self._session = Session(key=b"")  # the socket is in a private folder
        self._shell = zmq.Context.instance().socket(zmq.DEALER)
        self._shell.reconnect_ivl = 5
        self._shell.connect("ipc://kernel-1")
        self._poller = zmq.Poller()
        self._poller.register(self._shell, zmq.POLLIN)
        self._poller.register(self._calls.fileno(), zmq.POLLIN)

    def death(self) -> str | None:
        """How the kernel ended, if it has. This also reaps the orphans that we inherit."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(child[1])
        status = self._process.returncode
        return None if status is None else processes.describe_exit(status)

    def kill(self) -> None:
        """End the kernel and every process that its code has started."""
        processes.kill_descendants(os.getpid())
        self._process.kill()
        self._process.wait()
        self._calls.close()
        if self._shell is not None:
            self._shell.close(linger=0)

    def run(self, request: Request, is_stopping: Callable[[], bool], call_host: CallHost) -> Reply:
        earlier = processes.running() - {self._process.pid}
        self._session.send(self._shell, MESSAGE_TYPE, {}, buffers=[messages.pack(request)])
        deadline = time.monotonic() + request.timeout
        while not is_stopping():
            left = deadline - time.monotonic()
            reply = self._receive(max(0, min(_TICK, left)))
            if reply is None:
                if death := self.death():
                    self.kill()
                    return Reply("died", result=f"The kernel {death}.", kernel_lost=True)
                if left <= 0:
                    return self._stop("timeout", earlier)
            elif reply.status == "calling":
                paused = time.monotonic()
                self._answer((reply.id == request.id and call_host(reply)) or _STOPPING)
                deadline += time.monotonic() - paused
            else:
                return replace(reply, kernel_lost=False)
        return self._stop("stopped", earlier)

    def _stop(self, status: Status, earlier: set[int]) -> Reply:
        """Interrupt the action, then kill whatever of it outlives the grace."""
        us, kernel = os.getpid(), self._process.pid
        started = signalled = time.monotonic()
        processes.send_signal(processes.descendants(us, earlier), signal.SIGINT)
        reply = None
        while reply is None and (now := time.monotonic()) < started + STOP_GRACE and not self.death():
            if now > signalled + _SIGNAL_INTERVAL:
                signalled = now
                if now > started + STOP_GRACE / 2:
                    processes.kill_descendants(us, earlier, but=kernel)
                processes.send_signal([kernel], signal.SIGINT)
            reply = self._receive(_TICK)
            if reply and reply.status == "calling":
                self._answer(_STOPPING)
                reply = None
        if reply is None or reply.kernel_lost:  # only a kill ends the threads that it could not
            self.kill()
            return Reply(status, kernel_lost=True)
        processes.kill_descendants(us, earlier, but=kernel)
        return Reply(status)

    def _receive(self, timeout: float) -> Reply | None:
        ready = dict(self._poller.poll(math.ceil(timeout * 1000)))
        if self._shell in ready:
            data = self._session.recv(self._shell)[1]["buffers"][0].tobytes()
        elif ready:
            try:
                data = messages.receive(self._calls)
            except OSError:  # the kernel is dying, or the code closed its end
                self._poller.unregister(self._calls.fileno())
                return None
        else:
            return None
        return messages.unpack_reply(data, len(data))

    def _answer(self, answer: Request) -> None:
        with suppress(OSError):
            messages.send(self._calls, answer)
