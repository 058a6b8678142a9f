"""The guest's folders."""

from __future__ import annotations

from pathlib import Path

from ..snapshots import folders
from .mount_links import MountLinks
from .options import Options


class Folders:
    """Our own state, a `$HOME` with its `tmp`, and the working folder, kept apart below one root.

    `work` may be an absolute path instead.
    `mounts` gives the real path of each of the user's read-only folders, by its name in the working folder.
    `saved` has those that a snapshot holds.
    """

    def __init__(self, root: Path, work: str, options: Options) -> None:
        self.state = root / "state"
        self.work = root / work
        self.is_users_own = options.is_workdir
        self.mounts = {name: root / path for name, path in options.mounts.items()}
        for folder in (self.state, root / "home", root / "tmp", self.work):
            folder.mkdir(exist_ok=True)
        elsewhere = {name: str(path) for name, path in self.mounts.items() if path != self.work / name}
        self._links = MountLinks(self.work, elsewhere) if elsewhere else None
        self.saved = folders.find_folders(
            None if self.is_users_own else self.work.resolve(), self.state, self.mounts
        )

    def unlink_mounts(self) -> None:
        if self._links:
            self._links.release()
