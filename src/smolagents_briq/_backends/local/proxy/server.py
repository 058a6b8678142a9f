"""The proxy's server: it accepts the sandbox's connections, checks where each leads, and connects."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

import anyio
import h11
from anyio.abc import ByteStream, SocketStream, TaskStatus

from ...._concurrency.event_loop import EventLoop
from ...._concurrency.threads import start_thread, wait
from ...._telemetry import logger
from ...._wire.text import redact
from . import messages, relay, sockets
from .allowlist import Address, Allowlist, Destination
from .messages import ProxyError

MAX_CONNECTIONS = 64
QUEUE_TIMEOUT = 10.0
REQUEST_TIMEOUT = 30.0
LOOKUP_TIMEOUT = 30.0
CONNECT_TIMEOUT = 10.0
MAX_LOOKUPS = 8
_MAX_LOGGED = 100
_ACCEPT_RETRY_DELAY = 0.1


class Proxy:
    """Carries one sandbox's HTTP and HTTPS to the allowed hosts, and nowhere else.

    It runs in the host, and treats both the sandbox and the servers as hostile: nothing that they send makes
    `serve` raise, and connections, lookups, buffers and log lines are all bounded.
    """

    def __init__(self, allowlist: Allowlist, label: str, secrets: Iterable[str] = ()) -> None:
        self._allowlist = allowlist
        self._label = label
        self._secrets = list(secrets)
        self._slots = anyio.Semaphore(MAX_CONNECTIONS)
        self._lookups = anyio.Semaphore(MAX_LOOKUPS)
        self._logged: set[Destination] = set()
        self._refusal = ""

    def take_refusal(self) -> str:
        """The latest refusal since the last call, if any. curl and git do not show its text."""
        refusal, self._refusal = self._refusal, ""
        return refusal

    async def serve(self, listener: socket.socket) -> None:
        """Run until cancelled, and then close every connection."""
        listener.setblocking(False)
        async with anyio.create_task_group() as connections:
            while True:
                try:
                    stream = await sockets.accept(listener)
                except OSError:  # The host has no descriptor free, or the client has already gone.
                    await anyio.sleep(_ACCEPT_RETRY_DELAY)
                    continue
                # Nothing more is accepted until this connection has a slot, or has been turned away.
                await connections.start(self._handle, stream)

    async def _handle(self, stream: ByteStream, task_status: TaskStatus[None]) -> None:
        client = relay.Peer(stream, h11.SERVER)
        async with stream:
            if not await self._take_slot():
                text = f"The sandbox already has {MAX_CONNECTIONS} connections open. Close some, and try again."
                await _finish(client, ProxyError(503, text))
                task_status.started()
                return
            task_status.started()
            try:
                await self._carry(client)
            except ProxyError as error:
                await _finish(client, error)
            except relay.CONNECTION_ERRORS:
                pass
            except Exception:  # Such as no thread for a lookup. It must not end the other connections.
                logger.exception("Sandbox %s: the proxy failed to carry a request", self._label)
                await _finish(client, ProxyError(500, "The sandbox's proxy failed. The host's log says why."))
            else:
                await _finish(client, None)
            finally:
                self._slots.release()

    async def _take_slot(self) -> bool:
        with anyio.move_on_after(QUEUE_TIMEOUT):
            await self._slots.acquire()
            return True
        return False

    async def _carry(self, client: relay.Peer) -> None:
        destination, request = messages.route(await _read_request(client))
        async with await self._connect(destination) as server:
            if request is None:
                await relay.tunnel(client, server)
            else:
                await relay.exchange(client, relay.Peer(server, h11.CLIENT), request)
        if client.http.our_state is h11.SEND_RESPONSE:
            raise ProxyError(502, f"{destination} did not send an HTTP response.")

    async def _connect(self, destination: Destination) -> SocketStream:
        # The list is checked first, because even a lookup would carry the name out.
        if not self._allowlist.allows(destination):
            raise self._refuse(destination, "it is not on the sandbox's list of hosts")
        resolved = await self._resolve(destination)
        allowed = [each for each in resolved if self._allowlist.allows_resolved(each, destination.port)]
        if not allowed:
            private = Destination(resolved[0], destination.port)
            raise self._refuse(destination, f"it leads to {private}, which is not public and is not listed itself")
        reason = f"there was no answer in {CONNECT_TIMEOUT:g} s"
        for address in allowed:
            try:
                with anyio.move_on_after(CONNECT_TIMEOUT):
                    # By address, since a second lookup of the name could give one that was not checked.
                    return await anyio.connect_tcp(address, destination.port)
            except OSError as error:
                reason = str(error.__cause__ or error)
        raise ProxyError(502, f"{destination} is allowed, but could not be reached: {reason}.")

    async def _resolve(self, destination: Destination) -> list[Address]:
        host, port = destination.host, destination.port
        if not isinstance(host, str):
            return [host]
        try:
            with anyio.fail_after(LOOKUP_TIMEOUT):
                await self._lookups.acquire()
                try:
                    lookup = start_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
                except RuntimeError:
                    self._lookups.release()
                    raise
                # A lookup cannot be cancelled, so one that is abandoned counts until its thread ends.
                loop = EventLoop()
                lookup.add_done_callback(lambda _: loop.call(self._lookups.release))
                await wait(lookup)
            found = lookup.result()
        except OSError as error:
            reason = error.strerror or "the lookup timed out"
            raise ProxyError(502, f"{host} is allowed, but its name was not resolved: {reason}.") from None
        return list(dict.fromkeys(ip_address(address[0]) for *_, address in found))

    def _refuse(self, destination: Destination, reason: str) -> ProxyError:
        text = f"The connection to {destination} was refused: {reason}."
        if destination not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(destination)
            # The code may have put a secret in the host's name, which has since been changed to lower case.
            logger.warning("Sandbox %s: %s", self._label, redact(text, self._secrets, re.IGNORECASE))
        self._refusal = f"{text} The code may use only: {', '.join(self._allowlist.entries)}"
        return ProxyError(403, self._refusal)


async def _read_request(client: relay.Peer) -> h11.Request:
    try:
        with anyio.fail_after(REQUEST_TIMEOUT):
            request = await client.receive()
    except TimeoutError:
        raise ProxyError(408, f"The sandbox's proxy got no request in {REQUEST_TIMEOUT:g} s.") from None
    except h11.RemoteProtocolError as error:
        raise ProxyError(error.error_status_hint, "The sandbox's proxy could not read this as HTTP.") from None
    if not isinstance(request, h11.Request):
        raise anyio.BrokenResourceError
    return request


async def _finish(client: relay.Peer, error: ProxyError | None) -> None:
    """Send the error, if any, and let the client hang up first: closing with input unread would reset it."""
    with anyio.move_on_after(relay.LINGER), suppress(*relay.CONNECTION_ERRORS):
        if error:
            response, body = messages.error_response(error)
            await client.send(response)
            with suppress(h11.LocalProtocolError):  # The response to a HEAD request has no body.
                await client.send(h11.Data(body))
        await client.stream.send_eof()
        await client.discard_input()
