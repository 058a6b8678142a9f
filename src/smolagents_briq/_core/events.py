"""Events, and their delivery to the user's callback."""

from __future__ import annotations

import contextvars
import inspect
import queue
from collections.abc import Awaitable, Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import anyio.from_thread
import anyio.lowlevel

from .._concurrency.threads import start_thread
from .._telemetry import logger

_MAX_BACKLOG = 100_000  # The code decides how many connections there are, so a slow callback needs a bound.
_delivering: contextvars.ContextVar[EventQueue | None] = contextvars.ContextVar("delivering", default=None)


@dataclass(frozen=True)
class Event:
    """Something that a sandbox did, or that was done to it, as the host saw it."""

    kind: str
    """One of `state`, `action`, `tool`, `connection`, `transfer` and `install`."""
    time: float
    """When it ended, in seconds since the epoch."""
    sandbox_id: str
    details: dict[str, Any]
    """What depends on the kind. `json.dumps` takes it as it is."""


OnEvent = Callable[[Event], object]


def check_callback(callback: OnEvent | None) -> OnEvent | None:
    if callback is not None and not callable(callback):
        raise TypeError(f"on_event must be a function or None, not {callback!r}")
    return callback


class EventQueue:
    """Hands events to callbacks in order, in a thread of its own, so that no callback can hold up a run.

    An async callback runs on the event loop that opened the queue, while that thread waits for it.
    """

    def __init__(self) -> None:
        self.callbacks: list[OnEvent] = []
        self.delivery: futures.Future[None] | None = None  # from `open` on; done after the last event
        self._backlog: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._has_failed = False
        self._has_dropped = False

    @property
    def is_called_by_callback(self) -> bool:
        return _delivering.get() is self

    def subscribe(self, callback: OnEvent | None) -> None:
        """Add a user's `on_event`, before `open`."""
        if callback is not None and callback not in self.callbacks:
            self.callbacks.append(callback)

    def open(self) -> None:
        if self.callbacks:
            self.delivery = start_thread(self._deliver, anyio.lowlevel.current_token())

    def put(self, event: Event) -> None:
        """Any thread may call this."""
        if event.kind != "connection" or self._backlog.qsize() < _MAX_BACKLOG:
            self._backlog.put(event)
            return
        if not self._has_dropped:
            logger.error("Sandbox %s: on_event is too far behind to be told of each connection", event.sandbox_id)
        self._has_dropped = True

    def close(self, seconds: float) -> None:
        """Block for up to that long while the backlog is delivered. What is left of it still follows."""
        self._backlog.put(None)
        if self.delivery and seconds and not futures.wait([self.delivery], seconds).done:
            logger.warning("on_event is slow, and is still being given the events of a closed executor")

    def _deliver(self, token: anyio.lowlevel.EventLoopToken) -> None:
        _delivering.set(self)
        while event := self._backlog.get():
            for callback in self.callbacks:
                try:
                    if inspect.isawaitable(result := callback(event)):
                        anyio.from_thread.run(_await, result, token=token)
                except BaseException:  # Nothing signals this thread, so even SystemExit is the callback's own.
                    if not self._has_failed:
                        logger.exception("Sandbox %s: on_event failed", event.sandbox_id)
                    self._has_failed = True


async def _await(awaitable: Awaitable[object]) -> None:
    await awaitable
