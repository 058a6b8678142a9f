"""The logger, and OpenTelemetry spans when its API is installed."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

try:
    from opentelemetry import trace
except ImportError:
    _tracer = None
else:
    _tracer = trace.get_tracer("smolagents_briq")

logger = logging.getLogger("smolagents_briq")

_CONTENT = ("code", "arguments")
_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"  # OpenTelemetry's switch for prompts


@contextmanager
def span(name: str, sandbox_id: Callable[[], str], attributes: dict[str, str]) -> Iterator[None]:
    """The sandbox's id is asked for at the end, since a create is what finds it out."""
    if _tracer is None:
        yield
        return
    # An exception's text may quote code or output, so only its type is recorded.
    with _tracer.start_as_current_span(
        f"smolagents_briq.{name}",
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield
        except BaseException as error:
            current.set_attribute("error.type", type(error).__name__)
            current.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            current.set_attribute("sandbox.id", sandbox_id())


def is_tracing() -> bool:
    return _tracer is not None and trace.get_current_span().is_recording()


def add_to_span(kind: str, details: dict[str, Any]) -> None:
    """Add an event to the current span, if there is one. Code and arguments go in only when asked for."""
    if not is_tracing():
        return
    wants_content = os.environ.get(_CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")
    attributes = {
        name: json.dumps(value) if isinstance(value, dict) else value
        for name, value in details.items()
        if value is not None and (wants_content or name not in _CONTENT)
    }
    trace.get_current_span().add_event(f"smolagents_briq.{kind}", attributes)
