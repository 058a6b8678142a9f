"""Telling the client, the model, the log and `on_event` what became of a connection."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import anyio
import h11

from ...._telemetry import logger
from ...._wire.text import redact
from ...allowlist import Allowlist, Destination
from ...protocol import Record
from . import messages
from .messages import ProxyError, Refusal
from .streams import CONNECTION_ERRORS, LINGER, Peer

_MAX_LOGGED = 100


class Reporter:
    """Reports on one sandbox's connections. No log line or event shows a text in `hidden`."""

    record: Record  # It is set before the first connection.

    def __init__(self, allowlist: Allowlist, label: str, hidden: Iterable[str]) -> None:
        self.notice = ""  # The latest refusal, for the model. curl and git do not show its text.
        self._allowed = ", ".join(re.sub(r"^\*(?=:|$)", "any public host", each) for each in allowlist.entries)
        self._label = label
        self._hidden = list(hidden)
        self._logged: set[Destination] = set()

    def connection(self, destination: Destination, *, allowed: bool, secrets: Iterable[str] = ()) -> None:
        host = self._hide(str(destination.host))
        self.record("connection", host=host, port=destination.port, allowed=allowed, secrets=sorted(secrets))

    @asynccontextmanager
    async def answering(self, client: Peer) -> AsyncIterator[None]:
        """Turn whatever goes wrong in the block into a response, if the client can still be sent one."""
        try:
            yield
            if client.http.our_state is h11.SEND_RESPONSE:
                raise ProxyError(502, "The server did not send an HTTP response.")
        except Refusal as refusal:
            self._refuse(refusal)
            await send_error(client, ProxyError(403, self.notice))
        except ProxyError as error:
            await send_error(client, error)
        except CONNECTION_ERRORS:
            pass
        except Exception:  # Such as no thread for a lookup. It must not end the other connections.
            logger.exception("Sandbox %s: the proxy failed to carry a request", self._label)
            await send_error(client, ProxyError(500, "The sandbox's proxy failed. The host's log says why."))

    def _refuse(self, refusal: Refusal) -> None:
        self.connection(refusal.destination, allowed=False)
        if refusal.destination not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(refusal.destination)
            logger.warning("Sandbox %s: %s", self._label, self._hide(f"{refusal}{refusal.private}"))
        self.notice = f"{refusal} The code may use only: {self._allowed}"

    def _hide(self, text: str) -> str:
        """The code may have put a secret in a host's name, which has since been changed to lower case."""
        return redact(text, self._hidden, re.IGNORECASE)


async def send_error(client: Peer, error: ProxyError) -> None:
    response, body = messages.error_response(error)
    with anyio.move_on_after(LINGER), suppress(*CONNECTION_ERRORS):
        await client.send(response)
        await client.send(h11.Data(body))  # h11 refuses this after a HEAD request, whose response has no body.
