"""Coverage-guided fuzzing of the reply and value decoders: `nox -s fuzz`.

Each input must be refused as malformed, or give something that CodeAgent can print.
Keep what this finds in test_hostile_guest.py.
"""

import datetime as dt
import sys
import tempfile
import warnings
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import atheris
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)
from PIL import Image

with atheris.instrument_imports(include=["smolagents_briq._wire"]):
    from smolagents_briq._wire.messages import Reply, pack, unpack_report
    from smolagents_briq._wire.parsing import Malformed
    from smolagents_briq._wire.values.decoder import Decoder
    from smolagents_briq._wire.values.encoder import Encoder
    from smolagents_briq._wire.values.format import Allowance

ALLOWANCE = Allowance(trusted=False, chars=65_536, size=2**20, pixels=10**6)
DAYS = pd.date_range("2020", periods=2, tz="Europe/Paris")
COLUMNS = [DAYS, pd.period_range("2020", periods=2), pd.cut([1, 2], 2), pd.array([1, None]), ["a", None], [(1,), 2]]
ROWS = [[[{"a": 1.5, "b": b"x"}], None], [Decimal(1)], [dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], [dt.time(1)]]
SEEDS = [
    [{(1, b"x"): {2.5}}, 1j, Decimal(1), Fraction(1, 2), Path("a"), DAYS[0], dt.time(1), dt.timedelta(1)],
    [np.array(["a"]), np.ma.masked_less([1, 2], 2), np.zeros(1, "i1,M8[s]")],
    Image.new("P", (2, 2), (1, 2, 3)),
    pd.DataFrame({"a": [1, 2]}, [DAYS, ["x", "y"]]),
    *(pd.Series(column, column) for column in COLUMNS),
    *(pl.Series(rows) for rows in ROWS),
    *(pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))) for rows in ROWS),
    pl.DataFrame({"c": ["a"], "a": [[1]]}, {"c": pl.Categorical, "a": pl.Array(pl.Int8, 1)}),
    pd.Series([[("k", "v")]], dtype=pd.ArrowDtype(pa.map_(pa.string(), pa.dictionary(pa.int8(), pa.string())))),
]


def decode(data):
    try:
        reply = unpack_report(data, 4096) if data[:1] == b"{" else Reply("final", body=data)
        decoded = Decoder(ALLOWANCE).decode(reply.body)
    except Malformed:
        return
    f"{''.join(each for each in vars(reply).values() if isinstance(each, str))}{decoded}".encode()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(Encoder(ALLOWANCE).encode(seed, "seed"))
        Path(corpus, "reply").write_bytes(pack(Reply("final", boot="boot", id=1, result="r", body=b"safe:1")))
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], decode)
        atheris.Fuzz()
