"""The codec's properties, which need thousands of examples and so no kernel."""

import datetime as dt
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from smolagents.serialization import SafeSerializer

from smolagents_briq._wire.values.decoder import Decoder
from smolagents_briq._wire.values.encoder import Encoder
from smolagents_briq._wire.values.format import Allowance
from smolagents_briq._wire.values.zones import encode as encode_zone
from support.values import OUTWARD, shape

zones = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=-3.5))])
keys = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.floats(allow_nan=False), st.dates(),
    st.complex_numbers(allow_nan=False), st.decimals(allow_nan=False), st.times(timezones=zones),
    st.datetimes(timezones=zones), st.text("ab/. ").map(Path),
    st.timedeltas(dt.timedelta(days=-9999), dt.timedelta(days=9999)),
)  # fmt: skip


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner),
            st.lists(inner).map(tuple),
            st.sets(keys),
            st.frozensets(keys),
            st.dictionaries(st.one_of(keys, st.tuples(keys)).filter(lambda key: key != "__type__"), inner),
        ),
        max_leaves=12,
    )


def round_trip(value, allowance=OUTWARD):
    return Decoder(allowance).decode(Encoder(allowance).encode(value, "value"))


beyond_smolagents = st.one_of(
    st.timedeltas(),
    st.fractions(),
    st.floats(),
    st.datetimes(timezones=st.just(zoneinfo.ZoneInfo("Europe/Paris"))),
    st.dictionaries(st.sampled_from(["__type__", "data"]), st.sampled_from(["set", "ndarray", [2, 2]])),
)


@settings(max_examples=300)
@given(nested(keys | beyond_smolagents))
def test_every_plain_value_round_trips(value):
    assert shape(round_trip(value)) == shape(value)


@settings(max_examples=300)
@given(nested(keys))
def test_each_codec_reads_what_the_other_writes(value):
    assert shape(SafeSerializer.loads(Encoder(OUTWARD).encode(value, "value").decode())) == shape(value)
    assert shape(Decoder(OUTWARD).decode(SafeSerializer.dumps(value).encode())) == shape(value)


@given(st.text(st.sampled_from('[]{}"\\,x'), min_size=400, max_size=900))
def test_brackets_in_text_are_not_nesting(text):
    assert round_trip([text, "[" * 500]) == [text, "[" * 500]


@settings(max_examples=200)
@given(
    npst.arrays(
        npst.scalar_dtypes()
        | npst.unicode_string_dtypes()
        | npst.byte_string_dtypes()
        | npst.array_dtypes().filter(lambda dtype: len(dtype.names) == len(dtype.fields)),
        npst.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.booleans(),
)
def test_every_array_round_trips(array, transpose):
    array = array.T if transpose else array
    result = round_trip(array, Allowance() if array.dtype.kind == "U" else OUTWARD)  # which refuses surrogates
    assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert result.flags.writeable


@given(
    st.sampled_from(["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "I", "F", "I;16"]), st.randoms(), st.integers(0, 9)
)
def test_every_image_round_trips(mode, random, width):
    image = Image.frombytes(mode, (width, 3), random.randbytes(120))
    if mode == "P":
        image.putpalette(random.randbytes(768))
        image.info["transparency"] = 3
    result = round_trip(image)
    assert (result.mode, result.size, result.tobytes()) == (mode, image.size, image.tobytes())
    assert (result.getpalette(), result.info) == (image.getpalette(), image.info)


COLUMNS = [
    np.array([1, 2, 3], "int16"),
    [0.5, np.nan, np.inf],
    [True, False, True],
    ["é", None, ""],
    pd.array(["a", None, "c"], "string"),
    pd.array([2**60, None, 3], "Int64"),
    pd.array([0.5, None, 1], "Float32"),
    pd.array([True, None, False], "boolean"),
    pd.Series([(1, 2), "b", dt.date(2020, 1, 1)], dtype=object).array,
    pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
    pd.to_datetime(["2020-01-01 00:00:00.000000001", None, "2021-01-01 00:00:00.000000000"]),
    pd.date_range("2020-10-25 01:00", periods=3, freq="h", tz="Europe/Paris"),
    pd.date_range("2020-01-01", periods=3, freq="MS", tz="UTC"),
    pd.to_timedelta([1, None, 3], unit="s"),
    pd.period_range("2020-01", periods=3, freq="M"),
    pd.cut([1, 5, 9], 2),
    pd.interval_range(0, 3),
]
columns = st.sampled_from(COLUMNS)
indexes = st.one_of(
    st.just(pd.RangeIndex(9, 0, -3, name="r")),
    st.just(pd.Index(["twice", "twice", "once"])),
    columns.map(lambda values: pd.Index(values, name=("a", 1), tupleize_cols=False)),
    st.tuples(columns, columns).map(lambda levels: pd.MultiIndex.from_arrays(levels, names=["x", None])),
)


@settings(max_examples=150)
@given(st.lists(columns, max_size=3), indexes, st.sampled_from([["a", "b", "c"], [1, 1, "x"]]), st.integers(0, 3))
def test_every_table_round_trips(values, index, labels, rows):
    frame = pd.DataFrame(dict(enumerate(values)), index=range(3))
    frame.index, frame.columns = index, labels[: len(values)]
    frame = frame.iloc[:rows]
    pd.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True, check_index_type=rows == 3)
    if values:
        pd.testing.assert_series_equal(round_trip(frame.iloc[:, 0]), frame.iloc[:, 0], check_index_type=rows == 3)


def test_a_long_list_round_trips():
    value = {"rows": [[n / 7 for n in range(25_000)]]}
    assert round_trip(value) == value


def test_unusual_arrays_go_in():
    masked = np.ma.masked_less([1, 2, 3], 2)
    assert round_trip(masked).tolist() == [None, 2, 3]
    objects = np.array([[{"a": np.arange(2)}, None]], dtype=object)
    assert repr(round_trip(objects, Allowance())) == repr(objects)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.array([1, "a"], dtype=object), "dtype object"),
        (pd.DataFrame({"s": pd.arrays.SparseArray([1])}), r"value\['s'\] has the dtype Sparse"),
        (pd.DataFrame({"f": [print]}), r"value\['f'\]\[0\] is a builtin"),
        (pd.Timestamp("2020-01-01 00:00:00.000000001"), "nanoseconds"),
        (np.datetime64("2020-01-01T00:00:00.000000001"), "no built-in type"),
    ],
)
def test_what_would_change_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        round_trip(value)


def test_a_zone_that_cannot_be_named_is_refused():
    class Seasonal(dt.tzinfo):
        def utcoffset(self, moment):
            return moment and dt.timedelta(hours=moment.month > 6)

    with pytest.raises(ValueError, match="IANA"):
        encode_zone(Seasonal())
