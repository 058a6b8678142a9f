"""The logger, and OpenTelemetry spans when its API is installed. Neither gets code, output or secrets."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

try:
    from opentelemetry import trace
except ImportError:
    _tracer = None
else:
    _tracer = trace.get_tracer("smolagents_briq")

logger = logging.getLogger("smolagents_briq")


@contextmanager
def span(name: str, sandbox: Any, **attributes: str) -> Iterator[None]:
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
            current.set_attribute("sandbox.id", sandbox.label)
