"""What the code has changed in its process besides its variables, as far as a snapshot keeps it."""

from __future__ import annotations

import importlib
import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .sources import Sources


class Surroundings:
    """Records and reapplies the current folder, the import path, the environment and seeded random numbers."""

    def __init__(self, work: Path, sources: Sources) -> None:
        self.first_environment = dict(os.environ)
        self._first_path = list(sys.path)
        self.work = work
        self._sources = sources

    def record(self, secrets: list[str]) -> dict[str, Any]:
        """The record is plain data, so any Python can load it."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if self.first_environment.get(name) != value and not any(secret in value for secret in secrets)
        }
        return {
            "actions": self._sources.count,
            "folder": self._portable(os.getcwd()),
            "path": [
                (index, self._portable(entry))
                for index, entry in enumerate(sys.path)
                if isinstance(entry, str) and entry not in self._first_path
            ],
            "environment": environment,
            "random": _random_states() if self._sources.has_seeded else None,
        }

    def apply(self, record: dict[str, Any]) -> None:
        self._sources.count = record["actions"]  # so that no later action takes an earlier one's name
        for index, entry in record["path"]:
            sys.path.insert(index, self._local(entry))
        os.environ.update(record["environment"])
        with suppress(OSError):  # it was outside the working folder, and this sandbox lacks it
            os.chdir(self._local(record["folder"]))
        if record["random"]:
            self._sources.has_seeded = True
            _set_random_states(*record["random"])

    def _portable(self, path: str) -> list[str]:
        """A path in the working folder is kept as `["", rest]`, since that folder differs between sandboxes."""
        if Path(path).is_relative_to(self.work):
            return ["", str(Path(path).relative_to(self.work))]
        return [path]

    def _local(self, portable: list[str]) -> str:
        return portable[0] if len(portable) == 1 else str(self.work / portable[1])


def _random_states() -> tuple[Any, Any]:
    numpy_state = None
    if "numpy.random" in sys.modules:
        algorithm, keys, *rest = sys.modules["numpy.random"].get_state()
        numpy_state = (algorithm, keys.tolist(), *rest)
    return random.getstate(), numpy_state


def _set_random_states(state: Any, numpy_state: Any) -> None:
    random.setstate(state)
    if numpy_state:
        with suppress(ImportError):
            importlib.import_module("numpy.random").set_state(numpy_state)
