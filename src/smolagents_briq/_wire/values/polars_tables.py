"""polars DataFrames and Series, without NumPy, pyarrow or any file parser.

A column is one byte for each row, which says whether the row is null, and then the values of the other rows.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..parsing import Malformed, expect
from . import zones
from .attachments import Reader, Writer
from .format import MAX_COLUMN_DEPTH, MAX_ROWS, Unsendable

_STRUCT_CODES = {
    "Int8": "b",
    "Int16": "h",
    "Int32": "i",
    "Int64": "q",
    "UInt8": "B",
    "UInt16": "H",
    "UInt32": "I",
    "UInt64": "Q",
    "Float16": "e",
    "Float32": "f",
    "Float64": "d",
    "Boolean": "?",
}
_TEMPORAL = ("Date", "Datetime", "Duration", "Time")
_WRITTEN_AS_TEXT = ("String", "Decimal", "Int128", "UInt128")
_BATCH_ROWS = 2**16  # Numbers pass through Python's own objects, so only this many do at a time.
_MAX_DAYS = 90_000_000  # polars can hold a date that is further from 1970, and panics when it prints one.
_LEAF_BYTES = 16  # the most that one row of a flat column takes in memory


def encode_frame(writer: Writer, frame: Any) -> dict[str, Any]:
    writer.modules.add("polars")
    columns = writer.attach_json(lambda: _encode_fields(writer, frame, 0))
    return {"__type__": "polars.DataFrame", "rows": frame.height, "columns": columns}


def encode_series(writer: Writer, series: Any) -> dict[str, Any]:
    writer.modules.add("polars")
    column = writer.attach_json(lambda: _encode_column(writer, series, 0))
    return {"__type__": "polars.Series", "name": writer.node(series.name), "column": column}


def decode_frame(reader: Reader, node: dict[str, Any]) -> Any:
    import polars as pl

    rows = expect(node["rows"], int)
    if not 0 <= rows <= MAX_ROWS:
        raise Malformed("impossible number of rows")
    with _without_panics():
        columns = _decode_fields(reader, reader.take_json(node["columns"]), rows, 0)
        return reader.check_printable(pl.DataFrame(height=rows) if rows and not columns else pl.DataFrame(columns))


def decode_series(reader: Reader, node: dict[str, Any]) -> Any:
    with _without_panics():
        series = _decode_column(reader, reader.take_json(node["column"]), 0)
        return reader.check_printable(series.alias(expect(node["name"], str)))


@contextmanager
def _without_panics() -> Iterator[None]:
    """A panic in polars' Rust code is not an `Exception`, so it would pass all handlers."""
    import polars as pl

    try:
        yield
    except pl.exceptions.PanicException as error:
        raise Malformed(f"polars cannot use this table: {error!s:.200}") from None


def _encode_fields(writer: Writer, frame: Any, depth: int) -> list[Any]:
    fields = []
    for column in frame.get_columns():
        with writer.inside(column.name):
            fields.append([column.name, _encode_column(writer, column, depth)])
    return fields


def _decode_fields(reader: Reader, nodes: object, rows: int, depth: int) -> dict[str, Any]:
    columns = {}
    for name, node in expect(nodes, list):
        column = _decode_column(reader, node, depth)
        if len(column) != rows or expect(name, str) in columns:
            raise Malformed("a column does not fit its table")
        columns[name] = column.alias(name)
    return columns


def _encode_column(writer: Writer, series: Any, depth: int) -> dict[str, Any]:
    if depth > MAX_COLUMN_DEPTH:
        raise Unsendable(f"has a dtype that is nested more than {MAX_COLUMN_DEPTH} deep. Flatten it.")
    writer.check_size(len(series))  # before anything is copied
    series = series.alias("")  # polars would take a name such as ^a$ for a pattern.
    present = _encode_numbers(writer, series.is_not_null())
    return {"present": present, "dtype": series.dtype.base_type().__name__, **_encode_values(writer, series, depth)}


def _decode_column(reader: Reader, node: dict[str, Any], depth: int) -> Any:
    import polars as pl

    if depth > MAX_COLUMN_DEPTH:
        raise Malformed("a dtype is nested too deeply")
    reader.reserve_column()
    present = _decode_numbers(reader, node["present"], "Boolean")
    count = present.sum()
    values = _decode_values(reader, node, count, depth)
    if len(values) != count:
        raise Malformed("a column has the wrong number of values")
    reader.reserve_memory((len(present) - count) * _row_bytes(values.dtype))
    if count == len(present):
        return values
    if not count:
        return values.clear(len(present))
    return values.gather(pl.select(pl.when(present).then(present.cum_sum() - 1)).to_series())


