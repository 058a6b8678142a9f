"""Carrying one exchange or one tunnel between the sandbox and a server, a chunk at a time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream

from . import messages

CONNECTION_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError, h11.ProtocolError)
LINGER = 5.0  # How long a connection is kept after one side has finished with it.
_MAX_HEAD_BYTES = 2**16


class Peer:
    """One HTTP connection: a stream, and h11's account of what has passed over it."""

    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)

    async def receive(self) -> object:
        """The next h11 event. Raises `h11.RemoteProtocolError` for anything that is not HTTP."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            try:
                self.http.receive_data(await self.stream.receive())
            except anyio.EndOfStream:
                self.http.receive_data(b"")
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.stream.send(data)

    async def discard_input(self) -> None:
        async for _ in self.stream:
            pass


async def tunnel(client: Peer, server: ByteStream) -> None:
    await client.receive()  # This is the end of the CONNECT request, which has no body.
    await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))

    async def to_server() -> None:
        if early_data := client.http.trailing_data[0]:
            await server.send(early_data)
        async for chunk in client.stream:
            await server.send(chunk)
        await server.send_eof()

    async def to_client() -> None:
        async for chunk in server:
            await client.stream.send(chunk)

    await _both_ways(to_server, to_client)


async def exchange(client: Peer, server: Peer, request: h11.Request) -> None:
    async def to_server() -> None:
        with suppress(anyio.BrokenResourceError):  # The server may have answered early, and hung up.
            await server.send(request)
            await _carry_body(client, server)
        await client.discard_input()

    async def to_client() -> None:
        while isinstance(response := await server.receive(), h11.InformationalResponse):
            if client.http.their_http_version != b"1.0":
                await client.send(response)
        if isinstance(response, h11.Response):
            await client.send(messages.forwarded(response))
            await _carry_body(server, client)

    await _both_ways(to_server, to_client)


async def _both_ways(to_server: Callable[[], Awaitable[None]], to_client: Callable[[], Awaitable[None]]) -> None:
    """Run both until the server has finished, or the client has for a while. Either may speak at any time."""

    async def to_server_then_linger() -> None:
        with suppress(*CONNECTION_ERRORS):
            await to_server()
        tasks.cancel_scope.deadline = anyio.current_time() + LINGER

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(to_server_then_linger)
        with suppress(*CONNECTION_ERRORS):
            await to_client()
        tasks.cancel_scope.cancel()


async def _carry_body(source: Peer, sink: Peer) -> None:
    while isinstance(event := await source.receive(), h11.Data):
        await sink.send(event)
    await sink.send(h11.EndOfMessage())
