"""Reading a file or a folder into an archive, a chunk at a time."""

from __future__ import annotations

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

_READ_BYTES = 2**20


class CannotPack(ValueError):
    """The file or folder cannot travel as it is. The text gives the reason and the remedy."""


def scan(root: Path, max_bytes: int, left_out: Collection[str] = ()) -> list[Entry]:
    """List a file or a folder, whose own path has no links in it. No contents are read. Raises `CannotPack`.

    `left_out` holds names that are skipped at the top of the folder.
    """
    entries, size = [], 0
    for entry in _walk(root, "", left_out):
        entries.append(entry)
        size += entry.size
        check_size(size, max_bytes)
        if len(entries) > MAX_ENTRIES:
            raise CannotPack(f"it has more than {MAX_ENTRIES:,} files and folders. Take them in parts")
    folders = {entry.path for entry in entries if entry.kind == "folder"}
    for entry in entries:
        if entry.kind == "link" and not stays_inside(entry, folders):
            raise CannotPack(
                f"the symbolic link {entry.path!r} may lead out of the folder, to {entry.target!r}. "
                "Remove it, or put a copy in its place"
            )
    return entries


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise CannotPack(
            f"it has at least {size:,} bytes, over the limit of {max_bytes:,} (transfer_bytes). "
            "Split or compress it, or raise the limit"
        )


def pack(entries: list[Entry], open_file: Callable[[str], IO[bytes]]) -> Iterator[Buffer]:
    """The chunks of the archive. `open_file` is given each file's path in turn. Raises `CannotPack`."""
    return _in_chunks(_pieces(entries, open_file))


def _walk(root: Path, path: str, left_out: Collection[str] = ()) -> Iterator[Entry]:
    place = os.path.join(root, path) if path else root
    status = os.lstat(place)
    time = max(-MAX_TIME, min(status.st_mtime_ns, MAX_TIME))
    if stat.S_ISREG(status.st_mode):
        yield Entry(path, "executable" if status.st_mode & stat.S_IXUSR else "file", status.st_size, time=time)
    elif stat.S_ISLNK(status.st_mode) and path:
        yield Entry(path, "link", target=_link_target(root, root / path))
    elif stat.S_ISDIR(status.st_mode):
        yield Entry(path, "folder", time=time)
        for name in sorted(set(os.listdir(place)).difference(left_out)):
            if path.count("/") + 1 >= MAX_DEPTH:
                raise CannotPack(f"its folders are nested more than {MAX_DEPTH} deep. Flatten them")
            yield from _walk(root, f"{path}/{name}" if path else name)
    elif path:
        raise CannotPack(f"{path!r} is not a regular file, a folder or a link. Remove it")
    else:
        raise CannotPack("it is not a regular file or a folder")


def _link_target(root: Path, link: Path) -> str:
    """The link's own text, unless that is an absolute path below the root, which would mean nothing elsewhere."""
    target = os.readlink(link)
    if os.path.isabs(target) and Path(real := os.path.realpath(target)).is_relative_to(root):
        target = os.path.relpath(real, link.parent)
    return target.replace(os.sep, "/")


def _pieces(entries: list[Entry], open_file: Callable[[str], IO[bytes]]) -> Iterator[bytes]:
    manifest = dump_manifest(entries)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise CannotPack(f"the names of its files take more than {MAX_MANIFEST_BYTES:,} bytes. Take them in parts")
    yield manifest
    for entry in entries:
        if left := entry.size:
            with open_file(entry.path) as file:
                while left and (piece := file.read(min(left, _READ_BYTES))):
                    left -= len(piece)
                    yield piece
            if left:
                raise CannotPack(
                    f"{entry.path or 'the file'} shrank while it was read. Try again when it is at rest"
                )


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
