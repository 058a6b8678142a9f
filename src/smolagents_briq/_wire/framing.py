"""How messages travel on the byte stream between the host and the guest.

The guest first writes `GREETING`. After that, each side sends frames: the number of an exchange, a length, and
that many bytes of a message. An empty frame ends the message, and a reply has the number of its command.
The host can give up an exchange between any two frames, by starting one with a higher number.
Number 0 belongs to no exchange. Behind a command, it carries `KEEP_ALIVE` from the host and `FAREWELL` to it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from .parsing import Malformed

GREETING = b"\0smolagents-briq\0"
FRAME_BYTES = 2**20
HEADER = struct.Struct(">QI")
KEEP_ALIVE = HEADER.pack(0, 0)
FAREWELL = HEADER.pack(0, len(GREETING)) + GREETING  # The guest has ended its processes and removed its folder.


def frames(number: int, message: bytes) -> Iterator[bytes]:
    """The message as pieces to write, each of which ends at the end of a frame."""
    for start in range(0, len(message), FRAME_BYTES):
        data = memoryview(message)[start : start + FRAME_BYTES]
        is_last = start + FRAME_BYTES >= len(message)
        yield b"".join((HEADER.pack(number, len(data)), data, HEADER.pack(number, 0) if is_last else b""))


class FrameReader:
    """Puts messages together from the bytes of a stream. There is no I/O here."""

    def __init__(self) -> None:
        self.number = 0  # of the exchange that the latest frame belongs to
        self.message = bytearray()  # as much of it as has arrived
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> Iterator[tuple[int, bytearray]]:
        """Yield each message that the data completes, with its number. Raises `Malformed`."""
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            number, size = HEADER.unpack_from(self._buffer)
            if size > FRAME_BYTES:
                raise Malformed(f"a frame is over the limit of {FRAME_BYTES:,} bytes")
            end = HEADER.size + size
            if len(self._buffer) < end:
                return
            if number != self.number:
                self.number, self.message = number, bytearray()
            self.message += self._buffer[HEADER.size : end]
            del self._buffer[:end]
            if not size:
                message, self.message = self.message, bytearray()
                yield number, message
