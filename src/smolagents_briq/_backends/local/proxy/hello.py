"""Which servers the TLS hello at the start of a tunnel names. This module does no I/O.

The formats are those of RFC 8446, sections 4.1.2 and 5.1, and of RFC 6066, section 3.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])  # A record with the fatal alert of that name.
_RECORD_TYPES = range(20, 25)
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_MAX_BYTES = 2**16


class Opening:
    """The first bytes that a client sends through a tunnel. `names` is None unless they are a TLS hello."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.names: list[str] | None = None
        self._message = bytearray()  # A hello may be spread over any number of records.
        self._next_record = 0

    def feed(self, data: bytes) -> bool:
        """Return whether that was enough. Raises `ValueError` for TLS that does not start with a plain hello."""
        self.data += data
        if self.data[0] not in _RECORD_TYPES:
            return True
        while len(header := self.data[self._next_record : self._next_record + 5]) == 5:
            start = self._next_record + 5
            end = start + int.from_bytes(header[3:])
            if header[0] != _HANDSHAKE or end > _MAX_BYTES:
                raise ValueError("it does not start with a hello")
            if len(self.data) < end:
                break
            self._message += self.data[start:end]
            self._next_record = end
            if len(self._message) >= 4 + int.from_bytes(self._message[1:4]):
                self.names = list(_server_names(io.BytesIO(self._message)))
                return True
        return False


def _server_names(message: io.BytesIO) -> Iterator[str]:
    """All of them. There should be one at most, but servers differ in which of several they take."""
    if _number(message, 1) != _CLIENT_HELLO:
        raise ValueError("it does not start with a hello")
    hello = _vector(message, 3)
    _read(hello, 34)  # the version and the random bytes
    for length_bytes in (1, 2, 1):  # the session, the ciphers and the compression methods
        _vector(hello, length_bytes)
    extensions = _vector(hello, 2) if _has_more(hello) else hello
    while _has_more(extensions):
        kind, extension = _number(extensions, 2), _vector(extensions, 2)
        if kind == _SERVER_NAME:
            names = _vector(extension, 2)
            while _has_more(names):
                _read(names, 1)  # the kind of name, of which there is only one
                name = _vector(names, 2).read()
                if not re.fullmatch(rb"[\w.:-]{1,254}", name):
                    raise ValueError("its hello has something else in place of a name")
                yield name.decode().lower().removesuffix(".")


def _vector(source: io.BytesIO, length_bytes: int) -> io.BytesIO:
    return io.BytesIO(_read(source, _number(source, length_bytes)))


def _number(source: io.BytesIO, size: int) -> int:
    return int.from_bytes(_read(source, size))


def _read(source: io.BytesIO, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise ValueError("its hello is cut short")
    return data


def _has_more(source: io.BytesIO) -> bool:
    return source.tell() < source.getbuffer().nbytes
