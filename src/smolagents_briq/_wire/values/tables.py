"""pandas DataFrames and Series, column by column."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..parsing import Malformed, expect
from . import arrays, zones
from .format import Unsendable, distinct

if TYPE_CHECKING:
    from .decoder import Decoder
    from .encoder import Encoder

_MAX_ROWS = 10**8  # a range has no bytes to vouch for it
_MAX_COLUMNS = 20_000  # each costs kilobytes to hold, however empty


def encode_frame(encoder: Encoder, frame: Any) -> dict[str, Any]:
    encoder.modules.add("pandas")
    return {
        "__type__": "DataFrame",
        "index": _encode_index(encoder, frame.index),
        "labels": _encode_index(encoder, frame.columns),
        # Attached, so that a wide table counts in bytes and not as characters of the answer.
        "columns": encoder.attach_json(
            lambda: [_encode_labelled(encoder, label, column) for label, column in frame.items()]
        ),
    }


def decode_frame(decoder: Decoder, node: dict[str, Any]) -> Any:
    import pandas as pd

    index, labels = _decode_index(decoder, node["index"]), _decode_index(decoder, node["labels"])
    if len(labels) > _MAX_COLUMNS and not decoder.allowance.trusted:
        raise Malformed(f"a table has more than {_MAX_COLUMNS:,} columns")
    nodes = expect(decoder.take_json(node["columns"]), list)
    if len(nodes) != len(labels):
        raise Malformed("the labels do not fit their table")
    rows = pd.RangeIndex(len(index))  # aligning on the real index would fail where it has duplicates
    columns = {number: _series(decoder, column, rows) for number, column in enumerate(nodes)}
    frame = pd.DataFrame(columns, index=rows, copy=False)
    frame.index, frame.columns = index, labels
    return _shown(decoder, frame)


def encode_series(encoder: Encoder, series: Any) -> dict[str, Any]:
    encoder.modules.add("pandas")
    return {
        "__type__": "Series",
        "index": _encode_index(encoder, series.index),
        "values": _encode_column(encoder, series),
        "name": encoder.node(series.name),
    }


def decode_series(decoder: Decoder, node: dict[str, Any]) -> Any:
    series = _series(decoder, node["values"], _decode_index(decoder, node["index"]))
    series.name = decoder.value(node["name"])
    return _shown(decoder, series)


def _shown(decoder: Decoder, table: Any) -> Any:
    """CodeAgent prints an answer, and pandas can hold what it cannot print, such as a zoned year 200,000."""
    if decoder.allowance.chars:
        repr(table)
    return table


def _series(decoder: Decoder, node: dict[str, Any], index: Any) -> Any:
    import pandas as pd

    values = _decode_column(decoder, node)
    if len(values) != len(index):  # pandas would repeat a lone value down any length
        raise Malformed("a column does not fit its index")
    return pd.Series(values, index, dtype=values.dtype, copy=False)


def _encode_index(encoder: Encoder, index: Any) -> dict[str, Any]:
    import pandas as pd

    node: dict[str, Any] = {"names": encoder.items(index.names)}
    if isinstance(index, pd.RangeIndex):
        return {**node, "range": [int(index.start), int(index.stop), int(index.step)]}
    if isinstance(index, pd.MultiIndex):
        levels = [_encode_labels(encoder, level) for level in index.levels]
        return {**node, "levels": levels, "codes": encoder.items(index.codes)}
    return {**node, **_encode_labels(encoder, index)}


def _encode_labels(encoder: Encoder, index: Any) -> dict[str, Any]:
    import pandas as pd

    has_freq = isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and _has_named_frequency(index)
    return {"values": _encode_column(encoder, index), "freq": index.freqstr if has_freq else None}


def _has_named_frequency(index: Any) -> bool:
    from pandas.tseries.frequencies import to_offset

    try:
        return index.freq is not None and bool(to_offset(index.freqstr) == index.freq)
    except ValueError:
        return False


def _decode_index(decoder: Decoder, node: dict[str, Any]) -> Any:
    import pandas as pd

    names = decoder.items(node["names"])
    index: Any
    if "range" in node:
        index = pd.RangeIndex(*(expect(bound, int) for bound in node["range"]))
        if len(index) > _MAX_ROWS:
            raise Malformed("impossible index")
    elif "levels" in node:
        levels = [_distinct_labels(decoder, level) for level in node["levels"]]
        index = pd.MultiIndex(levels, decoder.items(node["codes"]))
    else:
        index = _decode_labels(decoder, node)
    return index.set_names(names)


def _decode_labels(decoder: Decoder, node: dict[str, Any]) -> Any:
    import pandas as pd

    values = _decode_column(decoder, node["values"])
    index = pd.Index(values, dtype=values.dtype, tupleize_cols=False)
    return index if node["freq"] is None else type(index)(index, freq=expect(node["freq"], str))


def _distinct_labels(decoder: Decoder, node: dict[str, Any]) -> Any:
    """Those that pandas is about to put in a hash table."""
    index = _decode_labels(decoder, node)
    if index.dtype == object:
        distinct(index.tolist())
    return index


def _encode_labelled(encoder: Encoder, label: object, column: Any) -> dict[str, Any]:
    with encoder.inside(label):
        return _encode_column(encoder, column)


def _encode_column(encoder: Encoder, column: Any) -> dict[str, Any]:
    """Encode the values of a Series or an Index."""
    import numpy as np
    import pandas as pd

    dtype, values = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        if dtype.kind == "O":
            return {"kind": "object", "data": encoder.attach_items(column.tolist())}
        return {"kind": "numpy", "data": encoder.node(column.to_numpy())}
    if isinstance(dtype, pd.StringDtype):
        items = values.to_numpy(object, na_value=None).tolist()
        return {"kind": "string" if dtype.na_value is pd.NA else "str", "data": encoder.attach_items(items)}
    if isinstance(dtype, pd.DatetimeTZDtype):
        data = encoder.node(values.tz_convert(None).to_numpy())
        return {"kind": "zoned", "data": data, "zone": zones.encode(dtype.tz)}
    if isinstance(dtype, pd.CategoricalDtype):
        data, categories = encoder.node(values.codes), _encode_labels(encoder, dtype.categories)
        return {"kind": "category", "data": data, "categories": categories, "ordered": bool(dtype.ordered)}
    if isinstance(values, (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)):
        data = encoder.node(values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)))
        return {"kind": "nullable", "data": data, "missing": encoder.node(values.isna())}
    if isinstance(dtype, pd.PeriodDtype):
        return {"kind": "period", "data": encoder.node(values.asi8), "freq": values.freqstr}
    if isinstance(dtype, pd.IntervalDtype):
        ends = [_encode_column(encoder, end) for end in (values.left, values.right)]
        return {"kind": "interval", "ends": ends, "closed": values.closed}
    raise Unsendable(f"has the dtype {dtype}. Use .astype() with a NumPy or nullable dtype.")


def _decode_column(decoder: Decoder, node: dict[str, Any]) -> Any:
    import numpy as np
    import pandas as pd

    kind = node["kind"]
    if kind == "interval":
        left, right = (_decode_column(decoder, end) for end in node["ends"])
        return pd.arrays.IntervalArray.from_arrays(left, right, node["closed"])
    if kind in ("object", "string", "str"):
        items = decoder.take_items(node["data"])
        if kind == "object":
            return arrays.object_array(items)
        return pd.Series(items, dtype=kind).array if kind == "string" else _default_strings(items)
    data = expect(decoder.value(node["data"]), np.ndarray)
    if data.ndim != 1 or data.dtype.kind not in "biufcmMS":
        raise Malformed("impossible column")
    if kind == "numpy":
        return data
    if kind == "zoned":
        return pd.DatetimeIndex(data).tz_localize("UTC").tz_convert(zones.decode(node["zone"])).array
    if kind == "category":
        categories = _distinct_labels(decoder, node["categories"])
        return pd.Categorical.from_codes(data, categories, ordered=expect(node["ordered"], bool))
    if kind == "nullable":
        make = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}.get(data.dtype.kind)
        return (make or pd.arrays.IntegerArray)(data, decoder.value(node["missing"]))
    if kind == "period":
        return pd.arrays.PeriodArray(data, dtype=pd.PeriodDtype(expect(node["freq"], str)))
    raise Malformed("unknown kind of column")


def _default_strings(items: list[Any]) -> Any:
    """Text as this pandas holds it by default: `str` from version 3, objects before."""
    import pandas as pd

    dtype = pd.Series([""]).dtype
    return arrays.object_array(items) if dtype.name == "object" else pd.array(items, dtype)
