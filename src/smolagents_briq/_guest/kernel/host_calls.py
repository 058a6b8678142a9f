"""Calls from an action to the tools that stay on the host."""

from __future__ import annotations

import _thread
import itertools
import queue
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from ..._wire import exceptions
from ..._wire.messages import ToolCall, ToolResult, unpack_command
from ..._wire.values.decoder import Decoder
from ..._wire.values.format import Allowance
from .. import sockets
from .answers import encode_for_host
from .import_hooks import own_imports
from .spare import is_kernel


class HostCalls:
    """Sends calls to the host from any thread, a limited number at a time, and only while an action runs.

    Each call that is under way has a courier: a thread that no KeyboardInterrupt can cut off mid-message. A courier
    sends one call and then receives one result, which may be that of another's call.
    """

    def __init__(self, supervisor: socket.socket) -> None:
        self.allowance = Allowance()
        self.max_calls = 0
        self._concurrency = 1
        self._action: int | None = None
        self._calls = 0
        self._numbers = itertools.count(1)
        self.connect(supervisor)

    def connect(self, supervisor: socket.socket) -> None:
        """Start afresh, as a fork that becomes the kernel must."""
        supervisor.set_inheritable(False)
        supervisor.setblocking(True)
        self.supervisor = supervisor
        self._queue: queue.SimpleQueue[tuple[Future[ToolResult], int | None, str, bytes]] = queue.SimpleQueue()
        self._sent: dict[int, Future[ToolResult]] = {}
        self._sending, self._receiving, self._hiring = (_thread.allocate_lock() for _ in range(3))
        self._couriers = 0
        self._add_courier()  # now, since the code may use up the cap on threads

    @contextmanager
    def open_for(self, action: int, concurrency: int) -> Iterator[None]:
        self._action, self._calls, self._concurrency = action, 0, concurrency
        try:
            yield
        finally:
            self._action = None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not is_kernel():
            raise RuntimeError(f"{name} runs on the host, which a child process cannot call. Use threads.")
        arguments = encode_for_host([list(args), kwargs], f"In the call of {name}, argument", self.allowance)
        outcome: Future[ToolResult] = Future()
        self._queue.put((outcome, self._action, name, arguments))
        with suppress(RuntimeError):  # No more threads can be started, so the call waits for a courier.
            self._add_courier()
        result = outcome.result()
        if result.is_cancelled:
            raise KeyboardInterrupt
        with own_imports():
            if result.error:
                raise exceptions.rebuild(**result.error)
            return Decoder(Allowance()).decode(result.body)

    def _add_courier(self) -> None:
        with self._hiring:
            if self._couriers < self._concurrency:
                self._couriers += 1  # Counted first, so that an interrupt can leave too few but never too many.
                # It is not a `threading.Thread`, since code that joins every other thread would wait for ever.
                _thread.start_new_thread(self._carry_calls, ())

    def _carry_calls(self) -> None:
        while True:
            self._carry(*self._queue.get())

    def _carry(self, outcome: Future[ToolResult], action: int | None, name: str, arguments: bytes) -> None:
        try:
            with self._sending:
                self._send(outcome, action, name, arguments)
        except Exception as error:
            outcome.set_exception(error)
            return
        try:
            with self._receiving:
                result = unpack_command(sockets.receive(self.supervisor))
            assert isinstance(result, ToolResult)
            self._sent.pop(result.number).set_result(result)
        except Exception as error:  # The connection is broken, so no call that is under way will get its result.
            while self._sent:
                self._sent.popitem()[1].set_exception(error)

    def _send(self, outcome: Future[ToolResult], action: int | None, name: str, arguments: bytes) -> None:
        if action is None or action != self._action:
            raise RuntimeError(f"{name} runs on the host, which can be called only while an action runs.")
        if self._calls >= self.max_calls:
            raise RuntimeError(
                f"An action may call host tools {self.max_calls:,} times (host_tool_calls). "
                "Go on in the next action."
            )
        self._calls += 1
        number = next(self._numbers)
        self._sent[number] = outcome
        try:
            sockets.send(self.supervisor, ToolCall(name, number, id=action, body=arguments))
        except Exception:
            del self._sent[number]
            raise
