"""Comparing a folder with what was uploaded to it, by the hashes that git gives to contents."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..parsing import Buffer, dump_json_in_pieces
from .format import Entry
from .ignoring import IgnoreRules, folders_above
from .packing import READ_BYTES, portable, walk, within_limits

# The file may just have been swapped for a link or a FIFO.
_READING = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Version(NamedTuple):
    """What a file or a link holds. The contents of a link are its target."""

    kind: str
    size: int
    digest: str

    @classmethod
    def of(cls, kind: str, data: bytes) -> Version:
        digest = start_digest(len(data))
        digest.update(data)
        return cls(kind, len(data), digest.hexdigest())


class Expectation:
    """The versions that a folder in the sandbox holds if the code has changed nothing, and what does not count."""

    def __init__(self, versions: dict[str, Version], rules: IgnoreRules) -> None:
        self.versions = versions
        self._rules = rules
        self._folders = folders_above(versions)

    def dump(self) -> bytes:
        rows = [(path, *version) for path, version in self.versions.items()]
        return dump_json_in_pieces([rows, self._rules.dump()])

    @classmethod
    def load(cls, data: Buffer) -> Expectation:
        rows, rules = json.loads(bytes(data))
        return cls({path: Version(*version) for path, *version in rows}, IgnoreRules.load(rules))

    def covers(self, entry: Entry) -> bool:
        """Whether a change to this entry counts. One to a file that was uploaded always does."""
        is_folder = entry.kind == "folder"
        if entry.kind != "special" and entry.path in (self._folders if is_folder else self.versions):
            return True
        is_left_out = entry.kind == "special" or self._rules.is_gits_own(entry.path)
        return not (is_left_out or self._rules.ignores(entry.path, is_folder))

    def compare(self, root: Path, max_bytes: int, left_out: Collection[str]) -> tuple[list[str], list[Entry]]:
        """The paths that are gone, and the entries of an archive of what is new or changed. Raises `CannotPack`."""
        missing = dict(self.versions)
        folders: list[Entry] = []

        def differs(entry: Entry) -> bool:
            if entry.kind == "folder":
                folders.append(entry)
                return False
            return not holds(root, entry, missing.pop(entry.path, None))

        found = walk(root, lambda entry: entry.path not in left_out and self.covers(entry))
        changed = within_limits((portable(root, entry) for entry in found if differs(entry)), max_bytes)
        needed = folders_above(entry.path for entry in changed)
        entries = [*(folder for folder in folders if folder.path in needed), *changed]
        return list(missing), within_limits(entries, max_bytes)


def start_digest(size: int) -> hashlib._Hash:
    """git's hash of a blob, which a binary patch has to name."""
    return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def holds(root: Path, entry: Entry, version: Version | None) -> bool:
    """Whether this entry of a folder is that version. The contents decide, since times can be set at will."""
    if version is None or entry.kind != version.kind:
        return False
    if entry.kind == "link":
        return Version.of("link", os.fsencode(entry.target)) == version
    if entry.size != version.size:
        return False
    digest, left = start_digest(entry.size), entry.size
    descriptor = os.open(f"{root}/{entry.path}", _READING)
    try:
        while left and (piece := os.read(descriptor, min(left, READ_BYTES))):
            digest.update(piece)
            left -= len(piece)
    finally:
        os.close(descriptor)
    return digest.hexdigest() == version.digest
