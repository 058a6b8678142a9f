"""Why an object could not be saved or loaded, and which others it takes with it."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..._wire.text import printable
from .inspection import ATOMS

_REASON_CHARS = 200


def describe(error: BaseException) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, MemoryError):
        return "there is not enough memory for it (memory_mb, on the local backend)"
    try:
        text = str(error) if isinstance(error, pickle.PickleError) else f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    return printable(text)[:_REASON_CHARS]


class Holders:
    """Which objects hold which. It keeps them all alive, so that their ids stay their own."""

    def __init__(self) -> None:
        self._holders: defaultdict[int, list[Any]] = defaultdict(list)
        self._members: list[Any] = []
        self._broken: list[tuple[Any, str]] = []

    def add(self, holder: object, members: Iterable[object]) -> list[Any]:
        """Return the members that are new, but for numbers and texts."""
        start = len(self._members)
        if type(holder) not in ATOMS:
            for member in members:
                if type(member) not in ATOMS:
                    if id(member) not in self._holders:
                        self._members.append(member)
                    self._holders[id(member)].append(holder)
        return self._members[start:]

    def mark_broken(self, value: object, reason: str) -> None:
        self._broken.append((value, reason))

    def reasons(self) -> dict[int, str]:
        """By id, each object that is broken or holds one that is, and the reason."""
        reasons: dict[int, str] = {}
        pending = list(self._broken)
        for value, reason in pending:
            if id(value) not in reasons:
                reasons[id(value)] = reason
                pending += [(holder, reason) for holder in self._holders.get(id(value), ())]
        return reasons
