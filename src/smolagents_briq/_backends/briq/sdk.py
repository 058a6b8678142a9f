"""The part of the `briq-cloud` SDK that we use, and what its errors mean for a retry."""

from __future__ import annotations

import importlib
import random
import time
from collections.abc import Sequence
from typing import Any, Protocol

from ..._errors import SetupError

_ATTEMPTS = 8
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 1.6
_OR_LOCAL = "To run on this machine with no account, pass backend=LocalBackend()."


class ExecResult(Protocol):
    stdout: str
    stderr: str
    exit_code: int | None


class RemoteSandbox(Protocol):
    id: str

    def exec(self, command: Sequence[str], *, stdin: str | None, timeout: float) -> ExecResult: ...
    def write_file(self, path: str, data: bytes) -> None: ...
    def refresh(self) -> Any: ...
    def destroy(self) -> None: ...


class Client(Protocol):
    def create_sandbox(self, **options: Any) -> Any: ...
    def sandbox(self, id: str) -> Any: ...
    def close(self) -> None: ...


def make_client() -> Client:
    try:
        client: Client = importlib.import_module("briq_cloud").Briq()
    except ImportError:
        raise SetupError(
            f"The briq SDK is missing. Install the extra smolagents-briq[briq], or briq-cloud itself. {_OR_LOCAL}"
        ) from None
    except Exception as error:
        if code_of(error) != "auth":
            raise
        raise SetupError(f"There is no usable briq key. Set BRIQ_API_KEY, or pass client=. {_OR_LOCAL}") from None
    return client


def code_of(error: Exception) -> str | None:
    """A `BriqError`'s code. An injected client means that we may never have imported the class."""
    code = getattr(error, "code", None)
    return code if isinstance(code, str) else None


def was_refused(error: Exception) -> bool:
    """Whether the request may go again as it is."""
    return code_of(error) == "unavailable" or getattr(error, "status", None) == 429


def was_lost(error: Exception) -> bool:
    return code_of(error) in ("outcome_unknown", "provider", "aborted") and not was_refused(error)


class Backoff:
    """Bounded retries of one request."""

    def __init__(self, patience: float) -> None:
        self._deadline = time.monotonic() + patience
        self._attempts = 0

    def delay_after(self, error: Exception) -> float | None:
        """How long to wait before the next attempt, or None to give up."""
        delay: float = min(_FIRST_DELAY * 2 ** min(self._attempts, _ATTEMPTS), _LONGEST_DELAY) * random.uniform(
            0.75, 1
        )
        delay += getattr(error, "retry_after", None) or 0
        # A create that briq says is still running is worth the whole deadline: it is making a sandbox.
        is_creating = getattr(error, "api_code", None) == "idempotency_in_progress"
        self._attempts += 1
        has_time = time.monotonic() + delay < self._deadline
        return delay if has_time and (is_creating or self._attempts < _ATTEMPTS) else None
