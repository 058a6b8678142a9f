"""polars tables and pandas' Arrow dtypes: any dtype round-trips, and forged ones are refused in bounded memory."""

import datetime as dt
import json
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq._wire.parsing import Malformed
from smolagents_briq._wire.values import arrow_columns, attachments
from smolagents_briq._wire.values.decoder import Decoder
from smolagents_briq._wire.values.encoder import Encoder
from smolagents_briq._wire.values.format import Allowance, TooLarge
from support.values import OUTWARD

ANSWER = Allowance(trusted=False, chars=65_536, size=2**20)
MOMENTS = st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2037, 1, 1))
SPANS = st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999))
MONEY = st.decimals(-999, 999, places=2)
WORDS = st.sampled_from(["b", "a", "語"])


def round_trip(value, allowance=ANSWER):
    return Decoder(allowance).decode(Encoder(allowance).encode(value, "value"))


def nullable(values):
    return st.none() | values


def nested(leaves, make_list, make_array, make_struct):
    """Pairs of a dtype and a strategy for its values."""

    def struct(fields):
        values = st.fixed_dictionaries({name: nullable(values) for name, (_, values) in fields.items()})
        return make_struct({name: dtype for name, (dtype, _) in fields.items()}), values

    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: st.one_of(
            inner.map(lambda each: (make_list(each[0]), st.lists(nullable(each[1]), max_size=3))),
            inner.map(lambda each: (make_array(each[0], 2), st.lists(nullable(each[1]), min_size=2, max_size=2))),
            st.dictionaries(st.sampled_from(["x", "^.*$", ""]), inner, min_size=1).map(struct),
        ),
        max_leaves=4,
    )


def rows_of(dtypes):
    return dtypes.flatmap(lambda each: st.tuples(st.just(each[0]), st.lists(nullable(each[1]), max_size=5)))


ARROW_LEAVES = [
    (pa.int8(), st.integers(-128, 127)), (pa.uint64(), st.integers(0, 2**64 - 1)), (pa.bool_(), st.booleans()),
    (pa.float64(), st.floats(allow_nan=False)), (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.string(), st.text()), (pa.large_string(), st.text()), (pa.binary(), st.binary()),
    (pa.binary(2), st.binary(min_size=2, max_size=2)), (pa.null(), st.none()),
    (pa.date32(), st.dates()), (pa.date64(), st.dates()), (pa.time64("us"), st.times()), (pa.duration("ns"), SPANS),
    (pa.timestamp("ns"), MOMENTS), (pa.timestamp("us", "Europe/Paris"), MOMENTS), (pa.timestamp("us", "+05:30"), MOMENTS),
    (pa.decimal128(5, 2), MONEY), (pa.decimal256(50, 2), MONEY), (pa.large_list(pa.int8()), st.just([1])),
    (pa.map_(pa.string(), pa.int8()), st.lists(st.tuples(WORDS, nullable(st.just(1))), max_size=2)),
    (pa.dictionary(pa.int8(), pa.string()), WORDS), (pa.map_(pa.string(), pa.null()), st.just([("k", None)] * 2)),
]  # fmt: skip
POLARS_LEAVES = [
    (pl.Int8, st.integers(-128, 127)), (pl.UInt64, st.integers(0, 2**64 - 1)), (pl.Int128, st.integers(-(2**127), 2**127 - 1)),
    (pl.Float64, st.floats()), (pl.Float32, st.floats(width=32)), (pl.Boolean, st.booleans()),
    (pl.String, st.text()), (pl.Binary, st.binary()), (pl.Null, st.none()), (pl.Decimal(5, 2), MONEY),
    (pl.Date, st.dates()), (pl.Time, st.times()), (pl.Duration("ns"), SPANS), (pl.Datetime("ns"), MOMENTS),
    (pl.Categorical(), WORDS), (pl.Enum(["語", "unused", "a", "b"]), WORDS),
]  # fmt: skip


@settings(max_examples=100)
@given(rows_of(nested(ARROW_LEAVES, pa.list_, pa.list_, pa.struct)), st.integers(0, 2))
def test_every_arrow_column_round_trips(column, start):
    dtype, rows = column
    array = pa.array(rows, dtype)
    for chunks in ([array[start:]], [array, array]):
        series = pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks)))
        result = round_trip(series.to_frame("c"), OUTWARD)["c"]  # pandas cannot print some of these
        assert result.dtype == series.dtype
        assert pa.array(result).to_pylist() == pa.array(series).to_pylist()


@settings(max_examples=100)
@given(rows_of(nested(POLARS_LEAVES, pl.List, pl.Array, pl.Struct)), st.integers(0, 2))
def test_every_polars_column_round_trips(column, start):
    dtype, rows = column
    series = pl.Series("name", rows, dtype)
    for each in (series[start:], pl.concat([series, series], rechunk=False)):
        result = round_trip(each)
        assert (result.name, result.dtype, repr(result.to_list())) == ("name", each.dtype, repr(each.to_list()))


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame(),
        pl.DataFrame({"a": [1, 2]}).drop("a"),
        pl.DataFrame({"*": [1], "": [{}], "^a$": pl.Series([0.5]).cast(pl.Float16)}),
        pl.DataFrame({"zoned": pl.Series([1, None]).cast(pl.Datetime("ns", "Europe/Paris"))}),
        pl.DataFrame({"pooled": pl.Series(["a"], dtype=pl.Categorical(pl.Categories("own", "space", pl.UInt8)))}),
        pl.DataFrame({"map": pl.Series([{"x": 1}, None, {}], dtype=pl.Map(pl.String, pl.Int64))}),
        pl.DataFrame({"none wide": pl.Series([[], None], dtype=pl.Array(pl.Int8, 0))}),
        pl.DataFrame({"long": pl.int_range(70_000, eager=True)}),
    ],
    ids=lambda frame: "".join(frame.columns) or str(frame.height),
)
def test_unusual_polars_frames_round_trip(frame):
    result = round_trip(frame)
    assert (result.schema, result.shape) == (frame.schema, frame.shape) and result.equals(frame)


