"""Removing folders that the code has written in."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def remove_tree(folder: Path) -> None:
    """Remove what the code has left, which may be read-only, nested without end, or a link to the user's files."""
    while os.path.lexists(folder):
        with suppress(FileNotFoundError):  # A process that is still dying has removed something first.
            _remove(folder)


def _remove(folder: Path) -> None:
    if folder.is_symlink() or not folder.is_dir():
        return folder.unlink()
    folder.chmod(stat.S_IRWXU)
    pending = [folder]
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry, stat.S_IRWXU)
                pending.append(Path(entry).rename(folder / os.urandom(8).hex()))  # No path grows too long.
            else:
                os.unlink(entry)
    shutil.rmtree(folder)
