"""The folders whose files a snapshot holds: those in which nobody but the code keeps any."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

WORK, HOME, TEMPORARY, SYSTEM_TEMPORARY = "work", "home", "tmp", "system-tmp"
_VARIABLES = (("HOME", "/root"), ("TMPDIR", "/tmp"))


@dataclass(frozen=True)
class Folder:
    """One of the code's folders, with names at its top that a snapshot treats apart."""

    path: Path
    excluded: frozenset[str]  # neither saved nor changed
    first: frozenset[str]  # there before the sandbox started, and so never deleted for being absent

    def names(self) -> list[str]:
        is_there = self.path.is_dir() and not self.path.is_symlink()
        return sorted(set(os.listdir(self.path)) - self.excluded) if is_there else []


def find_folders(work: Path | None, state: Path, mounts: Collection[str]) -> dict[str, Folder]:
    """What an image has in the working folder is saved with it. What it has in the others is left alone."""
    paths = ({WORK: work} if work else {}) | _find_others(state.parent, work)
    record = state / "first-files.json"  # on disk, since a cold wake starts another supervisor
    if not record.exists():
        record.write_text(json.dumps({name: os.listdir(path) for name, path in paths.items()}))
    first = json.loads(record.read_text())
    others = [*paths.values(), *(Path(path).resolve() for path in (state, sys.prefix, sys.base_prefix))]
    folders = {}
    for name, path in paths.items():
        ours = {other.relative_to(path).parts[0] for other in others if path in other.parents}
        excluded = {*ours, *(mounts if name == WORK else first.get(name, ()))}
        folders[name] = Folder(path, frozenset(excluded), frozenset(first.get(name, ())))
    return folders


def _find_others(root: Path, work: Path | None) -> dict[str, Path]:
    home, temporary = (Path(os.environ.get(name) or default).resolve() for name, default in _VARIABLES)
    # On briq, where the whole machine is the sandbox, our root is a hidden folder in the real home.
    is_whole_machine = root.parent == home and root.name.startswith(".")
    paths = {
        name: path
        for name, path in ((HOME, home), (TEMPORARY, temporary))
        if (is_whole_machine or path == root / name) and path.is_dir() and path not in (work, Path("/"))
    }
    if os.getpid() == 1 and Path("/tmp") not in (*paths.values(), work):  # bubblewrap has made it for us.
        paths[SYSTEM_TEMPORARY] = Path("/tmp")
    return paths
