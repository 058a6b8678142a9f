"""Sample values, and a strict way to compare them."""

import datetime as dt

import numpy as np
import pandas as pd

from smolagents_briq._wire.values.format import Allowance

FRAME = pd.DataFrame(
    {
        "when": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        "kind": pd.Categorical(["a", None, "b"]),
        "amount": [1.5, np.nan, 3],
        "note": ["x", None, "語"],
    },
    index=pd.Index([10, 20, 30], name="id"),
)


OUTWARD = Allowance(rich=True, trusted=False)


def shape(value):
    """Equal only for the same types all the way down, and for NaN too."""
    if isinstance(value, dict):
        return dict, [(shape(key), shape(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [shape(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(shape(item)) for item in value)
    return type(value), value.isoformat() if isinstance(value, dt.datetime | dt.time) else repr(value)