@pytest.mark.parametrize(
    "dtype", ["string[python]", "string[pyarrow]", "int64[pyarrow]", pd.ArrowDtype(pa.string())]
)
def test_an_index_and_a_chosen_storage_keep_their_types(dtype):
    values = pd.array([1, None]).astype(dtype)
    pd.testing.assert_series_equal(round_trip(pd.Series(values, values)), pd.Series(values, values))


def arrow_series(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


NESTED_DICTIONARY = pa.DictionaryArray.from_arrays([0], pa.array(["a"]).dictionary_encode())


def test_a_forged_dictionary_of_dictionaries_is_refused(monkeypatch):
    monkeypatch.setattr(arrow_columns, "_check_type", lambda dtype: None)
    with pytest.raises(Malformed, match="values are nested"):
        round_trip(arrow_series(NESTED_DICTIONARY), OUTWARD)


def deep(wrap, dtype):
    for _ in range(20):
        dtype = wrap(dtype)
    return dtype


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (pl.DataFrame({"o": pl.Series([print], dtype=pl.Object)}), r"value\['o'\] has the dtype Object"),
        (pl.LazyFrame(), r"Use \.collect\(\)"),
        (pl.Series(dtype=deep(pl.List, pl.Int8)), "nested more than 16"),
        (arrow_series(pa.array([], deep(pa.list_, pa.int8()))), "nested more than 16"),
        (arrow_series(pa.array([bytes(16)], pa.uuid())), "has the Arrow type extension"),
        (arrow_series(pa.array([["a"], None], pa.list_(pa.string_view()))), "has the Arrow type string_view"),
        (arrow_series(NESTED_DICTIONARY), "has the Arrow type dictionary"),
        (pl.Series([2**31 - 1]).cast(pl.Date), "too far away"),
        (pl.Series([None] * 1000, dtype=pl.Array(pl.Int8, 1000)), "nulls .* too much memory"),
        (
            arrow_series(pa.array([["x" * 10_000] * 1000], pa.list_(pa.dictionary(pa.int8(), pa.string())))),
            "too much memory",
        ),
        (arrow_series(pa.nulls(1000, pa.binary(10_000))), "nulls .* too much memory"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_what_cannot_cross_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        round_trip(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pl.repeat(None, 20_000_000, eager=True),
        lambda: pl.repeat("x" * 10**5, 10**5, eager=True),
        lambda: pl.repeat(b"x" * 10**5, 10**5, eager=True),
        lambda: arrow_series(pa.nulls(20_000_000)),
    ],
)
def test_a_column_over_the_limit_is_refused_before_it_is_copied(make):
    with pytest.raises(TooLarge, match="value_bytes"):
        round_trip(make())


def test_columns_are_counted_at_every_depth(monkeypatch):
    monkeypatch.setattr(attachments, "MAX_COLUMNS", 3)
    with pytest.raises(Malformed, match="more than 3 columns"):
        round_trip([pl.Series([{"a": 1}]), arrow_series(pa.array([[1]]))])


SAMPLES = [
    pl.DataFrame({"l": [[{"a": 1}], None], "d": [Decimal(1), None], "c": pl.Series(["a", "b"], dtype=pl.Categorical)}),
    pl.Series([[dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], None], dtype=pl.Array(pl.Datetime("ms", "UTC"), 1)),
    pl.DataFrame({"t": [dt.time(1)], "b": [b"x"], "m": pl.Series([{"x": 1}], dtype=pl.Map(pl.String, pl.Int8))}),
    arrow_series(pa.array([[("k", [1])], None], pa.map_(pa.string(), pa.list_(pa.timestamp("s", "UTC"), 1)))),
    arrow_series(pa.array([{"a": "x", "b": Decimal(1)}], pa.struct({"a": pa.dictionary(pa.int8(), pa.string()), "b": pa.decimal128(3)}))),
]  # fmt: skip
REPLACEMENTS = [None, True, -1, 0, 1, 2, 10**8, 10**30, "", "../x", "List", "Struct", "Null", "null", "map", [], {}]


def places(node):
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from places(node[key])


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_any_one_change_to_a_table_is_refused_or_printable(sample):
    """Each field of the description is replaced in turn, and then each byte of the data."""
    head, _, attached = Encoder(ANSWER).encode(sample, "value")[len(b"safe:") :].partition(b"\n")
    outer = json.loads(head)
    key = next((each for each in ("columns", "column") if each in outer), None)
    inner, data = (json.loads(attached[: outer[key]]), attached[outer[key] :]) if key else (None, attached)

    def is_refused(data):
        description = json.dumps(inner).encode() if key else b""
        document = json.dumps({**outer, key: len(description)} if key else outer).encode()
        try:
            str(Decoder(ANSWER).decode(b"safe:" + document + b"\n" + description + data)).encode()
        except Malformed:
            return True
        return False

    assert not is_refused(data)
    verdicts = [is_refused(data[:n] + byte + data[n + 1 :]) for n in range(len(data)) for byte in (b"\0", b"\x7f")]
    for parent, name in list(places([outer, inner])):
        original = parent[name]
        for parent[name] in REPLACEMENTS:
            verdicts.append(is_refused(data))
        parent[name] = original
    assert sum(verdicts) > len(verdicts) / 2
