"""JSON from a sender who may be hostile."""

from __future__ import annotations

import json
import re
from itertools import accumulate
from typing import Any, TypeVar

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

MAX_DIGITS = 4300  # CPython's own default: it will not print a longer integer
_PIECE, _FEW = 10_000, 20
_MAX_NESTING = 320
_MAX_CONTAINERS = 1_000_000  # three bytes of JSON make a list of 56

_STRING = re.compile(rb'"[^"]*"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


class Malformed(ValueError):
    """The data breaks the format or its bounds."""


def parse_json(data: Buffer, trusted: bool = False) -> Any:
    """Parse in time and memory that are linear in the size, or raise `Malformed`."""
    data = bytes(data)
    if not trusted:
        _check_containers(data)
    try:
        text = data.decode("utf-8", "surrogatepass")
        # Each hook is Python code, so it also lets the event loop's thread have the GIL.
        return json.loads(
            text,
            object_pairs_hook=_without_duplicates,
            parse_int=_short_int,
            parse_float=lambda digits: float(digits),
        )
    except (ValueError, RecursionError) as error:
        raise Malformed(f"invalid JSON: {error}") from None


def dump_json(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "surrogatepass")


def dump_json_in_pieces(node: Any) -> bytes:
    """The same as `dump_json`, which holds the GIL throughout: for a long list, a second or more."""
    if type(node) is list and len(node) > _PIECE:
        pieces = (dump_json(node[start : start + _PIECE])[1:-1] for start in range(0, len(node), _PIECE))
    elif type(node) is list and len(node) <= _FEW:
        pieces = (dump_json_in_pieces(item) for item in node)
    elif type(node) is dict and len(node) <= _FEW:
        return b"{%b}" % b",".join(b"%b:%b" % (dump_json(key), dump_json_in_pieces(node[key])) for key in node)
    else:
        return dump_json(node)
    return b"[%b]" % b",".join(pieces)


def expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _check_containers(data: bytes) -> None:
    if data.count(b"[") + data.count(b"{") <= _MAX_NESTING:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = _STRING.sub(b"", unescaped).translate(None, _NOT_BRACKETS)
    if len(brackets) > 2 * _MAX_CONTAINERS:
        raise Malformed(f"more than {_MAX_CONTAINERS:,} containers")
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > _MAX_NESTING:
        raise Malformed("nested too deeply")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise Malformed("a key is repeated")
    return result


def _short_int(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise Malformed(f"an integer has more than {MAX_DIGITS} digits")
    return int(digits)
