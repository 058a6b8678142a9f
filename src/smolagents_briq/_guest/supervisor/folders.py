"""The guest's folders."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from .files import remove_tree


class Folders:
    """Our own state, a `$HOME` with its `tmp`, and the working folder, kept apart below one root.

    `work` may be an absolute path instead. `remove` deletes only the folders that were made here.
    """

    def __init__(self, root: Path, work: str) -> None:
        self.state = root / "state"
        self.work = root / work
        self._root = root
        self._made: list[Path] = []
        for folder in (self.state, root / "home", root / "tmp", self.work):
            with suppress(FileExistsError):
                folder.mkdir()
                self._made.append(folder)

    def remove(self) -> None:
        for folder in self._made:
            remove_tree(folder)
        with suppress(OSError):  # someone else has put something there
            self._root.rmdir()
