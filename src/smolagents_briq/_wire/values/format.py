"""Python values as smolagents' `safe:` JSON, with arrays, images and tables attached as bytes.

    safe:{"total":3,"image":{"__type__":"PIL.Image",...}}\\n<attachments, in order of mention>

Attachments are consumed in order, so no byte can be made to count twice.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from typing import Any

from ..parsing import Malformed

PREFIX = b"safe:"
MAX_DEPTH = 100
MAX_ROWS = 10**8  # A table without columns takes no bytes, so the size limit does not bound it.
MAX_COLUMNS = 20_000  # Even an empty column takes kilobytes of memory.
MAX_COLUMN_DEPTH = 16  # of lists and structs in one dtype
_MAX_SAME_HASH = 256


@dataclasses.dataclass(frozen=True)
class Allowance:
    """What a value may hold. The defaults are for values that come from the host."""

    rich: bool = True
    trusted: bool = True
    chars: int | None = None  # a limit for the JSON alone, which then does not count towards `size`
    size: int = sys.maxsize
    pixels: int = sys.maxsize

    @property
    def max_bytes(self) -> int:
        return len(PREFIX) + 4 * (self.chars or 0) + 1 + self.size


class Unsendable(ValueError):
    """The value cannot cross faithfully. The text says where in it, and what to do."""

    __module__ = "builtins"  # A traceback then shows the model no module of ours.


class TooLarge(Unsendable):
    """The value is over one of its limits. A traceback names it as the error that the caller will get."""

    __module__ = "builtins"
    __qualname__ = "OutputLimitError"


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def distinct(keys: list[Any]) -> list[Any]:
    # Numbers hash predictably, and keys with one hash take quadratic time to insert.
    if max(Counter(map(hash, keys)).values(), default=0) > _MAX_SAME_HASH or len(set(keys)) < len(keys):
        raise Malformed("keys collide")
    return keys
