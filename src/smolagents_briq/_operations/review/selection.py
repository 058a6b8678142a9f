"""What of a folder goes into the sandbox: all of it, or what git would not ignore."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..._backends.workdirs import open_resolved
from ..._limits import Limits
from ..._wire.archive.format import Entry
from ..._wire.archive.ignoring import IgnoreRules, folders_above
from ..._wire.archive.packing import CannotPack, portable, scan, walk, within_limits
from .ignore_files import read_global_excludes, read_info_exclude, read_rules
from .repositories import Place, Repository, Settings, git_folder_of, shared_folder_of, users_settings


@dataclass
class Selection:
    """The entries of an upload, and the rules by which the others stayed behind."""

    root: Path
    entries: list[Entry]
    rules: IgnoreRules
    places: dict[str, Place] = field(default_factory=dict)  # of the files that are not at their own paths

    def open(self, path: str) -> IO[bytes]:
        place = self.places.get(path, f"{self.root}/{path}")
        return io.BytesIO(place) if isinstance(place, bytes) else open_resolved(place)


def select_all(root: Path, limits: Limits) -> Selection:
    try:
        selection = Selection(root, scan(root, limits.transfer_bytes), IgnoreRules())
    except CannotPack as error:
        if os.path.lexists(root / ".git") or os.path.lexists(root / ".gitignore"):
            raise CannotPack(f"{error}. With gitignore=True, what git ignores stays behind") from None
        raise
    for entry in selection.entries:
        if entry.path.rpartition("/")[2] == ".git":
            _note_git_folders(selection, (root / entry.path).parent)
    if (git_folder := git_folder_of(root)) and not git_folder.is_relative_to(root):
        warnings.warn(
            f"git will not work in the sandbox's copy of {root}, a worktree or a submodule whose repository is at "
            f"{git_folder}. Upload it with gitignore=True, which brings that along.",
            stacklevel=1,
        )
    return selection


def select_as_git(root: Path, limits: Limits) -> Selection:
    return _GitWalk(root, limits.transfer_timeout).select(limits.transfer_bytes)


class _GitWalk:
    """Walks a folder, and reads each ignore file and each repository's index when it comes to them."""

    def __init__(self, root: Path, timeout: float) -> None:
        self._selection = Selection(root, [], IgnoreRules())
        self._root = root
        self._timeout = timeout
        self._tracked: set[str] = set()
        self._tracked_folders: set[str] = set()
        self._settings: dict[str, Settings] = {}  # of the repository that each folder is in

    def select(self, max_bytes: int) -> Selection:
        selection, root = self._selection, self._root
        if not git_folder_of(root):
            if (root / ".git").is_file():
                raise CannotPack(
                    "its .git file leads to no repository. Run `git worktree repair`, or remove the file"
                )
            if not self._join_repository_above():
                settings = self._settings[""] = users_settings(self._timeout)
                selection.rules = IgnoreRules()
                selection.rules.rules[""] = read_global_excludes(root, settings, [])
        entries = within_limits(self._walk(), max_bytes)
        # A folder that held only ignored files stays behind with them.
        wanted = {
            entry.path
            for entry in entries
            if entry.kind != "folder" or entry.path in selection.places or not os.listdir(root / entry.path)
        }
        wanted |= folders_above(wanted)
        selection.entries = [entry for entry in entries if entry.path in wanted]
        return selection

    def _join_repository_above(self) -> bool:
        """Take the rules and the index of the repository that the root is in, unless it ignores the whole root."""
        root, rules = self._root, self._selection.rules
        for top in root.parents:
            if git_folder := git_folder_of(top):
                break
        else:
            return False
        repository, lead = Repository(top, git_folder, self._timeout), root.relative_to(top).as_posix()
        self._begin_repository(repository, "")
        for folder in folders_above([lead]):
            self._read_gitignore(top / folder, folder, repository.settings)
        tracked = [path.removeprefix(f"{lead}/") for path in repository.tracked if path.startswith(f"{lead}/")]
        if not tracked and rules.ignores(lead, is_folder=True):
            return False
        rules.lead, self._settings[""] = f"{lead}/", repository.settings
        self._track("", tracked)
        return True

    def _walk(self) -> Iterator[Entry]:
        for entry in walk(self._root, self._keeps):
            yield entry if entry.path in self._tracked else portable(self._root, entry)
            if entry.kind == "folder":
                yield from self._enter(entry.path)

    def _keeps(self, entry: Entry) -> bool:
        rules, path = self._selection.rules, entry.path
        if entry.kind == "special" or path.rpartition("/")[2] == ".git":  # `_enter` gives the parts of a .git.
            return False
        if path in self._tracked or path in self._tracked_folders:
            return True
        return not (rules.is_gits_own(path) or rules.ignores(path, entry.kind == "folder"))

    def _enter(self, path: str) -> Iterator[Entry]:
        """Read a folder's rules. If a repository begins there, give the entries of its `.git`."""
        folder, key = self._root / path, (self._selection.rules.lead + path).rstrip("/")
        if path not in self._tracked_folders and (git_folder := git_folder_of(folder)):
            repository, prefix = Repository(folder, git_folder, self._timeout), f"{path}/".lstrip("/")
            self._settings[path] = repository.settings
            self._begin_repository(repository, key)
            self._track(prefix, repository.tracked)
            _note_git_folders(self._selection, folder)
            for entry, place in repository.parts():
                if (whole := f"{prefix}.git/{entry.path}".rstrip("/")) not in self._selection.places:
                    self._selection.places[whole] = place
                    yield entry._replace(path=whole)
        elif path:
            self._settings[path] = self._settings[path.rpartition("/")[0]]
        self._read_gitignore(folder, key, self._settings[path])

    def _begin_repository(self, repository: Repository, key: str) -> None:
        rules, settings = self._selection.rules, repository.settings
        rules.tops.add(key)
        rules.rules[key] = read_global_excludes(repository.top, settings, repository.own_settings)
        rules.rules[key] += read_info_exclude(repository.shared_folder, settings)

    def _read_gitignore(self, folder: Path, key: str, settings: Settings) -> None:
        file = folder / ".gitignore"
        if not file.is_symlink() and (found := read_rules(file, settings)):  # git follows no link here either.
            self._selection.rules.rules.setdefault(key, []).extend(found)

    def _track(self, prefix: str, paths: list[str]) -> None:
        whole = [prefix + path for path in paths]
        self._tracked.update(whole)
        self._tracked_folders |= folders_above(whole)


def _note_git_folders(selection: Selection, checkout: Path) -> None:
    """A `.git` file or link can lead to a folder of any name, whose hooks git runs all the same."""
    if git_folder := git_folder_of(checkout):
        for folder in (git_folder, shared_folder_of(git_folder)):
            if selection.root in folder.parents and folder.name != ".git":
                selection.rules.git_folders.add(folder.relative_to(selection.root).as_posix())
