"""What follows a `CONNECT`: bytes that pass unread, or for a secret's host, requests that are decrypted."""

from __future__ import annotations

import ssl
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from ...allowlist import Allowlist, Destination
from . import hello, relay
from .masking import Mask
from .messages import ProxyError, Refusal
from .outbound import Outbound
from .reporter import Reporter
from .slots import Slot
from .streams import CONNECTION_ERRORS, LINGER, Peer, prefixed
from .substitution import Substitution

if TYPE_CHECKING:
    from .authority import Authority


class Tunnel:
    """One tunnel, whose two ends are connected. Its methods raise `Refusal` for TLS that is meant for another."""

    def __init__(
        self, client: ByteStream, server: ByteStream, destination: Destination, slot: Slot, reporter: Reporter
    ) -> None:
        self._client, self._server = client, server
        self._destination = destination
        self._slot = slot
        self._reporter = reporter
        self._reported: set[str] | None = None

    async def carry(self, allowlist: Allowlist) -> None:
        """Pass the bytes on as they are."""

        async def checked_opening() -> bytes:
            opening = await self._read_opening()
            for name in opening.names or ():
                # A client may connect to an address, and then say which of the allowed names it wants there.
                is_by_address = not isinstance(self._destination.host, str)
                if not (is_by_address and allowlist.allows(Destination(name, self._destination.port))):
                    await self._check_name(name)
            return bytes(opening.data)

        self._report(set())
        await relay.tunnel(self._client, self._server, self._slot, checked_opening)

    async def carry_with_secrets(
        self, substitution: Substitution, authority: Authority, outbound: Outbound
    ) -> None:
        """Stand in for the server's end of TLS. Anything but TLS is passed on as it is, and so gets no secret."""
        try:
            opening = await self._read_opening()
            if opening.names is None:
                self._report(set())
                await relay.tunnel(self._client, self._server, self._slot, lambda: _given(bytes(opening.data)))
                return
            if not opening.names and isinstance(self._destination.host, str):
                await self._refuse(self._destination, "its TLS hello does not name the host")
            for name in opening.names:
                await self._check_name(name)
            tls = await self._accept_tls(prefixed(opening.data, self._client), authority)
            client = Peer(tls, h11.SERVER)
            async with self._reporter.answering(client):
                await self._carry_requests(client, substitution, outbound)
            with anyio.move_on_after(LINGER), suppress(*CONNECTION_ERRORS):
                await tls.unwrap()
        finally:
            self._report(set())

    async def _carry_requests(self, client: Peer, substitution: Substitution, outbound: Outbound) -> None:
        def prepare(request: h11.Request) -> tuple[h11.Request, Mask]:
            request, mask, used = substitution.apply(request)
            self._report(used)
            return request, mask

        try:
            server = await outbound.start_tls(self._server, self._destination, str(self._destination))
        except ProxyError:
            await client.receive_request()  # The error is its response.
            raise
        await relay.Exchanges(client, Peer(server, h11.CLIENT), self._slot).carry_all(prepare)

    async def _accept_tls(self, stream: ByteStream, authority: Authority) -> TLSStream:
        context = authority.context_for(self._destination.host)
        try:
            return await TLSStream.wrap(stream, server_side=True, ssl_context=context, standard_compatible=False)
        except ssl.SSLError:
            self._reporter.notice = (
                f"TLS to {self._destination} failed. The sandbox's proxy stands in for that host, so the client "
                "must trust the certificates that $SSL_CERT_FILE names by default."
            )
            raise

    async def _read_opening(self) -> hello.Opening:
        opening = hello.Opening()
        try:
            async for data in self._client:
                if opening.feed(data):
                    return opening
        except ValueError as error:
            await self._refuse(self._destination, f"it looks like TLS, but {error}")
        return hello.Opening()  # The client has no more to say, and half a hello is not passed on.

    async def _check_name(self, name: str) -> None:
        if name != str(self._destination.host):
            named = Destination(name, self._destination.port)
            await self._refuse(named, f"the TLS hello names it in a tunnel to {self._destination}")

    async def _refuse(self, destination: Destination, reason: str) -> None:
        with suppress(*CONNECTION_ERRORS):
            await self._client.send(hello.ACCESS_DENIED)
        raise Refusal(destination, reason)

    def _report(self, secrets: set[str]) -> None:
        """Report the connection once, and again before a secret first goes over it."""
        if self._reported is None or not secrets <= self._reported:
            self._reported = secrets | (self._reported or set())
            self._reporter.connection(self._destination, allowed=True, secrets=secrets)


async def _given(data: bytes) -> bytes:
    return data