def _encode_values(writer: Writer, series: Any, depth: int) -> dict[str, Any]:
    import polars as pl

    dtype, kind = series.dtype, series.dtype.base_type().__name__
    values = series.drop_nulls() if series.null_count() else series
    if kind in _STRUCT_CODES:
        return {"data": _encode_numbers(writer, values)}
    if kind in _TEMPORAL:
        unit, zone = getattr(dtype, "time_unit", None), getattr(dtype, "time_zone", None)
        return {"data": _encode_numbers(writer, values.to_physical().cast(pl.Int64)), "unit": unit, "zone": zone}
    if kind in _WRITTEN_AS_TEXT:
        digits = [dtype.precision, dtype.scale] if kind == "Decimal" else []
        return {"data": _encode_text(writer, values.cast(pl.String)), "digits": digits}
    if kind == "Binary":
        writer.check_size(values.bin.size().cast(pl.UInt64).sum())
        return {"data": writer.attach_items(values.to_list())}
    if kind in ("Categorical", "Enum"):
        return _encode_categories(writer, values)
    if kind == "Struct":
        return {"fields": _encode_fields(writer, values.struct.unnest(), depth + 1) if dtype.fields else []}
    if kind in ("List", "Array", "Map"):
        return _encode_lists(writer, values, depth)
    if kind == "Null":
        return {}
    raise Unsendable(f"has the dtype {dtype}. Use .cast() or .map_elements() to give it one of polars' own.")


def _decode_values(reader: Reader, node: dict[str, Any], count: int, depth: int) -> Any:
    import polars as pl

    kind = node["dtype"]
    if kind in _STRUCT_CODES:
        return _decode_numbers(reader, node["data"], kind)
    if kind in _TEMPORAL:
        return _decode_temporal(reader, node)
    if kind in _WRITTEN_AS_TEXT:
        return _decode_text(reader, node["data"]).cast(getattr(pl, kind)(*node["digits"]))
    if kind == "Binary":
        return pl.Series([expect(item, bytes) for item in reader.take_items(node["data"])], dtype=pl.Binary)
    if kind in ("Categorical", "Enum"):
        return _decode_categories(reader, node)
    if kind == "Struct":
        fields = _decode_fields(reader, node["fields"], count, depth + 1)
        return pl.DataFrame(fields).to_struct() if fields else pl.Series([{}] * count, dtype=pl.Struct({}))
    if kind in ("List", "Array", "Map"):
        return _decode_lists(reader, node, depth)
    if kind == "Null":
        return pl.Series(dtype=pl.Null)
    raise Malformed("unknown kind of column")


def _encode_numbers(writer: Writer, series: Any) -> int:
    code = _STRUCT_CODES[series.dtype.base_type().__name__]
    writer.check_size(len(series) * struct.calcsize(code))
    data = bytearray()
    for start in range(0, len(series), _BATCH_ROWS):
        batch = series.slice(start, _BATCH_ROWS).to_list()
        data += struct.pack(f"<{len(batch)}{code}", *batch)
    return writer.attach(data)


def _decode_numbers(reader: Reader, size: object, kind: str) -> Any:
    import polars as pl

    code, dtype, data = _STRUCT_CODES[kind], getattr(pl, kind), reader.take(size)
    width = struct.calcsize(code)
    series = pl.Series(dtype=dtype)
    for start in range(0, len(data), _BATCH_ROWS * width):
        batch = data[start : start + _BATCH_ROWS * width]
        series.append(pl.Series(struct.unpack(f"<{len(batch) // width}{code}", batch), dtype=dtype))
    return series.rechunk()


def _encode_text(writer: Writer, series: Any) -> int:
    import polars as pl

    writer.check_size(3 * len(series) + series.str.len_bytes().cast(pl.UInt64).sum())
    return writer.attach_json(series.to_list)


def _decode_text(reader: Reader, size: object) -> Any:
    import polars as pl

    items = expect(reader.take_json(size), list)
    if not set(map(type, items)) <= {str}:
        raise Malformed("a column of text holds something else")
    return pl.Series(items, dtype=pl.String)


