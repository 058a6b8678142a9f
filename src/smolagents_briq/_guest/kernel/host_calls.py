"""Calls from an action to the tools that stay on the host."""

from __future__ import annotations

import _thread
import os
import queue
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from ..._wire import exceptions
from ..._wire.messages import Command, ToolCall, ToolResult, unpack_command
from ..._wire.values.decoder import Decoder
from ..._wire.values.format import Allowance
from .. import sockets
from .answers import encode_for_host
from .import_hooks import own_imports


class HostCalls:
    """Sends calls to the host one at a time, from any thread, and only while an action runs."""

    def __init__(self, supervisor: socket.socket) -> None:
        supervisor.set_inheritable(False)
        supervisor.setblocking(True)
        self.allowance = Allowance()
        self.max_calls = 0
        self._supervisor = supervisor
        self._pid = os.getpid()
        self._action: int | None = None
        self._calls = 0
        # One thread takes calls in turn, and no KeyboardInterrupt can cut it off mid-message. It is not a
        # `threading.Thread`, since code that joins every other thread would wait for it for ever.
        self._queue: queue.SimpleQueue[tuple[Future[Command], int | None, str, bytes]] = queue.SimpleQueue()
        _thread.start_new_thread(self._send_in_turn, ())

    @contextmanager
    def open_for(self, action: int) -> Iterator[None]:
        self._action, self._calls = action, 0
        try:
            yield
        finally:
            self._action = None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError(f"{name} runs on the host, which a child process cannot call. Use threads.")
        arguments = encode_for_host([list(args), kwargs], f"In the call of {name}, argument", self.allowance)
        outcome: Future[Command] = Future()
        self._queue.put((outcome, self._action, name, arguments))
        answer = outcome.result()
        if not isinstance(answer, ToolResult):
            raise KeyboardInterrupt
        with own_imports():
            if answer.error:
                raise exceptions.rebuild(**answer.error)
            return Decoder(Allowance()).decode(answer.body)

    def _send_in_turn(self) -> None:
        while True:
            self._settle(*self._queue.get())

    def _settle(self, outcome: Future[Command], action: int | None, name: str, arguments: bytes) -> None:
        try:
            outcome.set_result(self._exchange(action, name, arguments))
        except Exception as error:
            outcome.set_exception(error)

    def _exchange(self, action: int | None, name: str, arguments: bytes) -> Command:
        if action is None or action != self._action:
            raise RuntimeError(f"{name} runs on the host, which can be called only while an action runs.")
        if self._calls >= self.max_calls:
            raise RuntimeError(
                f"An action may call host tools {self.max_calls:,} times (host_tool_calls). "
                "Go on in the next action."
            )
        self._calls += 1
        sockets.send(self._supervisor, ToolCall(name, id=action, body=arguments))
        return unpack_command(sockets.receive(self._supervisor))
