"""Carrying a tunnel or HTTP's exchanges between the sandbox and a server, a chunk at a time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import anyio.lowlevel
import h11
from anyio.abc import ByteStream

from . import messages
from .masking import Mask, MaskedBody
from .messages import Headers, ProxyError, Refusal
from .slots import Slot
from .streams import CONNECTION_ERRORS, LINGER, Peer

_CHUNK_BYTES = 2**16
_EVENT_STREAM = b"text/event-stream"


async def tunnel(
    client: ByteStream, server: ByteStream, slot: Slot, opening: Callable[[], Awaitable[bytes]]
) -> None:
    """`opening` reads and checks the client's first bytes. The server need not wait for those to speak."""

    async def to_server() -> None:
        data = await opening()
        slot.is_idle = False
        await server.send(data)
        await _pipe_to_server(client, server, slot)

    await _both_ways(to_server, lambda: _pipe_to_client(server, client, slot), slot)


class Exchanges:
    """Requests to one server, and its responses. The server may answer, or hang up, at any time."""

    _method: bytes
    _mask: Mask | None
    _answered: anyio.Event

    def __init__(self, client: Peer, server: Peer, slot: Slot) -> None:
        self._client, self._server, self._slot = client, server, slot
        self._may_keep = False

    async def carry_one(self, request: h11.Request) -> None:
        """Carry this request, whose head has been read, and the WebSocket that it may open."""

        async def to_server() -> None:
            await self._carry_request(request, None)
            await _pipe_to_server(self._client.detach(), self._server.stream, self._slot)

        await _both_ways(to_server, self._carry_responses, self._slot)

    async def carry_all(self, prepare: Callable[[h11.Request], tuple[h11.Request, Mask]]) -> None:
        """`prepare` gives what to send for each request, and the mask for its response."""

        async def to_server() -> None:
            while True:
                await self._carry_request(*prepare(await self._client.receive_request()))

        self._may_keep = True
        await _both_ways(to_server, self._carry_responses, self._slot)

    async def _carry_request(self, request: h11.Request, mask: Mask | None) -> None:
        """Return once it has been answered, and the connection goes on."""
        client = self._client
        self._method, self._mask, self._answered = request.method, mask, anyio.Event()
        self._slot.is_idle = False
        try:
            self._server.write(request)
            await _carry_body(client, self._server)
        except anyio.BrokenResourceError:  # The server may have answered early, and hung up.
            await client.discard_input()
            raise
        if not client.http.trailing_data[0]:
            client.http.receive_data(await client.stream.receive())  # This notices a client that gives up.
        await self._answered.wait()

    async def _carry_responses(self) -> None:
        client, server = self._client, self._server
        while True:
            response = await server.receive()
            if server.http.our_state is h11.IDLE or not isinstance(
                response, h11.Response | h11.InformationalResponse
            ):
                return
            headers, reason = messages.response_headers(response), response.reason
            if self._mask:
                headers = [(self._mask.whole(name), self._mask.whole(value)) for name, value in headers]
                reason = self._mask.whole(reason)
            if isinstance(response, h11.Response):
                if not await self._carry_response(response.status_code, reason, headers):
                    return
                server.http.start_next_cycle()
                self._slot.is_idle = True
                self._answered.set()
            elif client.http.their_http_version != b"1.0":
                status = response.status_code
                await client.send(h11.InformationalResponse(status_code=status, reason=reason, headers=headers))
                if status == 101:
                    self._answered.set()
                    await _pipe_to_client(server.detach(), client.stream, self._slot)
                    return

    async def _carry_response(self, status: int, reason: bytes, headers: Headers) -> bool:
        """Return whether both connections can carry another."""
        client, server = self._client, self._server
        has_body = self._method != b"HEAD" and status not in (204, 304)
        length = messages.tokens(headers, b"content-length")
        ends_at_close = has_body and not (length or messages.tokens(headers, b"transfer-encoding"))
        if not self._may_keep or ends_at_close or server.http.our_state is not h11.DONE:
            headers = [*headers, messages.CLOSE]
        body, whole = None, None
        if self._mask and has_body:
            body = MaskedBody(self._mask, messages.tokens(headers, b"content-encoding"))
            headers = messages.without(headers, b"content-length", b"content-encoding")
            # A placeholder changes the length, which we learn in time only for a short body that is no stream.
            is_stream = any(each.startswith(_EVENT_STREAM) for each in messages.tokens(headers, b"content-type"))
            if length and int(length[0]) <= _CHUNK_BYTES and not (body.is_compressed or is_stream):
                whole = self._mask.whole(await _read_body(server))
                headers.append((b"Content-Length", b"%d" % len(whole)))
        client.write(h11.Response(status_code=status, reason=reason, headers=headers))
        if whole is None:
            await _carry_body(server, client, body)
        else:
            client.write(h11.Data(whole))
            await client.send(h11.EndOfMessage())
        states = {*client.http.states.values(), *server.http.states.values()}
        return states == {h11.DONE} and not server.http.trailing_data[0]


async def _both_ways(
    to_server: Callable[[], Awaitable[None]], to_client: Callable[[], Awaitable[None]], slot: Slot
) -> None:
    """Run both until the server has finished, or the client has for a while. Raises `ProxyError` or `Refusal`."""
    errors: list[Exception] = []

    async def run(direction: Callable[[], Awaitable[None]], linger: float) -> None:
        try:
            with suppress(*CONNECTION_ERRORS):
                await direction()
        except (ProxyError, Refusal) as error:
            errors.append(error)
        if errors or slot.is_idle or not linger:
            tasks.cancel_scope.cancel()
        tasks.cancel_scope.deadline = anyio.current_time() + linger

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, to_server, LINGER)
        await run(to_client, 0)
    if errors:
        raise errors[0]


async def _pipe_to_server(client: ByteStream, server: ByteStream, slot: Slot) -> None:
    async for chunk in client:
        slot.is_idle = False
        await server.send(chunk)
    slot.is_idle = False
    with suppress(NotImplementedError):  # TLS to the host's own proxy has no half-close.
        await server.send_eof()


async def _pipe_to_client(server: ByteStream, client: ByteStream, slot: Slot) -> None:
    async for chunk in server:
        slot.is_idle = False
        await client.send(chunk)
        slot.is_idle = True


async def _read_body(source: Peer) -> bytes:
    body = bytearray()
    while isinstance(event := await source.receive(), h11.Data):
        body += event.data
    return bytes(body)


async def _carry_body(source: Peer, sink: Peer, body: MaskedBody | None = None) -> None:
    """All that has come is passed on before more is waited for. Trailers are dropped."""
    while not isinstance(event := source.http.next_event(), h11.EndOfMessage):
        if not isinstance(event, h11.Data):
            await sink.flush()
            await source.read_more()
            continue
        for piece in body.feed(event.data) if body else [event.data]:
            if piece:
                sink.write(h11.Data(piece))
            if len(sink.unsent) >= _CHUNK_BYTES:
                await sink.flush()
                await anyio.lowlevel.checkpoint()  # One chunk may expand a thousandfold.
    if body and (rest := body.finish()):
        sink.write(h11.Data(rest))
    await sink.send(h11.EndOfMessage())
