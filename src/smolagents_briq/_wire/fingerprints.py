"""Digests of a tool's attributes, to tell whether the one built in the sandbox is the caller's.

Only the sandbox's digests travel. The caller's attributes may be keys, so even their hashes stay home.
"""

from __future__ import annotations

import hashlib
import logging
import re
import threading
import types
from collections.abc import Mapping, Sequence, Set
from functools import cached_property

from .encoder import Encoder
from .values import Allowance, Unsendable

DESCRIPTION = ("name", "description", "inputs", "output_type", "output_schema")
_BOOKKEEPING = {"is_initialized", "_abc_impl", "_last_request_time"}  # the last in the stock search tools
_STATELESS = (logging.Logger, type(threading.Lock()), type(threading.RLock()), property, cached_property)
_MAX_DEPTH = 12


class _Opaque(Exception):
    """The object keeps its state out of sight, as a connection does."""


def fingerprint(tool: object) -> dict[str, str | None]:
    """A digest for each attribute of the tool and of its own classes; None where there cannot be one."""
    attributes: dict[str, object] = {}
    for owner in reversed(type(tool).__mro__):
        if owner.__module__ not in ("builtins", "abc", "smolagents.tools"):
            attributes.update(vars(owner))
    attributes.update(vars(tool))
    return {
        name: _digest(name, value)
        for name, value in attributes.items()
        if not (name.startswith("__") or name in DESCRIPTION or name in _BOOKKEEPING)
    }


def _digest(name: str, value: object) -> str | None:
    if name == "authorized_imports" and isinstance(value, list):
        value = set(value)  # PythonInterpreterTool lists a set, whose order differs between processes
    try:
        return hashlib.sha256(ascii(_outline(value, ())).encode()).hexdigest()
    except _Opaque:
        return None


def _outline(value: object, parents: tuple[int, ...]) -> object:
    if id(value) in parents:
        return "cycle"
    if len(parents) > _MAX_DEPTH:
        raise _Opaque
    parents = (*parents, id(value))
    if isinstance(value, (str, bytes, int, float, type(None))):
        return repr(value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, _STATELESS):
        return type(value).__name__
    if isinstance(value, (classmethod, staticmethod)):
        return _outline(value.__func__, parents)
    if isinstance(value, types.FunctionType):
        if value.__name__ == "<lambda>":
            raise _Opaque
        return value.__name__, [_outline(cell.cell_contents, parents) for cell in value.__closure__ or ()]
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return value.__name__, _outline(value.__self__, parents)
    if isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return value.__name__
    if isinstance(value, Mapping):
        return sorted(ascii(_outline(pair, parents)) for pair in value.items())
    if isinstance(value, Set):
        return sorted(ascii(_outline(item, parents)) for item in value)
    if isinstance(value, Sequence):
        return [_outline(item, parents) for item in value]
    try:
        return hashlib.sha256(Encoder(Allowance()).encode(value, "")).hexdigest()
    except Unsendable:
        if not (hasattr(value, "__dict__") and _is_pure_python(type(value))):
            raise _Opaque from None
    return type(value).__name__, _outline(vars(value), parents)


def _is_pure_python(kind: type) -> bool:
    allocator: object = kind.__new__
    return allocator is object.__new__ or kind is types.SimpleNamespace
