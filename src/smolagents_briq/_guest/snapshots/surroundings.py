"""What the code has changed in its process besides its variables, and the record of that which comes first."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import settings
from .clues import Clues, find_clues

_MAX_UNREAD_CHARS = 100_000


class Surroundings:
    """Knows the process as it was before any code ran, and what the code's text has shown since."""

    def __init__(self) -> None:
        self.first_environment = dict(os.environ)
        self.first_modules = set(sys.modules)
        self.first_settings = settings.describe_present()
        self._first_path = list(sys.path)
        self._clues: Clues = {}
        self._unread: list[str] = []
        self._unread_chars = 0

    def note(self, source: str) -> None:
        """Sources are read in batches, since most kernels are never saved."""
        self._unread.append(source)
        self._unread_chars += len(source) + 1
        if self._unread_chars > _MAX_UNREAD_CHARS:
            self.clues()

    def clues(self) -> Clues:
        for kind, found in find_clues("\n".join(self._unread)).items():
            self._clues.setdefault(kind, set()).update(found)
        self._unread, self._unread_chars = [], 0
        return self._clues

    def record(self, secrets: list[str]) -> dict[str, Any]:
        """The record is plain data, so any Python can load it."""
        first = self.first_environment
        return {
            "folder": os.getcwd(),
            "path": [
                (index, os.fspath(entry))
                for index, entry in enumerate(sys.path)
                if isinstance(entry, str | os.PathLike) and entry not in self._first_path
            ],
            "removed_path": [entry for entry in self._first_path if entry not in sys.path],
            "environment": {
                name: _around(value, first.get(name, ""))
                for name, value in os.environ.items()
                if first.get(name) != value and not any(secret in value for secret in secrets)
            },
            "removed_environment": [name for name in first if name not in os.environ],
            "clues": {
                kind: {each for each in found if not any(secret in each for secret in secrets)}
                for kind, found in self.clues().items()
            },
        }

    def apply(self, record: dict[str, Any]) -> dict[str, str]:
        """Return what could not be applied, and why."""
        sys.path[:] = [entry for entry in sys.path if entry not in record["removed_path"]]
        for index, entry in record["path"]:
            sys.path.insert(index, entry)
        for name, parts in record["environment"].items():
            os.environ[name] = os.environ.get(name, "").join(parts)
        for name in record["removed_environment"]:
            os.environ.pop(name, None)
        self._clues = record["clues"]
        try:
            os.chdir(record["folder"])
        except OSError:
            return {"the current folder": f"it was {record['folder']}, which this sandbox does not have"}
        return {}


def _around(value: str, first: str) -> list[str]:
    """Where the code has added to a list such as PATH, the additions, to go around the next kernel's own list."""
    return value.split(first, 1) if os.pathsep in first else [value]
