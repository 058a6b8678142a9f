"""The proxy's server: it accepts the sandbox's connections, and sees each one through."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
import h11
from anyio.abc import TaskStatus

from ...._errors import SetupError
from ...allowlist import Allowlist
from ...protocol import Record
from ...variables import Secret
from . import messages
from .messages import ProxyError
from .outbound import Outbound
from .relay import Exchanges
from .reporter import Reporter, send_error
from .slots import Slot, Slots
from .streams import CONNECTION_ERRORS, LINGER, AcceptedStream, Peer
from .substitution import Substitution
from .tunnel import Tunnel

if TYPE_CHECKING:
    from .authority import Authority

REQUEST_TIMEOUT = 30.0
_ACCEPT_RETRY_DELAY = 0.1


class Proxy:
    """Carries one sandbox's HTTP and HTTPS to the allowed hosts, and nowhere else. Creating it blocks.

    It runs in the host, and treats both the sandbox and the servers as hostile: nothing that they send makes
    `serve` raise, and connections, lookups, buffers and log lines are all bounded. It decrypts only the tunnels
    to the hosts of `secrets`. No log line or event shows a text in `hidden`.
    """

    def __init__(
        self, allowlist: Allowlist, label: str, hidden: Iterable[str], secrets: Mapping[str, Secret]
    ) -> None:
        self.authority = _make_authority(label) if secrets else None
        self.outbound = Outbound(allowlist, needs_tls=bool(secrets))
        self._reporter = Reporter(allowlist, label, hidden)
        self._allowlist = allowlist
        self._secrets = secrets
        self._slots = Slots()

    def take_notice(self) -> str:
        """The latest refusal since the last call, if any."""
        notice, self._reporter.notice = self._reporter.notice, ""
        return notice

    async def serve(self, listener: socket.socket, record: Record) -> None:
        """Run until cancelled, and then close every connection."""
        self._reporter.record = record
        listener.setblocking(False)
        async with anyio.create_task_group() as connections:
            while True:
                await anyio.wait_readable(listener)
                try:
                    stream = AcceptedStream(listener.accept()[0])
                except OSError:  # The host has no descriptor free, or the client has already gone.
                    await anyio.sleep(_ACCEPT_RETRY_DELAY)
                    continue
                # Nothing more is accepted until this connection has a slot, or has been turned away.
                await connections.start(self._handle, stream)

    async def _handle(self, stream: AcceptedStream, task_status: TaskStatus[None]) -> None:
        client = Peer(stream, h11.SERVER)
        async with stream:
            slot = await self._slots.take()
            if slot is None:
                text = f"The sandbox already has {len(self._slots)} connections open. Close some, and try again."
                await send_error(client, ProxyError(503, text))
                await _hang_up(client)
                task_status.started()
                return
            task_status.started()
            try:
                with slot.scope:
                    async with self._reporter.answering(client):
                        await self._carry(client, slot)
                    await _hang_up(client)
            finally:
                self._slots.release(slot)

    async def _carry(self, client: Peer, slot: Slot) -> None:
        try:
            with anyio.fail_after(REQUEST_TIMEOUT):
                destination, request = messages.route(await client.receive_request())
        except TimeoutError:
            raise ProxyError(408, f"The sandbox's proxy got no request in {REQUEST_TIMEOUT:g} s.") from None
        try:
            server, request = await self.outbound.connect(destination, request)
        except ProxyError:
            self._reporter.connection(destination, allowed=True)
            raise
        async with server:
            if request:
                self._reporter.connection(destination, allowed=True)
                await Exchanges(client, Peer(server, h11.CLIENT), slot).carry_one(request)
                return
            await client.receive()  # This is the end of the CONNECT request, which has no body.
            await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
            slot.is_idle = True
            tunnel = Tunnel(client.detach(), server, destination, slot, self._reporter)
            if self.authority and any(secret.hosts.lists(destination) for secret in self._secrets.values()):
                await tunnel.carry_with_secrets(
                    Substitution(self._secrets, destination), self.authority, self.outbound
                )
            else:
                await tunnel.carry(self._allowlist)


def _make_authority(label: str) -> Authority:
    try:
        from .authority import Authority
    except ImportError:
        raise SetupError("A Secret needs cryptography. Install the extra smolagents-briq[secrets].") from None
    return Authority(label)


async def _hang_up(client: Peer) -> None:
    """Let the client close first: closing with input unread would reset the connection, and lose our last words."""
    with anyio.move_on_after(LINGER), suppress(*CONNECTION_ERRORS):
        await client.stream.send_eof()
        await client.discard_input()
