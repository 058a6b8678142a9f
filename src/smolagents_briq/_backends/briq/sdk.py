"""The part of the `briq-cloud` SDK that we use, and what its errors mean for a retry."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, Protocol

from ..._errors import SetupError

_OR_LOCAL = "To run on this machine with no account, pass backend=LocalBackend(isolation='auto')."


class ExecResult(Protocol):
    """What a command printed. `exit_code` is None if it timed out."""

    stdout: str
    stderr: str
    exit_code: int | None


class SdkSandbox(Protocol):
    """The SDK's `Sandbox`. Every method blocks."""

    id: str
    info: Any  # its status, as last fetched

    def exec(self, command: Sequence[str], *, stdin: str | None, timeout: float) -> ExecResult: ...
    def write_file(self, path: str, data: bytes) -> None: ...
    def refresh(self) -> Any: ...
    def destroy(self) -> None: ...


class Client(Protocol):
    """The SDK's sync `Briq`."""

    def create_sandbox(self, **options: Any) -> Any: ...
    def sandbox(self, id: str) -> Any: ...
    def close(self) -> None: ...


def make_client() -> Client:
    """A client for the key in the environment. Raises `SetupError` if that or the SDK is missing."""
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


def code_of(error: BaseException | None) -> str | None:
    """A `BriqError`'s code. With a borrowed client we may never have imported that class."""
    code = getattr(error, "code", None)
    return code if isinstance(code, str) else None


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status, if briq or a proxy answered."""
    status = getattr(error, "status", None)
    return status if isinstance(status, int) else None


def retry_after(error: BaseException | None) -> float:
    """The seconds that a rate limit asks us to wait, or 0."""
    return getattr(error, "retry_after", None) or 0


def was_refused(error: Exception) -> bool:
    """Whether briq could not take the request for now, so that it may go again as it is."""
    if code_of(error) == "provider":
        return status_of(error) in (408, 409)
    return code_of(error) == "unavailable" or status_of(error) == 429


def was_lost(error: Exception) -> bool:
    """Whether the request may or may not have been applied."""
    if code_of(error) == "provider":  # an unreadable success, unless the status is a redirect or a refusal
        return (status_of(error) or 0) < 300
    return code_of(error) in ("outcome_unknown", "aborted") and not was_refused(error)


def is_temporary(error: Exception) -> bool:
    """Whether a request that is safe to repeat is worth repeating."""
    return was_refused(error) or was_lost(error)


def remedy_for(error: Exception) -> str:
    """What the user can do about a refusal, if briq's own words do not say."""
    if code_of(error) == "auth":
        return (
            "The key is wrong, revoked, or not allowed to do this. Check BRIQ_API_KEY, or the key of your client=, "
            "in briq's dashboard."
        )
    if code_of(error) != "quota":
        return ""
    if status_of(error) == 429:
        return "The key is over its plan's rate limit. Run fewer sandboxes at a time, or move to a larger plan."
    return (
        "The key's spend cap, the credit or a limit of the plan is used up. Raise it in briq's dashboard, choose "
        "a smaller size=, or destroy the leftover sandboxes that `smolagents-briq sweep` lists."
    )


def destroy_sandbox(client: Client, sandbox_id: str, handle: SdkSandbox | None = None) -> None:
    """Make one attempt. A sandbox that is already gone counts as destroyed."""
    try:
        (handle or client.sandbox(sandbox_id)).destroy()
    except Exception as error:
        if code_of(error) != "not_found":
            raise
