"""The pyarrow arrays behind pandas' Arrow dtypes. Arrow's own IPC reader never sees what the sandbox made.

A column is one byte for each row, which says whether the row is null, and then the values of the other rows.
"""

from __future__ import annotations

import re
from typing import Any

from ..parsing import Malformed, expect
from . import zones
from .attachments import Reader, Writer
from .format import MAX_COLUMN_DEPTH, MAX_ROWS, Unsendable

_TEXT = ("string", "large_string")
_BYTES = ("binary", "large_binary")
_DECIMALS = ("decimal32", "decimal64", "decimal128", "decimal256")
_LISTS = ("list", "large_list", "fixed_size_list", "map")
_NAMED_IN_FULL = re.compile(r"u?int\d+|halffloat|float|double|(date\d+|time\d+|duration)\[\w+\]")
_OFFSET = re.compile(r"[+-]\d\d:?\d\d")
_MAX_SCALE = 100
_LEAF_BYTES = 16  # about the most that one row of a flat column takes in memory


def encode(writer: Writer, array: Any) -> dict[str, Any]:
    import numpy as np
    import pyarrow as pa

    writer.modules.add("pyarrow")
    writer.check_size(len(array))  # before anything is copied
    _check_type(array.type)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    kind = _kind_of(array.type)
    is_valid = (array.indices if kind == "dictionary" else array).is_valid()
    present = writer.attach(is_valid.to_numpy(zero_copy_only=False).view(np.uint8).data)
    values = array.filter(is_valid) if is_valid.false_count else array
    return {"present": present, "type": kind, **_encode_values(writer, values, kind)}


def decode(reader: Reader, node: dict[str, Any], depth: int = 0) -> Any:
    import numpy as np
    import pyarrow as pa

    if depth > MAX_COLUMN_DEPTH:
        raise Malformed("a dtype is nested too deeply")
    reader.reserve_column()
    present = np.frombuffer(reader.take(node["present"]), np.uint8) != 0
    count = int(present.sum())
    array = _decode_values(reader, node, count, depth)
    array.validate(full=True)
    if len(array) != count:
        raise Malformed("a column has the wrong number of values")
    reader.reserve_memory((len(present) - count) * _row_bytes(array.type))
    if count < len(present):
        array = array.take(pa.array(np.cumsum(present, dtype=np.int32) - 1, mask=~present))
    return array


def _kind_of(dtype: Any) -> str:
    return re.split(r"[<(\[]", str(dtype))[0]


def _check_type(dtype: Any, depth: int = 0) -> None:
    if depth > MAX_COLUMN_DEPTH:
        raise Unsendable(f"has a dtype that is nested more than {MAX_COLUMN_DEPTH} deep. Flatten it.")
    if _kind_of(dtype) in (*_LISTS, "struct"):
        for index in range(dtype.num_fields):
            _check_type(dtype.field(index).type, depth + 1)
    elif not _is_flat(dtype.value_type if _kind_of(dtype) == "dictionary" else dtype):
        raise Unsendable(f"has the Arrow type {dtype}. Use .astype() with a simpler one.")


def _is_flat(dtype: Any) -> bool:
    kinds = (*_TEXT, *_BYTES, *_DECIMALS, "null", "bool", "timestamp", "fixed_size_binary")
    return _kind_of(dtype) in kinds or bool(_NAMED_IN_FULL.fullmatch(str(dtype)))


def _encode_values(writer: Writer, values: Any, kind: str) -> dict[str, Any]:
    import pyarrow as pa

    dtype = values.type
    if kind in _TEXT + _BYTES:
        writer.check_size(values.nbytes - 8 * len(values))  # Up to 8 bytes of each row are an offset.
        return {"data": writer.attach_items(values.to_pylist())}
    if kind in _LISTS:
        return _encode_lists(writer, values, kind)
    if kind == "struct":
        return {"fields": [_encode_field(writer, *each) for each in zip(dtype, values.flatten(), strict=True)]}
    if kind == "dictionary":
        codes, levels = (encode(writer, part) for part in (values.indices, values.dictionary))
        return {"codes": codes, "levels": levels, "ordered": dtype.ordered}
    if kind == "null":
        return {}
    if kind == "bool":
        return {"data": _attach_rows(writer, values.cast(pa.uint8()))}
    if kind == "timestamp":
        return {"details": [dtype.unit, dtype.tz], "data": _attach_rows(writer, values)}
    if kind in _DECIMALS:
        return {"details": [dtype.precision, dtype.scale], "data": _attach_rows(writer, values)}
    if kind == "fixed_size_binary":
        return {"details": dtype.byte_width, "data": _attach_rows(writer, values)}
    return {"details": str(dtype), "data": _attach_rows(writer, values)}


