"""From a value to its bytes, or to the reason why it cannot cross."""

from __future__ import annotations

import base64
import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any

from ..parsing import MAX_DIGITS, dump_json_in_pieces
from ..text import is_printable
from . import arrays, images, pandas_tables, polars_tables, zones
from .attachments import Writer
from .format import MAX_DEPTH, PREFIX, Allowance, Unsendable, is_instance
from .plain import SIZED, is_pandas_list, is_series_of_dtypes, plain
from .records import Record

_INT_BOUND = 10**MAX_DIGITS


class Encoder(Writer):
    """Encodes one value. Each needs a new encoder, because the limits apply to all that it has written."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__(allowance)
        self._ancestors: set[int] = set()  # the ids of the containers that are being encoded

    def encode(self, value: object, name: str) -> bytes:
        """Raise `Unsendable` with the place of the fault, counted from `name`."""
        try:
            document = dump_json_in_pieces(self.node(value))
            if self.allowance.chars is None:
                self.reserve(len(document))
            elif (chars := len(document.decode())) > self.allowance.chars:
                self._refuse_chars(f"{chars:,}")
        except Unsendable as error:
            place = name + "".join(f"[{step!r:.40}]" for step in self._path[:12])
            raise type(error)(f"{place} {error}") from None
        return b"".join((PREFIX, document, b"\n", *self._attachments))

    def node(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is str:
            self.count_chars(len(value))
            if not (self.allowance.trusted or is_printable(value)):
                raise Unsendable("holds a lone surrogate. Remove it, or use bytes.")
            return value
        if kind is int:
            if abs(value) >= _INT_BOUND:
                raise Unsendable(f"has more than {MAX_DIGITS} digits. Use hex() of it.")
            return value
        if id(value) in self._ancestors:
            raise Unsendable("contains itself. Break the cycle.")
        if len(self._ancestors) >= MAX_DEPTH:
            raise Unsendable(f"is nested more than {MAX_DEPTH} deep. Flatten it.")
        self._ancestors.add(id(value))
        node = self._compound(value)
        self._ancestors.remove(id(value))
        return node

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return self.items(value)
        if isinstance(value, (bytes, *SIZED)) or is_pandas_list(value):
            self.check_chars(_length(value))  # before anything is copied
        if kind is dict:
            self.count_chars(4 * len(value))
            if "__type__" not in value and all(type(key) is str for key in value):
                return {self.node(key): self.child(key, item) for key, item in value.items()}
            pairs = [[self.child(key, key), self.child(key, item)] for key, item in value.items()]
            return {"__type__": "dict_with_complex_keys", "data": pairs}
        if kind in (tuple, set, frozenset):
            return {"__type__": kind.__name__, "data": self.items(value)}
        if kind is bytes:
            self.count_chars(len(value))
        if kind in _SCALAR_FIELDS:
            return {"__type__": kind.__name__, **_SCALAR_FIELDS[kind](value)}
        if kind is Fraction:
            return {"__type__": "Fraction", "data": self.items(value.as_integer_ratio())}
        if isinstance(value, PurePath):
            return {"__type__": "Path", "data": self.node(value.as_posix())}
        if is_instance(value, "smolagents.agent_types", "AgentType"):
            return self.node(value.to_raw())
        if kind is Record and self.allowance.trusted:
            return {"__type__": "Record", "data": self._compound(plain(value))}
        if isinstance(value, tuple) and hasattr(value, "_fields") and self.allowance.trusted:
            return {"__type__": "Row", "fields": list(value._fields), "data": self.items(value)}
        if not self.allowance.rich and is_series_of_dtypes(value):
            return self.node(value.to_dict())
        for module, name, encode in _RICH_ENCODERS:
            if is_instance(value, module, name):
                if not self.allowance.rich:
                    raise Unsendable(
                        f"is a {kind.__name__}. Return arrays as lists and images as bytes, and tables as "
                        "dicts (or make the executor with rich_values=True)."
                    )
                return encode(self, value)
        return self.node(plain(value))


def _length(value: Any) -> int:
    try:
        return len(value)
    except OverflowError:  # a range
        return 2**63


def _time_fields(value: dt.time) -> dict[str, Any]:
    if value.tzinfo is not None and value.utcoffset() is None:
        raise Unsendable("is a time whose zone needs a date. Use a datetime, or a fixed offset.")
    return {"data": value.isoformat()}


def _timedelta_fields(value: dt.timedelta) -> dict[str, Any]:
    # A float of seconds loses microseconds after a few centuries.
    return {"total_seconds": value.total_seconds(), "exact": value // dt.timedelta.resolution}


_SCALAR_FIELDS: dict[type, Callable[[Any], dict[str, Any]]] = {
    bytes: lambda value: {"data": base64.b64encode(value).decode()},
    complex: lambda value: {"real": value.real, "imag": value.imag},
    Decimal: lambda value: {"data": str(value)},
    dt.date: lambda value: {"data": value.isoformat()},
    dt.time: _time_fields,
    dt.datetime: lambda value: {"data": value.isoformat(), **zones.fields_of(value)},
    dt.timedelta: _timedelta_fields,
}

_RICH_ENCODERS: list[tuple[str, str, Callable[[Writer, Any], Any]]] = [
    ("numpy", "ndarray", arrays.encode),
    ("PIL.Image", "Image", images.encode),
    ("matplotlib.figure", "Figure", images.encode_figure),
    ("matplotlib.axes", "Axes", lambda writer, axes: images.encode_figure(writer, axes.figure)),
    ("pandas", "DataFrame", pandas_tables.encode_frame),
    ("pandas", "Series", pandas_tables.encode_series),
    ("polars", "DataFrame", polars_tables.encode_frame),
    ("polars", "Series", polars_tables.encode_series),
]
