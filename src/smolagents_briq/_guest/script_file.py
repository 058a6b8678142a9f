"""The file that `__file__` names, which is in the working folder only while its action runs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


class ScriptFile:
    """Keeps a link to the file among our own state, so that the supervisor can remove it if the kernel cannot."""

    def __init__(self, state: Path) -> None:
        self._link = state / "script"

    def write(self, path: Path, source: bytes) -> None:
        """A full disk, or a file of the user's with that name, must not keep the action from running."""
        with suppress(OSError), path.open("xb") as file:
            self._link.symlink_to(path)
            file.write(source)

    def remove(self) -> None:
        with suppress(OSError):
            path = self._link.readlink()
            self._link.unlink()
            path.unlink()
