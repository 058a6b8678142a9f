"""The supervisor's hold on its kernel: running one request in it, and stopping that."""

from __future__ import annotations

import json
import math
import os
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from ..._wire import messages
from ..._wire.messages import STOP_GRACE, Reply, Report, Request, Status, ToolCall, ToolResult
from ..._wire.parsing import Malformed
from ..._wire.text import printable
from .. import processes, sockets
from .launcher import Launcher

_TICK = 0.025
_SIGNAL_INTERVAL = 0.25  # one that arrives just before the code starts is lost, so they repeat
_MAX_SILENCE = 2.0  # in the middle of a message from the kernel


class Host(Protocol):
    """The host, as one request sees it."""

    def is_stopping(self) -> bool: ...

    def ask(self, call: ToolCall) -> None: ...

    def take_results(self) -> list[ToolResult]: ...


class Bell:
    """Lets another thread end the wait for the kernel, when a result has come for it."""

    def __init__(self) -> None:
        self.descriptor, self._writer = os.pipe()
        os.set_blocking(self._writer, False)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # It is ringing already.
            os.write(self._writer, b".")

    def silence(self) -> None:
        os.read(self.descriptor, 2**16)


class KernelProcess:
    """A running kernel. Requests go to its Jupyter shell socket, and its host tool calls come on a second one."""

    def __init__(self, launcher: Launcher, bell: Bell, from_standby: bool) -> None:
        self._bell = bell
        self._launcher = launcher
        self._calls = launcher.launch(from_standby)
        self._calls.settimeout(_MAX_SILENCE)
        self._shell: Any = None
        self._unanswered: set[int] = set()  # the numbers of the calls that the host has been asked

    def connect(self) -> None:
        """Apart from starting, so that our imports and the kernel's overlap."""
        import zmq

        self._shell = zmq.Context.instance().socket(zmq.DEALER)
        self._shell.reconnect_ivl = 2
        self._shell.connect(messages.JUPYTER_ADDRESS)
        self._poller = zmq.Poller()
        self._poller.register(self._shell, zmq.POLLIN)
        self._poller.register(self._calls.fileno(), zmq.POLLIN)
        self._poller.register(self._bell.descriptor, zmq.POLLIN)

    def hand_over(self, connection: socket.socket) -> None:
        """Give the kernel a socket, which its next request must take."""
        with connection, suppress(ConnectionError):
            socket.send_fds(self._calls, [b"s"], [connection.fileno()])

    def kill(self) -> None:
        """End the kernel and every process that its code has started."""
        self._launcher.kill()
        self._calls.close()
        if self._shell is not None:
            self._shell.close(linger=0)

    def run(self, request: Request, host: Host) -> Reply:
        """Whatever goes wrong on the way, the request has stopped running when this returns."""
        try:
            return self._run(request, host)
        except Exception as error:
            self.kill()
            cause = printable(f"{type(error).__name__}: {error}")[:200]
            text = f"The kernel was stopped, because its supervisor lost touch with it ({cause})."
            return Reply("died", result=text, kernel_lost=True)

    def _run(self, request: Request, host: Host) -> Reply:
        earlier = processes.running() - {self._launcher.pid}
        self._shell.send_multipart(_as_jupyter_message(request))
        left = request.timeout
        reply = None
        cpu: float | None = None  # the kernel's time at the last tick, if a call was open then
        while not host.is_stopping():
            for result in host.take_results():
                self._answer(result)
            if reply and not self._unanswered:  # A thread that the action has left behind still gets its result.
                return replace(reply, kernel_lost=False)
            began = time.monotonic()
            report = self._receive(request, _TICK if self._unanswered else max(0, min(_TICK, left)))
            if isinstance(report, Reply):
                reply = report
            elif report is None and (death := self._launcher.death()):
                self.kill()
                return Reply("died", result=f"The kernel {death}.", kernel_lost=True)
            elif report is None and left <= 0 and not reply:
                return self._stop(request, "timeout", earlier, None)
            if not self._unanswered:
                left, cpu = left - (time.monotonic() - began), None
            elif report is None and (kernel := processes.read(self._launcher.pid)):
                # Waiting for a call takes none of the action's time, but another thread may be computing meanwhile.
                left, cpu = left - min(kernel.cpu - (cpu or kernel.cpu), time.monotonic() - began), kernel.cpu
            if isinstance(report, ToolCall):
                if report.id == request.id:
                    self._unanswered.add(report.number)
                    host.ask(report)
                else:
                    self._cancel(report.number)
        return self._stop(request, "stopped", earlier, reply)

    def _stop(self, request: Request, status: Status, earlier: set[int], reply: Reply | None) -> Reply:
        """Interrupt the action, unless it has replied, then kill whatever of it outlives the grace."""
        for number in list(self._unanswered):
            self._cancel(number)
        us, kernel = os.getpid(), self._launcher.pid
        started = signalled = time.monotonic()
        processes.send_signal(processes.descendants(us, earlier), signal.SIGINT)
        while reply is None and (now := time.monotonic()) < started + STOP_GRACE and not self._launcher.death():
            if now > signalled + _SIGNAL_INTERVAL:
                signalled = now
                if now > started + STOP_GRACE / 2:
                    processes.kill_descendants(us, earlier, but=kernel)
                processes.send_signal([kernel], signal.SIGINT)
            report = self._receive(request, _TICK)
            if isinstance(report, ToolCall):
                self._cancel(report.number)
            elif isinstance(report, Reply):
                reply = report
        if status == "timeout" and reply and reply.status == "final" and reply.answered_at < started:
            # It answered in time, and then waited for something, as at the end of `with ThreadPoolExecutor()`.
            processes.kill_descendants(us, earlier, but=kernel)
            return replace(reply, kernel_lost=False)
        if reply is None or reply.kernel_lost:  # only a kill ends the threads that it could not
            self.kill()
            return Reply(status, kernel_lost=True)
        processes.kill_descendants(us, earlier, but=kernel)
        return Reply(status, split=reply.split, body=reply.body[: reply.split])  # with the figures shown so far

    def _receive(self, request: Request, timeout: float) -> Report | None:
        ready = dict(self._poller.poll(math.ceil(timeout * 1000)))
        if self._shell in ready:
            data = self._shell.recv_multipart()[-1]
        elif self._bell.descriptor in ready:
            self._bell.silence()
            return None
        elif ready:
            try:
                data = sockets.receive(self._calls)
            except ConnectionError:  # the kernel is dying, or the code closed its end
                self._poller.unregister(self._calls.fileno())
                return None
        else:
            return None
        report = messages.unpack_report(data, len(data))
        if isinstance(report, Reply) and report.id != request.id:
            raise Malformed("the reply is to another request")
        return report

    def _answer(self, result: ToolResult) -> None:
        self._unanswered.discard(result.number)
        with suppress(ConnectionError):
            sockets.send(self._calls, result)

    def _cancel(self, number: int) -> None:
        self._answer(ToolResult(number=number, is_cancelled=True))


def _as_jupyter_message(request: Request) -> list[bytes]:
    """The frames are put together here, since importing jupyter_client would slow every start.

    They are unsigned, as the socket is in a private folder.
    """
    header = {"msg_id": str(request.id), "msg_type": messages.JUPYTER_MESSAGE_TYPE, "version": "5.3"}
    return [b"<IDS|MSG>", b"", json.dumps(header).encode(), b"{}", b"{}", b"{}", messages.pack(request)]
