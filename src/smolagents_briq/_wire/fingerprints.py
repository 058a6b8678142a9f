"""Digests of a tool's attributes, to tell whether the one built in the sandbox is the caller's.

Only the sandbox's digests travel. The caller's attributes may be keys, so even their hashes stay on the host.
"""

from __future__ import annotations

import abc
import functools
import hashlib
import inspect
import logging
import re
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from .values.encoder import Encoder
from .values.format import Allowance, Unsendable

DESCRIPTION = ("name", "description", "inputs", "output_type", "output_schema")
_BOOKKEEPING = {"is_initialized", "_abc_impl", "_last_request_time"}  # the stock search tools keep the last
_STATELESS = (logging.Logger, type(threading.Lock()), type(threading.RLock()), property, functools.cached_property)
_MAX_DEPTH = 12


class _Opaque(Exception):
    """The object keeps its state out of sight, as a connection does."""


def fingerprint(instance: object | None, helpers: Mapping[str, object]) -> dict[str, str | None]:
    """What the two ends compare. A tool made from a function has no instance of its own, only helpers."""
    return ({} if instance is None else _attribute_digests(instance)) | _helper_digests(helpers)


def _attribute_digests(tool: object) -> dict[str, str | None]:
    """A digest for each attribute of the tool and of its own classes; None where there cannot be one."""
    attributes: dict[str, object] = {}
    for owner in reversed(type(tool).__mro__):
        if owner.__module__ not in ("builtins", "abc", "smolagents.tools"):
            attributes.update(vars(owner))
    attributes.update(vars(tool))
    # A client may hide some state, such as its TLS context. That matters only if a caller could have set it.
    is_stock = type(tool).__module__.startswith("smolagents.")
    hasher = _Hasher(allows_hidden_parts=is_stock or not _takes_arguments(type(tool)))
    return {
        name: hasher.digest(name, value)
        for name, value in attributes.items()
        if not (name.startswith("__") or name in DESCRIPTION or name in _BOOKKEEPING)
    }


def _helper_digests(helpers: Mapping[str, object]) -> dict[str, str | None]:
    """Digests of what running the same source again may not restore: defaults, and data kept on a definition."""
    hasher = _Hasher(allows_hidden_parts=True)
    parts = (part for name, helper in helpers.items() for part in _data_of(name, helper))
    return {name: digest for name, value in parts if (digest := hasher.digest(name, value))}


def _data_of(name: str, definition: Any) -> Iterator[tuple[str, object]]:
    if isinstance(definition, type) and type(definition) not in (type, abc.ABCMeta):
        return  # what a metaclass keeps, as for an enum or a pydantic model, varies between versions
    is_tool = any(base.__module__ == "smolagents.tools" for base in getattr(definition, "__mro__", ()))
    if inspect.isfunction(function := inspect.unwrap(definition)):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.default is not parameter.empty:
                yield f"{name}({parameter.name}=)", parameter.default
    for attribute, value in vars(definition).items():
        is_special = attribute.startswith("__") or attribute in _BOOKKEEPING
        member = getattr(value, "__func__", value)
        if inspect.isfunction(member):
            if isinstance(definition, type) and not is_special:
                yield from _data_of(f"{name}.{attribute}", member)
        elif not (is_special or is_tool or callable(value) or hasattr(value, "__get__")):
            yield f"{name}.{attribute}", value


def _takes_arguments(kind: type[Any]) -> bool:
    constructor = inspect.unwrap(kind.__init__)
    return constructor.__module__ != "smolagents.tools" and len(inspect.signature(constructor).parameters) > 1


class _Hasher:
    """Hashes an object by its contents, so that equal objects in two processes have one digest."""

    def __init__(self, allows_hidden_parts: bool) -> None:
        self._allows_hidden_parts = allows_hidden_parts

    def digest(self, name: str, value: object) -> str | None:
        if name == "authorized_imports" and isinstance(value, list):
            value = set(value)  # PythonInterpreterTool lists a set, whose order differs between processes
        try:
            return hashlib.sha256(ascii(self._describe(value, ())).encode()).hexdigest()
        except Exception:  # _Opaque, or the object's own refusal to be read
            return None

    def _describe(self, value: object, parents: tuple[int, ...]) -> object:
        if id(value) in parents:
            return "cycle"
        if len(parents) > _MAX_DEPTH:
            raise _Opaque
        inner = functools.partial(self._describe, parents=(*parents, id(value)))
        if isinstance(value, (str, bytes, int, float, type(None))):
            return repr(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, _STATELESS):
            return type(value).__name__
        if isinstance(value, (classmethod, staticmethod)):
            return inner(value.__func__)
        if isinstance(value, types.FunctionType):
            if value.__name__ == "<lambda>":
                raise _Opaque
            return value.__name__, [inner(cell.cell_contents) for cell in value.__closure__ or ()]
        if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            return value.__name__, inner(value.__self__)
        if isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__")):
            return value.__name__
        if isinstance(value, (Mapping, Set)):
            return sorted(ascii(inner(item)) for item in (value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, Sequence):
            return [inner(item) for item in value]
        with suppress(Unsendable):
            return hashlib.sha256(Encoder(Allowance()).encode(value, "")).hexdigest()
        return type(value).__name__, self._attributes(value, inner)

    def _attributes(self, value: object, inner: Callable[[object], object]) -> dict[str, object]:
        allocator: object = type(value).__new__
        is_pure_python = allocator is object.__new__ or type(value) is types.SimpleNamespace
        if not (is_pure_python and hasattr(value, "__dict__")):
            raise _Opaque
        descriptions = {}
        for name, attribute in sorted(vars(value).items()):
            try:
                descriptions[name] = inner(attribute)
            except Exception:
                if not self._allows_hidden_parts:
                    raise
        return descriptions
