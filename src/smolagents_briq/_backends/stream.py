"""The transport for a guest whose standard input and output we hold. The end of the stream ends the sandbox."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
import anyio.lowlevel

from .._concurrency.forks import close_in_forked_children
from .._concurrency.timer import Timer
from .._errors import ProtocolError
from .._wire import framing
from .._wire.parsing import Malformed
from .protocol import ReplyLost

MAX_BANNER_BYTES = 2**20


class StreamTransport:
    """Carries one exchange at a time over a socket, whose other end is the guest's standard input and output.

    An exchange can be cancelled at any point. What is left of its frame goes out before the next command, and
    its reply is dropped by its number, so no reply is ever taken for another's.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._reader = framing.FrameReader()
        self._banner: bytearray | None = bytearray()  # what came before the greeting, until that has come
        self._number = 0
        self._frames: Iterator[bytes] = iter(())
        self._unsent = memoryview(b"")
        self._max_bytes = 0  # the largest reply that any exchange has allowed
        self._lock = threading.Lock()
        self._is_in_use = self._is_closed = False
        close_in_forked_children(connection)  # A copy would keep the sandbox alive after its owner.

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int) -> bytearray:
        """Raises `ReplyLost`, `ProtocolError`, or `OSError` if the stream has ended."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._number += 1
        self._frames = framing.frames(self._number, message)
        self._max_bytes = max(self._max_bytes, max_bytes)
        try:
            with self._in_use():
                await timer.run(self._send)
                return await timer.run(lambda: self._receive(max_bytes))
        except TimeoutError as error:
            raise ReplyLost(str(error)) from None
        except Malformed as error:
            raise ProtocolError(f"The sandbox's reply is malformed: {error}.") from None
        finally:
            self._frames = iter(())

    def keep_alive(self) -> None:
        """Show the guest that we are still here, unless an exchange does. Any thread may call this."""
        with self._lock, suppress(OSError):  # The next exchange will find that the stream is full or has ended.
            if not self._is_in_use:
                self._unsent = self._unsent or memoryview(framing.KEEP_ALIVE)
                self._unsent = self._unsent[self._socket.send(self._unsent) :]

    def close(self) -> None:
        """End the stream, from any thread."""
        with self._lock:
            self._is_closed = True
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if not self._is_in_use:
                self._socket.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keep `close` from closing a descriptor that the event loop is watching."""
        with self._lock:
            self._is_in_use = True
        try:
            yield
        finally:
            with self._lock:
                self._is_in_use = False
                if self._is_closed:
                    self._socket.close()

    # anyio's SocketStream belongs to one event loop, and this socket is made and closed in other threads.

    async def _send(self) -> None:
        while True:
            self._unsent = self._unsent or memoryview(next(self._frames, b""))
            if not self._unsent:
                return
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    async def _receive(self, max_bytes: int) -> bytearray:
        while True:
            await anyio.wait_readable(self._socket)
            data = self._socket.recv(2**18)
            if not data:
                raise ConnectionResetError("the stream has ended")
            replies = dict(self._reader.feed(self._skip_banner(data)))
            if max([self._reader.number, *replies]) > self._number:
                raise ProtocolError("The sandbox's reply is to another request.")
            limit = max_bytes if self._reader.number == self._number else self._max_bytes
            if len(replies.get(self._number, self._reader.message)) > limit:
                raise ProtocolError(f"The sandbox's reply is over the limit of {limit:,} bytes.")
            if self._number in replies:
                return replies[self._number]

    def _skip_banner(self, data: bytes) -> bytes | bytearray:
        """Leave out what a login script or a site hook has printed before the guest started."""
        if self._banner is None:
            return data
        self._banner += data
        _, greeting, rest = self._banner.partition(framing.GREETING)
        if greeting:
            self._banner = None
        elif len(self._banner) > MAX_BANNER_BYTES:
            raise Malformed("it does not begin with the guest's greeting")
        return rest
