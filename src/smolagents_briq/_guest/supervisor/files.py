"""Transfers, confined to the working folder whatever links the code has made in it."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._wire.parsing import Buffer, printable

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def write(root: Path, path: str, data: Buffer) -> None:
    target = root / path
    draft = f".upload-{os.urandom(8).hex()}"
    with _open_folder(root, _resolve(root, target.parent), create=True) as folder:
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
                file.write(data)
            os.rename(draft, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)


def read(root: Path, path: str, limit: int) -> bytes:
    target = _resolve(root, root / path)
    with _open_folder(root, target.parent) as folder:
        name = target.name or "."
        if not stat.S_ISREG(os.stat(name, dir_fd=folder).st_mode):
            raise ValueError("it is not a regular file")
        # Non-blocking, in case it has just been swapped for a FIFO.
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise ValueError(
                    f"it is {size:,} bytes, over the limit of {limit:,} (transfer_bytes). Split or compress it"
                )
            return file.read(size)


def names(root: Path, path: str) -> list[str]:
    with _open_folder(root, _resolve(root, root / path)) as folder:
        return sorted(map(printable, os.listdir(folder)))


def remove_tree(folder: Path) -> None:
    with suppress(FileNotFoundError):
        folder.chmod(0o700)
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)  # the code may have made it read-only
        shutil.rmtree(folder)


def _resolve(root: Path, path: Path) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise ValueError("a symbolic link leads out of the working folder. Copy the file into it")
    return real.relative_to(root)


@contextmanager
def _open_folder(root: Path, path: Path, create: bool = False) -> Iterator[int]:
    """Walk down a resolved path, so that a link made since is an error and is not followed."""
    if create:
        root.mkdir(exist_ok=True)
    folder = os.open(root, _FOLDER)
    try:
        for name in path.parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)
