"""The one place that is told what happens to a sandbox. It passes that on as events and as spans."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .._backends.protocol import Sandbox
from .._telemetry import add_to_span, is_tracing, span
from .._wire.text import printable, redact
from .events import Event, EventQueue


class Recorder:
    """Records one sandbox's facts, with its secrets hidden. Any thread may use it."""

    def __init__(self, sandbox: Sandbox, secrets: list[str]) -> None:
        self.events = EventQueue()
        self._sandbox = sandbox
        self._secrets = secrets

    @property
    def is_observed(self) -> bool:
        return bool(self.events.callbacks) or is_tracing()

    def record(self, kind: str, **details: Any) -> None:
        """Record something that has just happened. The details must be ready for JSON."""
        if not self.is_observed:
            return
        details = {name: self._hide(value) for name, value in details.items()}
        add_to_span(kind, details)
        if self.events.callbacks:
            self.events.put(Event(kind, time.time(), self._sandbox.label, details))

    @contextmanager
    def recording(self, kind: str, **details: Any) -> Iterator[dict[str, Any]]:
        """Record the block when it ends, with its outcome and its length. It may add to the details."""
        started, outcome = time.monotonic(), "ok"
        try:
            yield details
        except BaseException as error:
            outcome = type(error).__name__ if isinstance(error, Exception) else "cancelled"
            raise
        finally:
            self.record(kind, **{"outcome": outcome, **details}, seconds=time.monotonic() - started)

    def span(self, name: str, **attributes: str) -> AbstractContextManager[None]:
        """A span around one phase or call. What is recorded inside it is added to it."""
        return span(name, lambda: self._sandbox.label, attributes)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return printable(redact(value, self._secrets))
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return value
