"""What the code has changed in an uploaded folder, as a value."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .applying import Change, apply


@dataclass(frozen=True, repr=False)
class Changes:
    """What `changes` found. It holds the new contents, so it needs no sandbox. It is false if there is nothing."""

    diff: str
    """A patch that `git apply` takes, and that is safe to print."""
    _folder: Path
    _changes: tuple[Change, ...]
    _applied: list[Change] = field(compare=False)  # where the executor learns that its starting point has moved

    @property
    def added(self) -> list[str]:
        """The new files and links, as sorted paths from the folder."""
        return [change.path for change in self._changes if not change.old]

    @property
    def modified(self) -> list[str]:
        """Those with other contents, another executable bit or another target."""
        return [change.path for change in self._changes if change.old and change.new]

    @property
    def deleted(self) -> list[str]:
        """Those that are gone."""
        return [change.path for change in self._changes if not change.new]

    def apply(self) -> None:
        """Write these changes to the folder that was uploaded. This blocks, and is safe to repeat.

        Raises `ValueError`, and writes nothing, if one of these files has been changed there since the upload,
        or if a new link would lead out of the folder.
        """
        apply(self._folder, self._changes)
        self._applied.extend(self._changes)

    def __bool__(self) -> bool:
        return bool(self._changes)

    def __repr__(self) -> str:
        groups = {"modified": self.modified, "added": self.added, "deleted": self.deleted}
        return ", ".join(f"{len(paths)} {word}" for word, paths in groups.items() if paths) or "no changes"