def _decode_values(reader: Reader, node: dict[str, Any], count: int, depth: int) -> Any:
    import pyarrow as pa

    kind = node["type"]
    if kind in _TEXT + _BYTES:
        items = [expect(item, str if kind in _TEXT else bytes) for item in reader.take_items(node["data"])]
        return pa.array(items, pa.type_for_alias(kind))
    if kind in _LISTS:
        return _decode_lists(reader, node, depth)
    if kind == "struct":
        fields = [_decode_field(reader, each, depth) for each in node["fields"]]
        if any(len(array) != count for _, array in fields):
            raise Malformed("a field does not fit its column")
        dtype = pa.struct([field for field, _ in fields])
        return pa.Array.from_buffers(dtype, count, [None], children=[array for _, array in fields])
    if kind == "dictionary":
        codes, levels = (decode(reader, node[part], depth + 1) for part in ("codes", "levels"))
        if not _is_flat(levels.type):  # pyarrow can crash the process when it prints a dictionary of dictionaries.
            raise Malformed("a dictionary's values are nested")
        if depth:  # pandas prints a nested cell by giving each of its codes a copy of the value.
            reader.reserve_memory(len(codes) * _largest_row_bytes(levels))
        return pa.DictionaryArray.from_arrays(codes, levels, ordered=expect(node["ordered"], bool))
    if kind == "null":
        return pa.nulls(0)
    if kind == "bool":
        return _take_rows(reader, node["data"], pa.uint8(), count).cast(pa.bool_())
    return _take_rows(reader, node["data"], _fixed_width_type(kind, node["details"]), count)


def _fixed_width_type(kind: str, details: Any) -> Any:
    import pyarrow as pa

    if kind == "timestamp":
        unit, zone = details
        if zone is not None and not _OFFSET.fullmatch(zone):
            zones.check_name(zone)
        return pa.timestamp(unit, zone)
    if kind in _DECIMALS and abs(details[1]) <= _MAX_SCALE:
        return getattr(pa, kind)(*details)
    if kind == "fixed_size_binary" and 0 <= expect(details, int) <= MAX_ROWS:
        return pa.binary(details)
    if _NAMED_IN_FULL.fullmatch(expect(details, str)):
        return pa.type_for_alias(details)
    raise Malformed("unknown kind of column")


def _attach_rows(writer: Writer, values: Any) -> int:
    """Attach the bytes of an array whose rows all have one width, and of which none is null."""
    width = values.type.byte_width
    if not (width and len(values)):
        return writer.attach(b"")
    return writer.attach(memoryview(values.buffers()[1].slice(values.offset * width, len(values) * width)))


def _take_rows(reader: Reader, size: object, dtype: Any, count: int) -> Any:
    import pyarrow as pa

    data = reader.take(size)
    if len(data) != count * dtype.byte_width:
        raise Malformed("a column's size does not match its type")
    return pa.Array.from_buffers(dtype, count, [None, pa.py_buffer(bytes(data))])


def _encode_field(writer: Writer, field: Any, array: Any) -> list[Any]:
    return [field.name, field.nullable, encode(writer, array)]


def _decode_field(reader: Reader, node: list[Any], depth: int) -> tuple[Any, Any]:
    import pyarrow as pa

    name, nullable, column = node
    array = decode(reader, column, depth + 1)
    return pa.field(expect(name, str), array.type, expect(nullable, bool)), array


def _encode_lists(writer: Writer, values: Any, kind: str) -> dict[str, Any]:
    """Lists travel as their lengths, and one column of all their items."""
    import pyarrow as pa

    dtype = values.type
    lists = pa.ListArray.from_arrays(values.offsets, values.values) if kind == "map" else values
    return {
        "details": getattr(dtype, "keys_sorted" if kind == "map" else "list_size", None),
        "lengths": _attach_rows(writer, lists.value_lengths().cast(pa.uint32())),
        "items": _encode_field(writer, dtype.field(0), lists.flatten()),
    }


def _decode_lists(reader: Reader, node: dict[str, Any], depth: int) -> Any:
    import numpy as np
    import pyarrow as pa

    kind, details = node["type"], node["details"]
    lengths = np.frombuffer(reader.take(node["lengths"]), "<u4")
    field, items = _decode_field(reader, node["items"], depth)
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if offsets[-1] != len(items):
        raise Malformed("the lists do not fit their items")
    if kind == "fixed_size_list":
        if not 0 <= expect(details, int) <= MAX_ROWS or (lengths != details).any():
            raise Malformed("the lists do not have their size")
        return pa.Array.from_buffers(pa.list_(field, details), len(lengths), [None], children=[items])
    if kind == "large_list":
        return pa.LargeListArray.from_arrays(offsets, items, pa.large_list(field))
    if kind == "list":
        return pa.ListArray.from_arrays(offsets, items, pa.list_(field))
    if items.null_count or items.field(0).null_count:  # Arrow would abort the process.
        raise Malformed("a map has a null key")
    key, value = items.type
    return pa.MapArray.from_arrays(offsets, *items.flatten(), pa.map_(key, value, expect(details, bool)))


def _largest_row_bytes(array: Any) -> int:
    import pyarrow.compute as pc

    if _kind_of(array.type) in _TEXT + _BYTES:
        return int(pc.max(pc.binary_length(array)).as_py() or 0)
    return _row_bytes(array.type)


def _row_bytes(dtype: Any) -> int:
    """The most memory that a null takes."""
    import pyarrow as pa

    if pa.types.is_struct(dtype):
        return 1 + sum(_row_bytes(field.type) for field in dtype)
    if pa.types.is_fixed_size_list(dtype):
        return 1 + int(dtype.list_size) * _row_bytes(dtype.value_type)
    return 1 + int(dtype.byte_width) if pa.types.is_fixed_size_binary(dtype) else _LEAF_BYTES
