"""The kernel's side of `snapshot` and `restore`. Most of what that needs is imported at its first use."""

from __future__ import annotations

import importlib
import signal
from collections.abc import Callable, Mapping
from typing import IO, Any

from ..snapshots.surroundings import Surroundings
from .import_hooks import own_imports
from .signals import Hooks, interruptible
from .sources import Sources


class Snapshots:
    """Saves and loads the actions' namespace, with what surrounds it."""

    def __init__(
        self, namespace: dict[str, Any], tools: Callable[[], Mapping[str, object]], sources: Sources, hooks: Hooks
    ) -> None:
        self.surroundings = Surroundings()
        self._first_handlers = [signal.getsignal(number) for number in signal.Signals]  # The next kernel has these.
        self._namespace, self._tools, self._sources, self._hooks = namespace, tools, sources, hooks

    def save(self, path: str, limit: int, secrets: list[str], folders: list[str]) -> dict[str, str]:
        with own_imports():
            from ..snapshots import saving
        handlers = {
            number: each for number, each in self._hooks.handlers.items() if each not in self._first_handlers
        }
        with interruptible(), open(path, "wb") as file:
            return saving.save(
                file,
                self._namespace,
                self._tools(),
                self.surroundings,
                actions=self._sources.count,
                handlers=handlers,
                folders=folders,
                limit=limit,
                secret_digests=secrets,
            )

    def save_for_child(self, file: IO[bytes]) -> None:
        with own_imports():
            from ..snapshots import saving
        saving.save_for_child(file, self._namespace, self._tools(), self.surroundings)

    def load(self, path: str, keep: list[str], folders: list[str]) -> dict[str, Any]:
        with own_imports():
            from ..snapshots import loading
        with interruptible(), open(path, "rb") as file:
            importlib.invalidate_caches()
            outcome = loading.load(file, self._namespace, keep, self.surroundings, folders)
        self._hooks.suspend()
        self._sources.count = outcome.actions  # so that no later action takes an earlier one's name
        return dict(vars(outcome))
