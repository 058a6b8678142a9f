"""From bytes that may be hostile to a value. Each size is checked before anything is allocated."""

from __future__ import annotations

import base64
import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..parsing import Buffer, Malformed, expect, parse_json
from ..text import is_printable
from . import arrays, images, pandas_tables, polars_tables, zones
from .attachments import Reader
from .format import MAX_DEPTH, PREFIX, Allowance, distinct
from .records import Record, Row


class Decoder(Reader):
    """Decodes one value, and builds only the types that this package lists."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__(allowance)
        self._depth = 0

    def decode(self, data: Buffer) -> Any:
        """Raise `Malformed`, or `ImportError` if the value needs a library that is not installed."""
        if len(data) > self.allowance.max_bytes:
            raise Malformed("the value is over its size limit")
        view = memoryview(data)
        if view[: len(PREFIX)] != PREFIX:
            raise Malformed("the value is not safe JSON")
        end = _first_newline(view)
        document, self._unread = view[len(PREFIX) : end], view[end + 1 :]
        limit = self.allowance.chars or len(document)
        if len(document) > limit and len(str(document[: 4 * limit + 4], "utf-8", "replace")) > limit:
            raise Malformed("the value is over its limit of characters")
        if len(self._unread) > self.allowance.size:
            raise Malformed("the attachments are over their size limit")
        try:
            value = self.value(parse_json(document, self.allowance.trusted))
        except (Malformed, ImportError):
            raise
        except Exception as error:  # each constructor has its own way to reject its arguments
            raise Malformed(f"invalid value: {error!r:.200}") from None
        if self._unread:
            raise Malformed("bytes follow the value")
        return value

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is str and not (self.allowance.trusted or is_printable(node)):
            raise Malformed("a string is not valid Unicode")
        if kind is not list and kind is not dict:
            return node
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Malformed("nested too deeply")
        value = self.items(node) if kind is list else self._object(node)
        self._depth -= 1
        return value

    def _object(self, node: dict[str, Any]) -> Any:
        if "__type__" not in node:
            return {self.value(key): self.value(item) for key, item in node.items()}
        tag = expect(node["__type__"], str)
        if tag in _DECODERS:
            return _DECODERS[tag](self, node)
        if tag in _RICH_DECODERS and self.allowance.rich:
            return _RICH_DECODERS[tag](self, node)
        if tag == "Record" and self.allowance.trusted:
            return Record(self.value(node["data"]))
        if tag == "Row" and self.allowance.trusted:
            return Row.of(node["fields"], self.items(node["data"]))
        raise Malformed(f"a value of type {tag!r:.40} is not allowed")


def _first_newline(view: memoryview) -> int:
    step = 2**16  # a memoryview cannot search, and a copy of all of it may be large
    for start in range(0, len(view), step):
        found = bytes(view[start : start + step]).find(b"\n")
        if found >= 0:
            return start + found
    return len(view)


def _decode_pairs(decoder: Decoder, node: dict[str, Any]) -> dict[Any, Any]:
    pairs = [decoder.items(pair) for pair in expect(node["data"], list)]
    distinct([key for key, _ in pairs])
    return dict(pairs)


def _decode_timedelta(_: Decoder, node: dict[str, Any]) -> dt.timedelta:
    if "exact" in node:
        return dt.timedelta(microseconds=expect(node["exact"], int))
    return dt.timedelta(seconds=node["total_seconds"])


def _from_text(parse: Callable[[str], Any]) -> Callable[[Decoder, dict[str, Any]], Any]:
    return lambda decoder, node: parse(expect(decoder.value(node["data"]), str))


_DECODERS: dict[str, Callable[[Decoder, dict[str, Any]], Any]] = {
    "tuple": lambda decoder, node: tuple(decoder.items(node["data"])),
    "set": lambda decoder, node: set(distinct(decoder.items(node["data"]))),
    "frozenset": lambda decoder, node: frozenset(distinct(decoder.items(node["data"]))),
    "dict_with_complex_keys": _decode_pairs,
    "bytes": _from_text(lambda text: base64.b64decode(text, validate=True)),
    "complex": lambda _, node: complex(expect(node["real"], float), expect(node["imag"], float)),
    "Decimal": _from_text(Decimal),
    "Fraction": lambda _, node: Fraction(*[expect(part, int) for part in node["data"]]),
    "Path": _from_text(Path),
    "date": _from_text(dt.date.fromisoformat),
    "time": _from_text(dt.time.fromisoformat),
    "datetime": lambda _, node: zones.restore(dt.datetime.fromisoformat(node["data"]), node),
    "timedelta": _decode_timedelta,
}

_RICH_DECODERS: dict[str, Callable[[Decoder, dict[str, Any]], Any]] = {
    "ndarray": arrays.decode,
    "PIL.Image": images.decode,
    "DataFrame": pandas_tables.decode_frame,
    "Series": pandas_tables.decode_series,
    "polars.DataFrame": polars_tables.decode_frame,
    "polars.Series": polars_tables.decode_series,
}
