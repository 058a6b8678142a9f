"""The sandbox's side of the proxy, as an anyio stream.

On asyncio, a stream from anyio's own listener reads ahead without limit until a `receive` has had to wait.
The code could fill the host's memory that way, so these connections are read only when we ask.
"""

from __future__ import annotations

import socket

import anyio
from anyio.abc import ByteStream


class AcceptedStream(ByteStream):
    """A connection that leaves unread data with the operating system. Its methods raise `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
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


async def accept(listener: socket.socket) -> AcceptedStream:
    """The next connection to a listener that does not block. Raises `OSError`."""
    await anyio.wait_readable(listener)
    connection, _ = listener.accept()
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return AcceptedStream(connection)
