"""Paths in the working folder, confined to it whatever links the code has made there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..._wire.text import printable

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # how a listing shows a byte that is not UTF-8


def locate(root: Path, path: str) -> Path:
    """The place that a caller means by a path. Links are resolved in all of it but its last part."""
    place = Path("/") if path.startswith("/") else root
    for name in Path(path.lstrip("/")).parts:
        unescaped = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), name)
        place /= unescaped if os.path.lexists(place / unescaped) and not os.path.lexists(place / name) else name
    if not place.is_relative_to(root):
        raise ValueError(f"it is outside the working folder, {root}. Have the code copy it there")
    return place if place == root else resolve(root, place.parent) / place.name


def resolve(root: Path, place: Path) -> Path:
    real = Path(os.path.realpath(place))
    if not real.is_relative_to(root):
        raise ValueError("a symbolic link leads out of the working folder. Copy the file into it")
    return real


def open_file(root: Path, place: Path) -> IO[bytes]:
    """Open a resolved place for reading."""
    with _open_folder(root, place.parent) as folder:
        # It is non-blocking in case the file has just been swapped for a FIFO.
        return open(os.open(place.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")


def names(root: Path, place: Path) -> Iterator[str]:
    """All that is in one resolved folder."""
    with _open_folder(root, place) as folder:
        yield from map(printable, os.listdir(folder))


def paths_below(root: Path, place: Path) -> Iterator[str]:
    """All that is below a resolved folder, at any depth, but for folders. A link is listed and not followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        with _open_folder(root, place / prefix) as folder, os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    yield printable(prefix + entry.name)


@contextmanager
def _open_folder(root: Path, place: Path) -> Iterator[int]:
    """Walk down to a resolved place, so that a link made since then is an error and is not followed."""
    folder = os.open(root, _FOLDER)
    try:
        for name in place.relative_to(root).parts:
            parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)
