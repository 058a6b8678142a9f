"""Which paths of a folder git would ignore, by rules that the host has read. There is no I/O here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

# A disk may take any of these for ".git": another case, the name with marks that HFS+ skips, and on NTFS its
# short name, or the name with dots, spaces or a stream after it. A backslash parts names there too.
_SKIPPED = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]*"
_DOT_GIT = _SKIPPED.join(["", r"\.", "g", "i", "t", ""])
_GIT_FOLDER = re.compile(rf"(\A|[/\\])({_DOT_GIT}|git~[0-9]+)[. ]*(\Z|[/\\:])", re.IGNORECASE)
_compile = functools.lru_cache(4096)(re.compile)


class Rule(NamedTuple):
    """One or more lines of an ignore file."""

    regex: str  # for bytes, as git's patterns are, and written in Latin-1
    is_negated: bool
    is_for_folders: bool
    is_anchored: bool  # whether it is matched with the path from its file's folder, and not with a name
    is_private: bool = False  # from a file that could be any of the host's, so the sandbox must not see it


class IgnoreRules:
    """The ignore files that bear on a folder. With none, only git's own folders are left out.

    The folder may lie inside its repository, at `lead`. The keys of `rules` and `tops` are paths from there.
    """

    def __init__(self, lead: str = "") -> None:
        self.lead = lead  # empty, or with a slash at its end
        self.rules: dict[str, list[Rule]] = {}  # by folder, with the strongest last
        self.tops = {""}  # where repositories begin, in which the rules from above do not hold
        self.git_folders: set[str] = set()  # those that go by another name, as paths from the folder itself
        self._verdicts: dict[str, bool] = {}  # on folders

    def dump(self) -> list[Any]:
        return [self.lead, self.rules, list(self.tops), list(self.git_folders)]

    @classmethod
    def load(cls, dumped: list[Any]) -> IgnoreRules:
        lead, rules, tops, git_folders = dumped
        loaded = cls(lead)
        loaded.rules = {folder: [Rule(*row) for row in rows] for folder, rows in rules.items()}
        loaded.tops, loaded.git_folders = set(tops), set(git_folders)
        return loaded

    def without_private(self) -> IgnoreRules:
        rules = {folder: [rule for rule in rules if not rule.is_private] for folder, rules in self.rules.items()}
        return self.load([self.lead, rules, self.tops, self.git_folders])

    def is_gits_own(self, path: str) -> bool:
        return is_in_dot_git(path) or any(f"{path}/".startswith(f"{folder}/") for folder in self.git_folders)

    def ignores(self, path: str, is_folder: bool) -> bool:
        return self._ignores(self.lead + path, is_folder)

    def _ignores(self, path: str, is_folder: bool) -> bool:
        folder, _, name = path.rpartition("/")
        if folder not in self.tops:  # Nothing can be taken back out of a folder that is ignored.
            if folder not in self._verdicts:
                self._verdicts[folder] = self._ignores(folder, True)
            if self._verdicts[folder]:
                return True
        while True:
            for rule in reversed(self.rules.get(folder, ())):
                if is_folder or not rule.is_for_folders:
                    subject = path[len(folder) :].lstrip("/") if rule.is_anchored else name
                    if _compile(rule.regex.encode("latin-1")).match(os.fsencode(subject)):
                        return not rule.is_negated
            if folder in self.tops:
                return False
            folder = folder.rpartition("/")[0]


def is_in_dot_git(path: str) -> bool:
    """Whether any name in the path is ".git", however that is spelled."""
    return _GIT_FOLDER.search(path) is not None


def folders_above(paths: Iterable[str]) -> set[str]:
    """Each folder that holds one of these paths, at any depth. The root is among them."""
    folders = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in folders:
            folders.add(path)
    return folders
