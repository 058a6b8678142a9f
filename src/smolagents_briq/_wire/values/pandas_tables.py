"""pandas DataFrames and Series, column by column."""

from __future__ import annotations

from typing import Any

from ..parsing import Malformed, expect
from . import arrays, arrow_columns, zones
from .attachments import Reader, Writer
from .format import MAX_COLUMNS, MAX_ROWS, Unsendable, distinct


def encode_frame(writer: Writer, frame: Any) -> dict[str, Any]:
    writer.modules.add("pandas")
    return {
        "__type__": "DataFrame",
        "index": _encode_index(writer, frame.index),
        "labels": _encode_index(writer, frame.columns),
        # Attached, so that a wide table counts in bytes and not as characters of the answer.
        "columns": writer.attach_json(
            lambda: [_encode_labelled(writer, label, column) for label, column in frame.items()]
        ),
    }


def decode_frame(reader: Reader, node: dict[str, Any]) -> Any:
    import pandas as pd

    index, labels = _decode_index(reader, node["index"]), _decode_index(reader, node["labels"])
    if len(labels) > MAX_COLUMNS and not reader.allowance.trusted:
        raise Malformed(f"a table has more than {MAX_COLUMNS:,} columns")
    nodes = expect(reader.take_json(node["columns"]), list)
    if len(nodes) != len(labels):
        raise Malformed("the labels do not fit their table")
    rows = pd.RangeIndex(len(index))  # aligning on the real index would fail where it has duplicates
    columns = {number: _decode_values(reader, column, rows) for number, column in enumerate(nodes)}
    frame = pd.DataFrame(columns, index=rows, copy=False)
    frame.index, frame.columns = index, labels
    return reader.check_printable(frame)


def encode_series(writer: Writer, series: Any) -> dict[str, Any]:
    writer.modules.add("pandas")
    return {
        "__type__": "Series",
        "index": _encode_index(writer, series.index),
        "values": _encode_column(writer, series),
        "name": writer.node(series.name),
    }


def decode_series(reader: Reader, node: dict[str, Any]) -> Any:
    series = _decode_values(reader, node["values"], _decode_index(reader, node["index"]))
    series.name = reader.value(node["name"])
    return reader.check_printable(series)


def _decode_values(reader: Reader, node: dict[str, Any], index: Any) -> Any:
    import pandas as pd

    values = _decode_column(reader, node)
    if len(values) != len(index):  # pandas would repeat a lone value down any length
        raise Malformed("a column does not fit its index")
    return pd.Series(values, index, dtype=values.dtype, copy=False)


def _encode_index(writer: Writer, index: Any) -> dict[str, Any]:
    import pandas as pd

    node: dict[str, Any] = {"names": writer.items(index.names)}
    if isinstance(index, pd.RangeIndex):
        return {**node, "range": [int(index.start), int(index.stop), int(index.step)]}
    if isinstance(index, pd.MultiIndex):
        levels = [_encode_labels(writer, level) for level in index.levels]
        return {**node, "levels": levels, "codes": writer.items(index.codes)}
    return {**node, **_encode_labels(writer, index)}


def _encode_labels(writer: Writer, index: Any) -> dict[str, Any]:
    import pandas as pd

    has_freq = isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and _has_named_frequency(index)
    return {"values": _encode_column(writer, index), "freq": index.freqstr if has_freq else None}


def _has_named_frequency(index: Any) -> bool:
    from pandas.tseries.frequencies import to_offset

    try:
        return index.freq is not None and bool(to_offset(index.freqstr) == index.freq)
    except ValueError:
        return False


def _decode_index(reader: Reader, node: dict[str, Any]) -> Any:
    import pandas as pd

    names = reader.items(node["names"])
    index: Any
    if "range" in node:
        index = pd.RangeIndex(*(expect(bound, int) for bound in node["range"]))
        if len(index) > MAX_ROWS:
            raise Malformed("impossible index")
    elif "levels" in node:
        levels = [_distinct_labels(reader, level) for level in node["levels"]]
        index = pd.MultiIndex(levels, reader.items(node["codes"]))
    else:
        index = _decode_labels(reader, node)
    return index.set_names(names)


def _decode_labels(reader: Reader, node: dict[str, Any]) -> Any:
    import pandas as pd

    values = _decode_column(reader, node["values"])
    index = pd.Index(values, dtype=values.dtype, tupleize_cols=False)
    return index if node["freq"] is None else type(index)(index, freq=expect(node["freq"], str))


