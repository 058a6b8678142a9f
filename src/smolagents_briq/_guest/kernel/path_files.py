"""The .pth files of packages that are installed while the kernel runs. Python reads those only as it starts."""

from __future__ import annotations

import os
import site
import sys
from contextlib import suppress


class PathFiles:
    """Knows the ones that have been read, which at first are all that there are."""

    def __init__(self) -> None:
        self._versions = {entry: (0, 0) for entry in sys.path if entry.endswith("site-packages")}
        self._read: set[tuple[str, str, int]] = set()
        self._find_new()

    def read_new(self) -> None:
        for folder, name, _ in self._find_new():
            site.addpackage(folder, name, None)

    def _find_new(self) -> list[tuple[str, str, int]]:
        """This runs before every action, so it lists only the folders that have changed."""
        found = set()
        for folder, known in self._versions.items():
            with suppress(FileNotFoundError):  # The host has installed nothing yet, or the code's pip is at work.
                stat = os.stat(folder)
                if (version := (stat.st_ino, stat.st_mtime_ns)) != known:
                    names = [name for name in os.listdir(folder) if name.endswith(".pth") and name[0] != "."]
                    found |= {(folder, name, os.stat(f"{folder}/{name}").st_mtime_ns) for name in names}
                    self._versions[folder] = version
        new = sorted(found - self._read)
        self._read |= found
        return new
