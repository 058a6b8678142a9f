"""Writing reviewed changes to the host's folder.

Each path may hold its old version or its new one, so a second call finishes what a first has begun.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..._backends import workdirs
from ..._wire.archive.comparing import Version, holds
from ..._wire.archive.format import Entry, stays_inside
from ..._wire.archive.ignoring import folders_above, is_in_dot_git
from ..._wire.archive.packing import entry_at, walk
from ..._wire.archive.replacing import bytecode_of, draft_in, is_folder, keep_permissions

_MAX_NAMED = 50


class Change(NamedTuple):
    """One path, from one version to another. There is no version where there is no file or link."""

    path: str
    old: Version | None
    new: Version | None
    data: bytes  # of the new version


def apply(root: Path, changes: Sequence[Change]) -> None:
    if changes:
        patch = _Patch(root, changes)
        patch.check()
        with draft_in(root) as draft:
            patch.write(draft)


class _Patch:
    def __init__(self, root: Path, changes: Sequence[Change]) -> None:
        self._root = root
        self._changes = {change.path: change for change in changes}
        self._needed_folders = folders_above(change.path for change in changes if change.new)
        self._stale_bytecode = self._find_bytecode()
        self._to_remove = self._stale_bytecode | {root / change.path for change in changes if not change.new}

    def check(self) -> None:
        root, changes = self._root, self._changes.values()
        if not (_is_real(root) and root.is_dir()):
            raise ValueError(f"Nothing was applied, since the folder {root} has been moved or removed.")
        if is_in_dot_git(root.as_posix()):
            raise ValueError(
                f"Nothing was applied, since {root} is in a .git folder, whose contents git would run."
            )
        for workdir in workdirs.in_use().values():
            if any((root / change.path).is_relative_to(workdir) for change in changes):
                raise ValueError(
                    f"Nothing was applied, since a sandbox is running in the workdir {workdir}, and its code "
                    "could redirect the writes. Close that executor first."
                )
        if paths := [change.path for change in changes if not self._is_undisturbed(change)]:
            raise ValueError(
                f"Nothing was applied, since these have changed in {root} since the upload, or something else is "
                f"in their place: {_list(paths)}. Undo that, or merge the diff by hand."
            )
        if paths := [change.path for change in changes if self._leads_out(change)]:
            raise ValueError(
                f"Nothing was applied, since these links may lead out of {root} or into .git: {_list(paths)}. "
                "Have the code remove them, or pass the diff to `git apply` if you do want them."
            )

    def write(self, draft: Path) -> None:
        """All is written to the draft first, so that a full disk changes nothing."""
        arriving = [change for change in self._changes.values() if change.new]
        arriving.sort(key=_is_link)  # Links come last, for disks to which two names are the same.
        for number, change in enumerate(arriving):
            self._prepare(change, draft / str(number))
        for file in self._stale_bytecode:
            with suppress(FileNotFoundError, PermissionError):  # It may be another user's.
                file.unlink()
        for change in self._changes.values():
            if not change.new:
                self._delete(change.path)
        for number, change in enumerate(arriving):
            self._put(change, draft / str(number))

    def _is_undisturbed(self, change: Change) -> bool:
        for folder in sorted(folders_above([change.path])):
            if not (is_folder(self._root / folder) and _is_real(self._root / folder)):
                # So the path holds nothing. A file or a link on the way to it must be one of the changes.
                is_clear = folder in self._changes or not os.path.lexists(self._root / folder)
                return is_clear and None in (change.old, change.new)
        place = self._root / change.path
        if not os.path.lexists(place):
            return None in (change.old, change.new)
        if not is_folder(place):
            entry = entry_at(self._root, change.path)
            return holds(self._root, entry, change.old) or holds(self._root, entry, change.new)
        if not change.new:
            return change.path in self._needed_folders
        # A folder may become a file or a link if nothing would be left in it.
        inside = (place / entry.path for entry in walk(place) if entry.kind != "folder")
        return not change.old and all(path in self._to_remove for path in inside)

    def _leads_out(self, change: Change) -> bool:
        if not _is_link(change):
            return False
        link = Entry(change.path, "link", target=os.fsdecode(change.data))
        if not stays_inside(link, folders_above([link.path])) or is_in_dot_git(link.target):
            return True
        end = Path(os.path.realpath((self._root / link.path).parent / link.target))  # through the user's own links
        return not end.is_relative_to(self._root) or is_in_dot_git(end.as_posix())

    def _prepare(self, change: Change, file: Path) -> None:
        assert change.new is not None
        if _is_link(change):
            file.symlink_to(os.fsdecode(change.data))
        else:
            file.touch(0o777 if change.new.kind == "executable" else 0o666)  # less the umask
            file.write_bytes(change.data)
            if change.old:
                keep_permissions(self._root / change.path, file, stays_executable=False)

    def _find_bytecode(self) -> set[Path]:
        """What Python has cached for the files that change."""
        places = {self._root / path for path in self._changes}
        names = defaultdict(set)
        for place in places:
            names[place.parent].add(place.name)
        return {file for folder in filter(_is_real, names) for file in bytecode_of(folder, names[folder])} - places

    def _delete(self, path: str) -> None:
        """Folders that this empties go too, as they do with git."""
        place = self._root / path
        # An earlier call may already have put a link on the way to it, or a folder in its place.
        if not _is_real(place.parent) or is_folder(place):
            return
        with suppress(FileNotFoundError, NotADirectoryError):
            place.unlink()
        for folder in sorted(folders_above([path]) - self._needed_folders, reverse=True):
            with suppress(OSError):  # It holds something else, or is gone already.
                (self._root / folder).rmdir()

    def _put(self, change: Change, file: Path) -> None:
        place = self._root / change.path
        if not _is_real(place.parent):
            raise ValueError(f"Only a part was applied, since a link has appeared on the way to {change.path!r}.")
        place.parent.mkdir(parents=True, exist_ok=True)
        if is_folder(place):
            for folder, _, _ in os.walk(place, topdown=False):
                os.rmdir(folder)
        file.replace(place)


def _is_link(change: Change) -> bool:
    return change.new is not None and change.new.kind == "link"


def _is_real(path: Path) -> bool:
    """Whether there is no link on the way to it."""
    return Path(os.path.realpath(path)) == path


def _list(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(map(repr, paths[:_MAX_NAMED])) + more
