"""The proxy's connections: the sandbox's as a stream of bytes, and either side's as HTTP."""

from __future__ import annotations

import socket

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from .messages import ProxyError, escape_request_line

# None of these is ever logged, since h11's text may quote a header that holds a secret.
CONNECTION_ERRORS = (
    *(anyio.BrokenResourceError, anyio.BusyResourceError, anyio.ClosedResourceError, anyio.EndOfStream),
    *(OSError, h11.ProtocolError),
)
LINGER = 5.0  # How long a connection is kept after one side has finished with it.
_MAX_HEAD_BYTES = 2**16


class AcceptedStream(ByteStream):
    """A connection that leaves unread data with the operating system. Its methods raise `OSError`.

    On asyncio, a stream from anyio's own listener reads ahead without limit until a `receive` has had to wait.
    The code could fill the host's memory that way.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection

    async def receive(self, max_bytes: int = 2**16) -> bytes:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                data = self._socket.recv(max_bytes)
            except BlockingIOError:
                continue
            if not data:
                raise anyio.EndOfStream
            return data

    async def send(self, item: bytes) -> None:
        unsent = memoryview(item)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._socket.close()


class Peer:
    """One HTTP connection: a stream, and h11's account of what has passed over it."""

    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self.unsent = bytearray()

    async def read_more(self) -> None:
        try:
            self.http.receive_data(await self.stream.receive())
        except anyio.EndOfStream:
            self.http.receive_data(b"")

    async def receive(self) -> object:
        """The next h11 event. Raises `h11.RemoteProtocolError` for anything that is not HTTP."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read_more()
        return event

    async def receive_request(self) -> h11.Request:
        """Start the next exchange. Raises `ProxyError`, or `anyio.EndOfStream` if the client has no more."""
        # The first line is mended before h11 sees it, so what h11 already holds goes to a new parser.
        data, self.http = self.http.trailing_data[0], h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        try:
            while True:
                data = data or await self.stream.receive()
                self.http.receive_data(escape_request_line(data))
                if b"\n" in data:
                    break
                self.http.next_event()  # This refuses a line that is too long, or is plainly not HTTP.
                data = b""
            request = await self.receive()
        except h11.RemoteProtocolError as error:
            raise ProxyError(error.error_status_hint, "The sandbox's proxy could not read this as HTTP.") from None
        assert isinstance(request, h11.Request)
        return request

    def write(self, event: h11.Event) -> None:
        """Keep it for the next `flush`, so that a short message leaves in one piece."""
        self.unsent += self.http.send(event) or b""

    async def flush(self) -> None:
        if data := bytes(self.unsent):
            self.unsent.clear()
            await self.stream.send(data)

    async def send(self, event: h11.Event) -> None:
        self.write(event)
        await self.flush()

    async def discard_input(self) -> None:
        async for _ in self.stream:
            pass

    def detach(self) -> ByteStream:
        """The stream, from the first byte that was not HTTP."""
        return prefixed(self.http.trailing_data[0], self.stream)


def prefixed(data: bytes | bytearray, stream: ByteStream) -> ByteStream:
    """The stream, with data that was read from it put back."""
    if not data:
        return stream
    buffered = BufferedByteStream(stream)
    buffered.feed_data(data)
    return buffered
