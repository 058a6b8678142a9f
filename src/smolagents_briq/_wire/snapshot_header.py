"""The header of a stored snapshot, which is all of it that the host reads. There is no I/O here."""

from __future__ import annotations

import struct
import zlib

from .parsing import Buffer, Malformed

_MAGIC = b"\x89briq-snapshot\r\n"
_VERSION = 1
_HEADER = struct.Struct(f">{len(_MAGIC)}sIQI")  # the magic, the version, and the size and CRC-32 of the contents
SIZE = _HEADER.size


def seal(contents: Buffer) -> bytes:
    return b"".join((_HEADER.pack(_MAGIC, _VERSION, len(contents), zlib.crc32(contents)), contents))


def unseal(data: Buffer) -> memoryview:
    """Return the contents, or raise `Malformed` with what is wrong."""
    view = memoryview(data)
    if not _MAGIC.startswith(view[: len(_MAGIC)].tobytes()):
        raise Malformed("it does not begin as a snapshot does")
    if len(view) < SIZE:
        raise Malformed("it is cut short")
    _, version, size, checksum = _HEADER.unpack_from(view)
    if version > _VERSION:
        raise Malformed(f"its format is version {version}, which is too new. Upgrade smolagents-briq")
    contents = view[SIZE:]
    if len(contents) < size:
        raise Malformed(f"it is cut short, at {len(view):,} of {SIZE + size:,} bytes")
    if version != _VERSION or len(contents) > size or zlib.crc32(contents) != checksum:
        raise Malformed("it is damaged: its header does not match its contents")
    return contents
