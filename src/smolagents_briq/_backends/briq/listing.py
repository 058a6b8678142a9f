"""The list of a team's sandboxes. The SDK has no call for it, so this is our one request to briq's REST API."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import httpx

from ..._errors import SetupError, TransportError
from .markers import OWNER_VARIABLE

_DEFAULT_URL = "https://api.briq.cloud"
_TIMEOUT = 30.0
_MESSAGE_CHARS = 200
_ID = re.compile(r"bq_[A-Za-z0-9_-]{1,100}")
_WORD = re.compile(r"[!-~]{1,100}")  # printable ASCII with no space, which is safe in a table or a log


@dataclass(frozen=True)
class ListedSandbox:
    """One row of the listing. A field that could not be read is None."""

    id: str
    name: str
    state: str | None
    owner: str | None
    idle: float | None  # the seconds since its last use, or since its creation if it was never used
    cost_cents: float | None


@dataclass(frozen=True)
class Account:
    """A briq key, and the address of the API that it is for."""

    url: str
    key: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> Account:
        """Read the variables that the SDK reads. Raises `SetupError` if either is unusable."""
        key = os.environ.get("BRIQ_API_KEY", "")
        if not key:
            raise SetupError("BRIQ_API_KEY is not set. Set it to a key of the team that owns the sandboxes.")
        if not re.fullmatch(r"[!-~]+", key):
            raise SetupError("BRIQ_API_KEY holds a space or another character that no key has. Set it again.")
        url = (os.environ.get("BRIQ_API_URL") or _DEFAULT_URL).rstrip("/")
        if not re.fullmatch(r"https?://[^/?#@\s]+", url):
            raise SetupError(f"BRIQ_API_URL must be only a scheme, a host and a port, such as {_DEFAULT_URL}.")
        return cls(url, key)

    def list_sandboxes(self, timeout: float = _TIMEOUT) -> list[ListedSandbox]:
        """Every machine of the team that is not destroyed, ours or not. A row with no id or name is left out.

        Raises `SetupError` if the key or the address is wrong, and `TransportError` if a later try may work.
        """
        try:
            response = httpx.get(
                f"{self.url}/v1/briqs",
                headers={"authorization": f"Bearer {self.key}"},
                timeout=min(timeout, _TIMEOUT),
            )
        except httpx.InvalidURL as error:
            raise SetupError(f"BRIQ_API_URL is not a valid address: {error}") from None
        except httpx.HTTPError as error:
            raise TransportError(f"There was no answer from {self.url}: {error or type(error).__name__}") from error
        rows = _member(_parse_body(response), "briqs")
        if not (response.is_success and isinstance(rows, list)):
            raise self._explain(response)
        sandboxes = filter(None, map(_parse_row, rows))
        return [sandbox for sandbox in sandboxes if sandbox.state != "destroyed"]

    def _explain(self, response: httpx.Response) -> SetupError | TransportError:
        status = f"HTTP {response.status_code}"
        if response.is_redirect:
            return SetupError(f"{self.url} answered with a redirect ({status}), not followed. Check BRIQ_API_URL.")
        if response.status_code == 429:
            seconds = response.headers.get("retry-after", "")
            when = f"in {seconds} s" if re.fullmatch(r"[0-9]{1,6}", seconds) else "later"
            return TransportError(f"The listing met a rate limit ({status}). Try again {when}.")
        message = _member(_member(_parse_body(response), "error"), "message")
        if not isinstance(message, str):
            return TransportError(
                f"The answer from {self.url} ({status}) is not briq's listing, and may be a proxy's page. "
                "Check BRIQ_API_URL and your proxy settings, or try again later."
            )
        quoted = repr(message.replace(self.key, "***")[:_MESSAGE_CHARS])
        if response.status_code in (401, 403):
            return SetupError(f"briq refused the key in BRIQ_API_KEY ({status}): {quoted}")
        kind = TransportError if response.is_server_error else SetupError
        return kind(f"briq did not list the sandboxes ({status}): {quoted}")


def _parse_body(response: httpx.Response) -> Any:
    try:
        return response.json()
    except (ValueError, RecursionError):
        return None


def _parse_row(row: object) -> ListedSandbox | None:
    sandbox_id, name, cost = (_member(row, key) for key in ("id", "name", "costCentsSoFar"))
    if not (isinstance(sandbox_id, str) and _ID.fullmatch(sandbox_id) and isinstance(name, str)):
        return None
    return ListedSandbox(
        id=sandbox_id,
        name=name,
        state=_word(_member(row, "state")),
        owner=_word(_member(_member(row, "env"), OWNER_VARIABLE)),
        idle=_idle_seconds(row),
        cost_cents=cost if type(cost) in (int, float) else None,
    )


def _idle_seconds(row: Any) -> float | None:
    try:
        last_use = row["createdAt"] if row["lastUsedAt"] is None else row["lastUsedAt"]
        return (datetime.now(UTC) - datetime.fromisoformat(last_use)).total_seconds()
    except (KeyError, TypeError, ValueError):  # a time with no zone is a TypeError
        return None


def _member(parent: object, key: str) -> Any:
    return parent.get(key) if isinstance(parent, dict) else None


def _word(value: object) -> str | None:
    return value if isinstance(value, str) and _WORD.fullmatch(value) else None
