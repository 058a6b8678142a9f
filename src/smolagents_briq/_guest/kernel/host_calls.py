"""Calls from an action to the tools that stay on the host."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from ..._wire import exceptions
from ..._wire.messages import Command, ToolCall, ToolResult, unpack_command
from ..._wire.values.decoder import Decoder
from ..._wire.values.format import Allowance
from .. import sockets
from .answers import encode_for_host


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
        # Its one thread takes calls in turn, and no KeyboardInterrupt can cut it off mid-message.
        self._sender = ThreadPoolExecutor(1)
        self._sender.submit(threading.current_thread)  # started now, it is not taken for an action's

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
        answer = self._sender.submit(self._exchange, self._action, name, arguments).result()
        if not isinstance(answer, ToolResult):
            raise KeyboardInterrupt
        if answer.error:
            raise exceptions.rebuild(**answer.error)
        return Decoder(Allowance()).decode(answer.body)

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
