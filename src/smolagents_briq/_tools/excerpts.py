"""A host tool's arguments as an event shows them: ready for JSON, and bounded whatever the code sent."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

ARGUMENT_CHARS = 2000
_CUT = "..."
_ITEM_CHARS = 8  # what each value counts for besides its text, which bounds how many there are and how deep
_MAX_INT = 2**63


def excerpt(arguments: dict[str, Any], redact: Callable[[str], str]) -> dict[str, Any]:
    """Each argument, cut to about `ARGUMENT_CHARS`. One that JSON has no form for is given by its type."""
    return {name: _Excerpt(redact).of(value) for name, value in arguments.items()}


class _Excerpt:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._left = ARGUMENT_CHARS

    def of(self, value: object) -> Any:
        self._left -= _ITEM_CHARS
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return self._dict(value)
        if isinstance(value, list | tuple | set | frozenset):
            return self._list(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if value is None or (isinstance(value, int) and abs(value) <= _MAX_INT):
            return value
        return self._text(f"<{type(value).__name__}>")

    def _text(self, text: str) -> str:
        text = self._redact(text)  # A secret that the cut had split would no longer be recognised.
        kept = text[: max(self._left, 0)]
        self._left -= len(kept)
        return text if kept == text else kept + _CUT

    def _list(self, items: Any) -> list[Any]:
        kept: list[Any] = []
        for item in items:
            if self._left <= 0:
                return [*kept, _CUT]
            kept.append(self.of(item))
        return kept

    def _dict(self, items: dict[Any, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, item in dict.items(items):  # A record's field may hide the method.
            if self._left <= 0:
                return {**kept, _CUT: _CUT}
            name = str(self.of(key))
            kept[name] = self.of(item)
        return kept
