"""The links that stand for mounts in a working folder, which may be the user's own and serve several sandboxes."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_MARK = "/./."  # It ends the target of each of our links, and so tells them from the user's.


class MountLinks:
    """Holds a shared lock on the folder while the links are in use. The last holder removes them."""

    def __init__(self, work: Path, targets: dict[str, str]) -> None:
        """Raises `FileExistsError` if something else has one of the names."""
        remove_unused(work)
        self._work = work
        self._lock = os.open(work, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        for name, target in targets.items():
            link = work / name
            with suppress(FileExistsError):
                os.symlink(target + _MARK, link)
            if not link.is_symlink() or os.readlink(link) != target + _MARK:
                self.release()
                raise FileExistsError(
                    f"The workdir already has something named {name!r}. Remove it, or give the mount another name."
                )

    def release(self) -> None:
        os.close(self._lock)
        remove_unused(self._work)


def remove_unused(work: Path) -> None:
    """Remove our links, unless a sandbox is using the folder."""
    with suppress(OSError):
        folder = os.open(work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for entry in os.scandir(folder):
                if entry.is_symlink() and os.readlink(entry.name, dir_fd=folder).endswith(_MARK):
                    os.unlink(entry.name, dir_fd=folder)
        finally:
            os.close(folder)