def _decode_temporal(reader: Reader, node: dict[str, Any]) -> Any:
    import polars as pl

    kind, ticks = node["dtype"], _decode_numbers(reader, node["data"], "Int64")
    if kind == "Time":
        return ticks.cast(pl.Time)
    if kind == "Duration":
        return ticks.cast(pl.Duration(expect(node["unit"], str)))
    per_day = 1 if kind == "Date" else 86_400 * {"ms": 10**3, "us": 10**6, "ns": 10**9}[node["unit"]]
    if len(ticks) and max(-ticks.min(), ticks.max()) > _MAX_DAYS * per_day and not reader.allowance.trusted:
        raise Malformed("a date is too far away to be printed")
    if kind == "Date":
        return ticks.cast(pl.Date)
    if node["zone"] is not None:
        zones.check_name(node["zone"])
    return ticks.cast(pl.Datetime(node["unit"], node["zone"]))


def _encode_categories(writer: Writer, values: Any) -> dict[str, Any]:
    import polars as pl

    dtype, node = values.dtype, {}
    levels = dtype.categories if isinstance(dtype, pl.Enum) else values.unique(maintain_order=True).cast(pl.String)
    pool = getattr(dtype, "categories", None) if isinstance(dtype, pl.Categorical) else None
    if pool is not None and not pool.is_global():
        node["pool"] = [pool.name(), pool.namespace(), str(pool.physical())]
    codes = values.cast(pl.String).cast(pl.Enum(levels)).to_physical()
    return {
        **node,
        "levels": _encode_text(writer, levels),
        "width": str(codes.dtype),
        "codes": _encode_numbers(writer, codes),
    }


def _decode_categories(reader: Reader, node: dict[str, Any]) -> Any:
    import polars as pl

    levels = _decode_text(reader, node["levels"])
    if node["width"] not in ("UInt8", "UInt16", "UInt32"):
        raise Malformed("impossible codes")
    if node["dtype"] == "Enum":
        dtype = pl.Enum(levels)
    elif "pool" in node:
        name, namespace, width = node["pool"]
        physical = {"UInt8": pl.UInt8, "UInt16": pl.UInt16, "UInt32": pl.UInt32}[width]
        dtype = pl.Categorical(pl.Categories(name, namespace, physical))
    else:
        dtype = pl.Categorical()
    return levels.cast(dtype).gather(_decode_numbers(reader, node["codes"], node["width"]))


def _encode_lists(writer: Writer, values: Any, depth: int) -> dict[str, Any]:
    """Lists travel as their lengths, and one column of all their items."""
    import polars as pl

    dtype = values.dtype
    node = {"size": dtype.size} if isinstance(dtype, pl.Array) else {}
    inner = pl.Struct({"key": dtype.key, "value": dtype.value}) if hasattr(dtype, "key") else dtype.inner
    lists = values.cast(pl.List(inner))
    lengths = lists.list.len().cast(pl.UInt32)
    filled = lists.filter(lengths > 0)  # Exploding an empty list may give a null.
    items = filled.explode() if len(filled) else pl.Series(dtype=inner)
    return {**node, "lengths": _encode_numbers(writer, lengths), "items": _encode_column(writer, items, depth + 1)}


def _decode_lists(reader: Reader, node: dict[str, Any], depth: int) -> Any:
    import polars as pl

    lengths = _decode_numbers(reader, node["lengths"], "UInt32").cast(pl.Int64)
    items = _decode_column(reader, node["items"], depth + 1)
    if lengths.sum() != len(items):
        raise Malformed("the lists do not fit their items")
    # Each item is given the number of its list and grouped by that. One empty list stands for all of them.
    is_filled, lists = lengths > 0, items.clear().implode()
    if len(items):
        numbers = lengths.cum_sum().search_sorted(pl.int_range(len(items), eager=True), side="right")
        groups = (
            pl.DataFrame({"number": numbers, "item": items}).group_by("number", maintain_order=True).agg("item")
        )
        lists = lists.append(groups["item"])
    lists = lists.gather(is_filled.cum_sum() * is_filled.cast(pl.UInt32))
    if node["dtype"] == "Array":
        if not 0 <= expect(node["size"], int) <= MAX_ROWS:
            raise Malformed("impossible size of array")
        return lists.cast(pl.Array(items.dtype, node["size"]))
    if node["dtype"] == "Map":
        return lists.cast(pl.Map(*(field.dtype for field in items.dtype.fields)))
    return lists


def _row_bytes(dtype: Any) -> int:
    """The most memory that a null takes."""
    import polars as pl

    if isinstance(dtype, pl.Struct):
        return 1 + sum(_row_bytes(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.Array):
        return 1 + int(dtype.size) * _row_bytes(dtype.inner)
    return _LEAF_BYTES
