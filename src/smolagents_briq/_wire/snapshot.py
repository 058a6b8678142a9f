"""The layout of a stored snapshot. Numbers are unsigned and big-endian. There is no I/O here.

    header      the magic (16 bytes), the version (4), and the size (8) and CRC-32 (4) of all that follows
    sizes       those of the three parts below (8 bytes each)
    manifest    JSON: the packages and their versions, the path of each folder, and the files that were skipped
    variables   pickles of protocol 5 that share one memo, which `_guest/snapshots/records.py` lists
    files       an uncompressed tar archive of work/, home/, tmp/ and system-tmp/, or nothing if there are none

The host writes and checks the header, and of the rest reads only the manifest.
"""

from __future__ import annotations

import struct
import zlib
from typing import Any, NamedTuple

from .parsing import Buffer, Malformed, expect, parse_json

_MAGIC = b"\x89briq-snapshot\r\n"
_VERSION = 2
HEADER = struct.Struct(f">{len(_MAGIC)}sIQI")  # the magic, the version, and the size and CRC-32 of the contents
SIZES = struct.Struct(">QQQ")  # of the manifest, the variables and the files, which follow in that order
NOT_KEPT = "NotKept"  # the name of the error for a restore by digest, of a snapshot that the sandbox no longer has
_MAX_MANIFEST_BYTES = 16 * 2**20


class Contents(NamedTuple):
    """The three parts."""

    manifest: dict[str, Any]
    variables: memoryview
    files: memoryview

    @property
    def is_version_1(self) -> bool:
        return "folders" not in self.manifest


def seal(contents: Buffer) -> bytes:
    return b"".join((HEADER.pack(_MAGIC, _VERSION, len(contents), zlib.crc32(contents)), contents))


def unseal(data: Buffer) -> memoryview:
    """Return the contents, or raise `Malformed` with what is wrong."""
    view = memoryview(data)
    if not _MAGIC.startswith(view[: len(_MAGIC)].tobytes()):
        raise Malformed("it does not begin as a snapshot does")
    if len(view) < HEADER.size:
        raise Malformed("it is cut short")
    _, version, size, checksum = HEADER.unpack_from(view)
    if version > _VERSION:
        raise Malformed(f"its format is version {version}, which is too new. Upgrade smolagents-briq")
    contents = view[HEADER.size :]
    if len(contents) < size:
        raise Malformed(f"it is cut short, at {len(view):,} of {HEADER.size + size:,} bytes")
    if not version or len(contents) > size or zlib.crc32(contents) != checksum:
        raise Malformed("it is damaged: its header does not match its contents")
    return contents


def split(contents: Buffer) -> Contents:
    """Raises `Malformed`."""
    view = memoryview(contents)
    sizes = SIZES.unpack_from(view) if len(view) >= SIZES.size else None
    if sizes is None or SIZES.size + sum(sizes) != len(view) or sizes[0] > _MAX_MANIFEST_BYTES:
        raise Malformed("its parts do not add up")
    variables_at = SIZES.size + sizes[0]
    files_at = variables_at + sizes[1]
    manifest = expect(parse_json(view[SIZES.size : variables_at]), dict)
    return Contents(manifest, view[variables_at:files_at], view[files_at:])
