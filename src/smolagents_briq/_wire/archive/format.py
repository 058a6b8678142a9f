"""The layout of an archive, and the rules that each one obeys. There is no I/O here.

    <8 bytes: the manifest's length> <the manifest: a JSON list of entries> <the files' contents, in that order>

The whole manifest is checked before anything is written. Unlike tar, the format has no way to describe a device,
a hard link, an owner or a setuid bit.
"""

from __future__ import annotations

import os
import re
import struct
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ..parsing import Buffer, Malformed, dump_json, expect, parse_json

CHUNK_BYTES = 8 * 2**20  # An archive travels in messages of this size, and only the last is shorter.
MAX_ENTRIES = 250_000
MAX_DEPTH = 100
MAX_TIME = 2**63 - 1
MAX_MANIFEST_BYTES = 32 * 2**20

_LENGTH = struct.Struct(">Q")
_IS_WINDOWS = os.name == "nt"
_NOT_A_NAME = re.compile(r"\A\.{0,2}\Z|[\0\ud800-\udc7f\udd00-\udfff]")  # Other surrogates stand for raw bytes.
_NOT_A_WINDOWS_NAME = re.compile(r"[\\:]|[. ]\Z|\A(con|prn|aux|nul|com.|lpt.|conin\$|conout\$) *(\.|\Z)", re.I)


class Entry(NamedTuple):
    """One file, folder or link. The first entry is the root, whose path is empty, and a folder precedes its own."""

    path: str  # relative to the root, with slashes
    kind: str  # "folder", "file", "executable" or "link"
    size: int = 0
    target: str = ""  # of a link
    time: int | None = None  # of its last change, in nanoseconds since 1970; None for whenever it arrives


def dump_manifest(entries: Sequence[Entry]) -> bytes:
    manifest = dump_json(entries)
    return _LENGTH.pack(len(manifest)) + manifest


def check_name(name: str) -> None:
    if _NOT_A_NAME.search(name):
        raise Malformed(f"{name!r:.100} is not a file's name")
    if _IS_WINDOWS and _NOT_A_WINDOWS_NAME.search(name):
        raise OSError(f"{name!r:.100} cannot be a file's name on Windows. Rename it in the sandbox.")


def stays_inside(link: Entry, folders: Container[str]) -> bool:
    """Whether a link is sure to lead to a place below the root, given that all other links do."""
    steps = link.target.split("/")
    if not steps[0] or len(steps) > 2 * MAX_DEPTH:
        return False
    position = link.path.split("/")[:-1]
    for step in steps:
        if step == "..":
            # After a step through another link, ".." would climb from wherever that one leads.
            if not position or "/".join(position) not in folders:
                return False
            position.pop()
        elif step not in ("", "."):
            check_name(step)
            position.append(step)
    return True


class ArchiveReader:
    """Takes an archive in pieces of any size. It raises `Malformed` for one that breaks a rule or a limit.

    Unless it `confines_links`, a link may have any target.
    """

    def __init__(self, max_bytes: int, confines_links: bool = True) -> None:
        self.confines_links = confines_links
        self.entries: list[Entry] = []  # empty until the whole manifest has arrived
        self._max_bytes = max_bytes
        self._head = bytearray()
        self._unfinished: deque[Entry] = deque()  # the files whose contents are still to come
        self._received = 0  # of the first of those

    @property
    def is_complete(self) -> bool:
        return bool(self.entries) and not self._unfinished

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def feed(self, data: Buffer) -> list[tuple[Entry, memoryview]]:
        """The parts of files that the data holds, in order."""
        return list(self._split(memoryview(data) if self.entries else self._read_manifest(data)))

    def _read_manifest(self, data: Buffer) -> memoryview:
        """Return what follows the manifest, once all of that is here."""
        self._head += data
        if len(self._head) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._head)
            if length > MAX_MANIFEST_BYTES:
                raise Malformed("the list of files is too long")
            if len(self._head) >= _LENGTH.size + length:
                rest, self._head = memoryview(self._head)[_LENGTH.size :], bytearray()
                self.entries = _parse_manifest(rest[:length], self._max_bytes, self.confines_links)
                self._unfinished.extend(entry for entry in self.entries if entry.size)
                return rest[length:]
        return memoryview(b"")

    def _split(self, data: memoryview) -> Iterator[tuple[Entry, memoryview]]:
        while data:
            if not self._unfinished:
                raise Malformed("bytes follow the last file")
            entry = self._unfinished[0]
            part = data[: entry.size - self._received]
            data = data[len(part) :]
            self._received += len(part)
            if self._received == entry.size:
                self._unfinished.popleft()
                self._received = 0
            yield entry, part


def _parse_manifest(data: Buffer, max_bytes: int, confines_links: bool) -> list[Entry]:
    rows = expect(parse_json(data), list)
    if not 0 < len(rows) <= MAX_ENTRIES:
        raise Malformed(f"an archive holds from 1 to {MAX_ENTRIES:,} entries")
    entries = [_parse_entry(row) for row in rows]
    root = entries[0]
    if root.path or root.kind == "link":
        raise Malformed("the root is not a file or a folder")
    if sum(entry.size for entry in entries) > max_bytes:
        raise Malformed("the files are over their size limit")
    if len({entry.path for entry in entries}) < len(entries):
        raise Malformed("a path is repeated")
    folders = {""} if root.kind == "folder" else set()
    for entry in entries[1:]:
        parent, _, name = entry.path.rpartition("/")
        check_name(name)
        if parent not in folders or entry.path.startswith("/") or entry.path.count("/") >= MAX_DEPTH:
            raise Malformed(f"{entry.path!r:.100} is not in one of the archive's folders")
        if entry.kind == "folder":
            folders.add(entry.path)
    if confines_links and not all(stays_inside(entry, folders) for entry in entries if entry.kind == "link"):
        raise Malformed("a link may lead out of the folder")
    return entries


def _parse_entry(row: object) -> Entry:
    match row:
        case [str(path), str(kind), int(size), str(target), int() | None as time] if type(size) is int:
            if abs(time or 0) > MAX_TIME:
                raise Malformed("a time is out of range")
            is_file = kind in ("file", "executable") and size >= 0 and not target
            if is_file or (kind, size, target) == ("folder", 0, "") or (kind, size) == ("link", 0):
                return Entry(path, kind, size, target, time)
    raise Malformed("an entry is not a file, a folder or a link")
