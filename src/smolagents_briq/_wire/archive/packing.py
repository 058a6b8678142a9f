"""Reading a file or a folder into an archive, a chunk at a time."""

from __future__ import annotations

import itertools
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from ..parsing import Buffer
from .format import (
    CHUNK_BYTES,
    MAX_DEPTH,
    MAX_ENTRIES,
    MAX_MANIFEST_BYTES,
    MAX_TIME,
    Entry,
    dump_manifest,
    stays_inside,
)

READ_BYTES = 2**20


class CannotPack(ValueError):
    """The file or folder cannot travel as it is. The text gives the reason and the remedy."""


def scan(root: Path, max_bytes: int, left_out: Collection[str] = ()) -> list[Entry]:
    """List a file or a folder, whose own path has no links in it. No contents are read. Raises `CannotPack`.

    `left_out` holds names that are skipped at the top of the folder.
    """
    found = walk(root, lambda entry: entry.path not in left_out)
    entries = within_limits((portable(root, entry) for entry in found), max_bytes)
    folders = {entry.path for entry in entries if entry.kind == "folder"}
    for entry in entries:
        if entry.kind == "link" and not stays_inside(entry, folders):
            raise CannotPack(
                f"the symbolic link {entry.path!r} may lead out of the folder, to {entry.target!r}. "
                "Remove it, or put a copy in its place"
            )
    return entries


def walk(root: Path, keeps: Callable[[Entry], bool] = lambda entry: True) -> Iterator[Entry]:
    """The root, and what is kept of the entries below it. A folder is read after it has been given."""
    pending = [""]
    while pending:
        path = pending.pop()
        try:
            entry = entry_at(root, path)
        except FileNotFoundError:
            if not path:
                raise
            continue  # It has been removed since its folder was read.
        if path and not keeps(entry):
            continue
        if path.count("/") >= MAX_DEPTH:
            raise CannotPack(f"its folders are nested more than {MAX_DEPTH} deep. Flatten them")
        yield entry
        if entry.kind == "folder":
            prefix = f"{path}/" if path else ""
            pending += [prefix + name for name in sorted(os.listdir(f"{root}/{path}"), reverse=True)]


def entry_at(root: Path, path: str) -> Entry:
    """A socket, a FIFO or a device is of the kind "special", which no archive can hold."""
    place = f"{root}/{path}" if path else root
    status = os.lstat(place)
    mode, time = status.st_mode, max(-MAX_TIME, min(status.st_mtime_ns, MAX_TIME))
    if stat.S_ISREG(mode):
        return Entry(path, "executable" if mode & stat.S_IXUSR else "file", status.st_size, "", time)
    if stat.S_ISLNK(mode) and path:
        return Entry(path, "link", target=os.readlink(place).replace(os.sep, "/"))
    return Entry(path, "folder" if stat.S_ISDIR(mode) else "special", time=time)


def portable(root: Path, entry: Entry) -> Entry:
    """An absolute link to a place below the root would mean nothing elsewhere, so it becomes a relative one."""
    if (
        entry.target
        and os.path.isabs(entry.target)
        and Path(real := os.path.realpath(entry.target)).is_relative_to(root)
    ):
        return entry._replace(target=os.path.relpath(real, (root / entry.path).parent).replace(os.sep, "/"))
    return entry


def within_limits(found: Iterable[Entry], max_bytes: int) -> list[Entry]:
    """Raises `CannotPack` at the first entry that an archive cannot take."""
    entries, size = [], 0
    for entry in found:
        if entry.kind == "special" and entry.path:
            raise CannotPack(f"{entry.path!r} is not a regular file, a folder or a link. Remove it")
        if entry.kind == "special":
            raise CannotPack("it is not a regular file or a folder")
        entries.append(entry)
        size += entry.size
        check_size(size, max_bytes)
        if len(entries) > MAX_ENTRIES:
            raise CannotPack(f"it has more than {MAX_ENTRIES:,} files and folders. Take them in parts")
    return entries


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise CannotPack(
            f"it has at least {size:,} bytes, over the limit of {max_bytes:,} (transfer_bytes). "
            "Split or compress it, or raise the limit"
        )


def pack(entries: list[Entry], contents: Callable[[Entry], Iterable[bytes]]) -> Iterator[Buffer]:
    """The chunks of the archive. `contents` is given each file that is not empty, in turn. Raises `CannotPack`."""
    manifest = dump_manifest(entries)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise CannotPack(f"the names of its files take more than {MAX_MANIFEST_BYTES:,} bytes. Take them in parts")
    pieces = (piece for entry in entries if entry.size for piece in contents(entry))
    return _in_chunks(itertools.chain([manifest], pieces))


def read(entry: Entry, file: IO[bytes]) -> Iterator[bytes]:
    """As many bytes as the entry has announced. The file is then closed."""
    left = entry.size
    with file:
        while left and (piece := file.read(min(left, READ_BYTES))):
            left -= len(piece)
            yield piece
    if left:
        raise CannotPack(f"{entry.path or 'the file'} shrank while it was read. Try again when it is at rest")


def _in_chunks(pieces: Iterable[bytes]) -> Iterator[Buffer]:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        while len(chunk) >= CHUNK_BYTES:
            rest = chunk[CHUNK_BYTES:]
            del chunk[CHUNK_BYTES:]
            yield chunk
            chunk = rest
    if chunk:
        yield chunk
