"""The supervisor's hold on its kernel: running one request in it, and stopping that."""

from __future__ import annotations

import json
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._wire import messages
from ..._wire.messages import STOP_GRACE, Reply, Report, Request, Status, Stop, ToolCall, ToolResult
from ..._wire.parsing import Malformed
from ..._wire.text import printable
from .. import processes, sockets
from .launcher import Launcher

_TICK = 0.025
_SIGNAL_INTERVAL = 0.25  # one that arrives just before the code starts is lost, so they repeat
_MAX_SILENCE = 2.0  # in the middle of a message from the kernel

CallHost = Callable[[ToolCall], ToolResult | Stop]


class KernelProcess:
    """A running kernel. Requests go to its Jupyter shell socket, and its host tool calls come on a second one."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._calls = launcher.launch()
        self._calls.settimeout(_MAX_SILENCE)
        self._shell: Any = None

    def connect(self) -> None:
        """Apart from starting, so that our imports and the kernel's overlap."""
        import zmq

        self._shell = zmq.Context.instance().socket(zmq.DEALER)
        self._shell.reconnect_ivl = 2
        self._shell.connect(messages.JUPYTER_ADDRESS)
        self._poller = zmq.Poller()
        self._poller.register(self._shell, zmq.POLLIN)
        self._poller.register(self._calls.fileno(), zmq.POLLIN)

    def kill(self) -> None:
        """End the kernel and every process that its code has started."""
        self._launcher.kill()
        self._calls.close()
        if self._shell is not None:
            self._shell.close(linger=0)

    def run(self, request: Request, is_stopping: Callable[[], bool], call_host: CallHost) -> Reply:
        """Whatever goes wrong on the way, the request has stopped running when this returns."""
        try:
            return self._run(request, is_stopping, call_host)
        except Exception as error:
            self.kill()
            cause = printable(f"{type(error).__name__}: {error}")[:200]
            text = f"The kernel was stopped, because its supervisor lost touch with it ({cause})."
            return Reply("died", result=text, kernel_lost=True)

    def _run(self, request: Request, is_stopping: Callable[[], bool], call_host: CallHost) -> Reply:
        earlier = processes.running() - {self._launcher.pid}
        self._shell.send_multipart(_as_jupyter_message(request))
        deadline = time.monotonic() + request.timeout
        while not is_stopping():
            left = deadline - time.monotonic()
            report = self._receive(request, max(0, min(_TICK, left)))
            if isinstance(report, Reply):
                return replace(report, kernel_lost=False)
            if isinstance(report, ToolCall):
                paused = time.monotonic()
                self._answer(call_host(report) if report.id == request.id else Stop())
                deadline += time.monotonic() - paused
            elif death := self._launcher.death():
                self.kill()
                return Reply("died", result=f"The kernel {death}.", kernel_lost=True)
            elif left <= 0:
                return self._stop(request, "timeout", earlier)
        return self._stop(request, "stopped", earlier)

    def _stop(self, request: Request, status: Status, earlier: set[int]) -> Reply:
        """Interrupt the action, then kill whatever of it outlives the grace."""
        us, kernel = os.getpid(), self._launcher.pid
        started = signalled = time.monotonic()
        processes.send_signal(processes.descendants(us, earlier), signal.SIGINT)
        reply = None
        while reply is None and (now := time.monotonic()) < started + STOP_GRACE and not self._launcher.death():
            if now > signalled + _SIGNAL_INTERVAL:
                signalled = now
                if now > started + STOP_GRACE / 2:
                    processes.kill_descendants(us, earlier, but=kernel)
                processes.send_signal([kernel], signal.SIGINT)
            report = self._receive(request, _TICK)
            if isinstance(report, ToolCall):
                self._answer(Stop())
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

    def _answer(self, answer: ToolResult | Stop) -> None:
        with suppress(ConnectionError):
            sockets.send(self._calls, answer)


def _as_jupyter_message(request: Request) -> list[bytes]:
    """The frames are put together here, since importing jupyter_client would slow every start.

    They are unsigned, as the socket is in a private folder.
    """
    header = {"msg_id": str(request.id), "msg_type": messages.JUPYTER_MESSAGE_TYPE, "version": "5.3"}
    return [b"<IDS|MSG>", b"", json.dumps(header).encode(), b"{}", b"{}", b"{}", messages.pack(request)]
