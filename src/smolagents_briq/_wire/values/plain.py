"""The built-in values that stand for instances of classes which the other end may lack."""

from __future__ import annotations

import array
import datetime as dt
import enum
import numbers
import sys
from collections import deque
from collections.abc import Callable, Mapping, MappingView
from decimal import Decimal
from fractions import Fraction
from typing import Any

from . import arrays, records
from .format import Unsendable, is_instance

# Those that stand for a built-in container or string, so that their length can be checked before they are copied.
SIZED = (array.array, bytearray, deque, frozenset, list, Mapping, MappingView, range, set, tuple)

_CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    (enum.Enum, lambda member: member.value),
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    ((bytes, bytearray, memoryview), bytes),
    (dict, lambda value: {key: value[key] for key in value}),
    (Mapping, dict),
    (tuple, tuple),
    (frozenset, frozenset),
    (set, set),
    ((array.array, list, deque, range, MappingView), list),
    (dt.datetime, lambda value: dt.datetime.combine(value.date(), value.timetz())),
    (dt.date, lambda value: dt.date(value.year, value.month, value.day)),
    (numbers.Integral, int),
    (numbers.Rational, lambda value: Fraction(int(value.numerator), int(value.denominator))),
]
_KNOWN_BY_TEXT = [
    ("uuid", "UUID"),
    ("ipaddress", "IPv4Address"),
    ("ipaddress", "IPv6Address"),
    ("numpy", "dtype"),
    ("pandas", "Interval"),
    ("pandas", "Period"),
    ("pandas.api.extensions", "ExtensionDtype"),
    ("polars", "DataType"),
    ("pyarrow", "DataType"),
    ("pydantic.networks", "AnyUrl"),
    ("sympy", "Symbol"),
]


def plain(value: Any) -> Any:
    """Raises `Unsendable` if no built-in value is a natural one."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if pandas and isinstance(value, (pandas.Timestamp, pandas.Timedelta)):
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            raise Unsendable("has nanoseconds, which datetime lacks. Use .round('us') or str() of it.")
        return value.to_pydatetime() if isinstance(value, pandas.Timestamp) else value.to_pytimedelta()
    if is_pandas_list(value):
        return value.tolist()
    if is_instance(value, "numpy", "generic"):
        return arrays.plain_scalar(value)
    if is_instance(value, "pyarrow", "Scalar"):
        return value.as_py()
    if any(is_instance(value, module, name) for module, name in _KNOWN_BY_TEXT):
        return str(value)
    if records.is_record(value):
        return records.as_record(value)
    for kind, convert in _CONVERSIONS:
        if isinstance(value, kind):
            return convert(value)
    if is_instance(value, "sympy", "MatrixBase"):
        return value.tolist()
    if is_instance(value, "sympy", "Basic"):
        return _plain_sympy(value)
    if is_instance(value, "polars", "LazyFrame"):
        raise Unsendable("is a LazyFrame, which is a query and not yet a table. Use .collect().")
    if isinstance(value, numbers.Real):  # such as mpmath's
        return _float_or_decimal(value)
    raise Unsendable(
        f"is a {type(value).__name__}, which cannot cross between host and sandbox. "
        "Use plain data instead: text, numbers, bytes, lists and dicts."
    )


def is_pandas_list(value: object) -> bool:
    return is_instance(value, "pandas", "Index") or is_instance(value, "pandas.api.extensions", "ExtensionArray")


def is_series_of_dtypes(value: Any) -> bool:
    """Whether this is a table's `dtypes`, which is a Series in form but holds no data."""
    if not is_instance(value, "pandas", "Series") or value.dtype != object or not value.index.is_unique:
        return False
    kinds = sys.modules["numpy"].dtype, sys.modules["pandas"].api.extensions.ExtensionDtype
    return len(value) > 0 and all(isinstance(item, kinds) for item in value)


def _plain_sympy(value: Any) -> Any:
    sympy = sys.modules["sympy"]
    if value is sympy.true or value is sympy.false:
        return bool(value)
    if isinstance(value, (sympy.Tuple, sympy.FiniteSet)):
        return tuple(value) if isinstance(value, sympy.Tuple) else list(value)
    if value.is_Float:
        return _float_or_decimal(value)
    if value.is_Number:  # infinity or NaN
        return float(value)
    if value.is_number and value.is_finite:
        real, imaginary = value.evalf(20).as_real_imag()
        if real.is_Number and imaginary.is_Number and abs(real) + abs(imaginary) < sys.float_info.max:
            return complex(real, imaginary) if imaginary else float(real)
    raise Unsendable(f"is a SymPy {type(value).__name__} that no built-in number holds. Use str() of it.")


def _float_or_decimal(value: Any) -> float | Decimal:
    """A number with more digits than a float holds keeps them."""
    nearest = float(value)
    return nearest if not value - nearest or nearest != nearest else Decimal(str(value))