def _distinct_labels(reader: Reader, node: dict[str, Any]) -> Any:
    """Decode labels that pandas will put in a hash table, where colliding ones would be slow."""
    index = _decode_labels(reader, node)
    if index.dtype == object:
        distinct(index.tolist())
    return index


def _encode_labelled(writer: Writer, label: object, column: Any) -> dict[str, Any]:
    with writer.inside(label):
        return _encode_column(writer, column)


def _encode_column(writer: Writer, column: Any) -> dict[str, Any]:
    """Encode the values of a Series or an Index."""
    import numpy as np
    import pandas as pd

    writer.check_size(len(column))  # before anything is copied
    dtype, values = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return {"kind": "object", "data": writer.attach_items(column.tolist())}
        return {"kind": "numpy", "data": writer.node(column.to_numpy())}
    if isinstance(dtype, pd.StringDtype):
        return _encode_strings(writer, values)
    if isinstance(dtype, pd.ArrowDtype):
        return {"kind": "arrow", "data": arrow_columns.encode(writer, values.__arrow_array__())}
    if isinstance(dtype, pd.DatetimeTZDtype):
        data = writer.node(values.tz_convert(None).to_numpy())
        return {"kind": "zoned", "data": data, "zone": zones.encode(dtype.tz)}
    if isinstance(dtype, pd.CategoricalDtype):
        data, categories = writer.node(values.codes), _encode_labels(writer, dtype.categories)
        return {"kind": "category", "data": data, "categories": categories, "ordered": bool(dtype.ordered)}
    if isinstance(values, (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)):
        data = writer.node(values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)))
        return {"kind": "nullable", "data": data, "missing": writer.node(values.isna())}
    if isinstance(dtype, pd.PeriodDtype):
        return {"kind": "period", "data": writer.node(values.asi8), "freq": values.freqstr}
    if isinstance(dtype, pd.IntervalDtype):
        ends = [_encode_column(writer, end) for end in (values.left, values.right)]
        return {"kind": "interval", "ends": ends, "closed": values.closed}
    raise Unsendable(f"has the dtype {dtype}. Use .astype() with a NumPy, nullable or Arrow dtype.")


def _decode_column(reader: Reader, node: dict[str, Any]) -> Any:
    import numpy as np
    import pandas as pd

    kind = node["kind"]
    if kind == "interval":
        left, right = (_decode_column(reader, end) for end in node["ends"])
        return pd.arrays.IntervalArray.from_arrays(left, right, node["closed"])
    if kind == "object":
        return arrays.object_array(reader.take_items(node["data"]))
    if kind in ("string", "str"):
        return _decode_strings(reader, node)
    if kind == "arrow":
        return pd.arrays.ArrowExtensionArray(arrow_columns.decode(reader, node["data"]))
    data = expect(reader.value(node["data"]), np.ndarray)
    if data.ndim != 1 or data.dtype.kind not in "biufcmMS":
        raise Malformed("impossible column")
    if kind == "numpy":
        return data
    if kind == "zoned":
        return pd.DatetimeIndex(data).tz_localize("UTC").tz_convert(zones.decode(node["zone"])).array
    if kind == "category":
        categories = _distinct_labels(reader, node["categories"])
        return pd.Categorical.from_codes(data, categories, ordered=expect(node["ordered"], bool))
    if kind == "nullable":
        make = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}.get(data.dtype.kind)
        return (make or pd.arrays.IntegerArray)(data, reader.value(node["missing"]))
    if kind == "period":
        return pd.arrays.PeriodArray(data, dtype=pd.PeriodDtype(expect(node["freq"], str)))
    raise Malformed("unknown kind of column")


def _encode_strings(writer: Writer, values: Any) -> dict[str, Any]:
    """The default storage depends on whether pyarrow is installed, so only one that was chosen travels."""
    import pandas as pd

    dtype = values.dtype
    storage = None if dtype.storage == pd.StringDtype().storage else dtype.storage
    if storage == "pyarrow":
        writer.modules.add("pyarrow")
    data = writer.attach_items(values.to_numpy(object, na_value=None).tolist())
    return {"kind": "string" if dtype.na_value is pd.NA else "str", "storage": storage, "data": data}


def _decode_strings(reader: Reader, node: dict[str, Any]) -> Any:
    import pandas as pd

    items = reader.take_items(node["data"])
    if node["kind"] == "string":
        return pd.array(items, pd.StringDtype(node["storage"]))
    if pd.Series([""]).dtype == object:  # Before version 3, pandas holds text as objects by default.
        return arrays.object_array(items)
    return pd.array(items, pd.StringDtype(node["storage"], na_value=float("nan")))
