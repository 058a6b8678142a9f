"""cloudpickle, changed where it would give back something that behaves differently."""

from __future__ import annotations

import enum
import functools
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from . import rebuilders

PROTOCOL = 5
# The code must get the new process's own object under each of these names, and not a copy.
_SINGLETONS = (
    *("os:environ", "os:environb", "sys:stdin", "sys:stdout", "sys:stderr", "dataclasses:MISSING"),
    *("random:randint.__self__", "numpy.random:rand.__self__", "matplotlib:rcParams"),
)
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"),
    *("__annotations__", "__type_params__"),
)
Reduction = Any


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Saves the code's functions and classes by value, and tools and modules by name."""

    def __init__(self, file: Any, tools: Mapping[str, object], work: Path) -> None:
        self._work = work
        self._by_id: dict[int, Reduction] = {
            id(tool): (rebuilders.ToolReference, (name,)) for name, tool in tools.items()
        }
        for name in _SINGLETONS:
            if name.partition(":")[0] in sys.modules:
                with suppress(AttributeError):
                    self._by_id[id(pkgutil.resolve_name(name))] = (pkgutil.resolve_name, (name,))
        # A plain dict, since this is looked up for every object, and cloudpickle's ChainMap is slow.
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **_REDUCERS, type(work): self._reduce_path}
        super().__init__(file, PROTOCOL)

    def reducer_override(self, value: Any) -> Reduction:
        if id(value) in self._by_id:
            return self._by_id[id(value)]
        if not issubclass(type(value), (FunctionType, type, ModuleType, BaseException)):
            return NotImplemented
        if isinstance(value, BaseException):
            return _reduce_exception(value)
        if isinstance(value, ModuleType):
            return _reduce_module(value)
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented:
            return reduction
        if issubclass(value, enum.Enum):
            return _with_member_attributes(value, reduction)
        has_slots = "__slots__" in vars(value) and not issubclass(value, tuple)  # NamedTuple sets its own
        return _with_slots(value, reduction) if has_slots else reduction

    def _reduce_function(self, function: FunctionType) -> Reduction:
        """cloudpickle would give each function a copy of its globals, and of the cells that it shares."""
        module = function.__globals__.get("__name__", "")
        if module != "__main__" or function.__module__ != "__main__":
            reduction = super().reducer_override(function)
            if reduction is NotImplemented:  # it can be imported
                return reduction
        if module == "functools" and hasattr(function, "registry"):
            registry = dict(vars(function)["registry"])
            return functools.singledispatch, (registry[object],), registry, None, None, rebuilders.set_registry
        if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
            return super().reducer_override(function)
        attributes = {}
        for name in _FUNCTION_ATTRIBUTES:
            with suppress(AttributeError, NameError):  # annotations are evaluated here from Python 3.14 on
                attributes[name] = getattr(function, name)
        arguments = (function.__code__, module, function.__closure__)
        return rebuilders.function, arguments, attributes, None, None, rebuilders.set_attributes

    def _reduce_path(self, path: Path) -> Reduction:
        if path.is_absolute() and path.is_relative_to(self._work):
            return rebuilders.path_in_work, (str(path.relative_to(self._work)),)
        return Path, (str(path),)


def _reduce_module(module: ModuleType) -> Reduction:
    name = module.__name__
    if sys.modules.get(name) is not module:
        return NotImplemented
    submodules = [each for each in list(sys.modules) if each.startswith(f"{name}.") and "._" not in each]
    return rebuilders.module, (name, submodules)


def _reduce_exception(error: BaseException) -> Reduction:
    """pickle would call the class with the error's message, which the code's own `__init__` may not expect."""
    kind = type(error)
    if kind.__module__ != "__main__" or kind.__reduce__ is not BaseException.__reduce__:
        return NotImplemented
    return rebuilders.exception, (kind, error.args), vars(error)


def _reduce_code(code: CodeType) -> Reduction:
    entry: Any = linecache.cache.get(code.co_filename, ())
    is_only_in_memory = len(entry) == 4 and entry[1] is None
    lines = entry[2] if is_only_in_memory else None
    return rebuilders.code, (MAGIC_NUMBER, rebuilders.PYTHON, marshal.dumps(code), lines)


def _reduce_cell(cell: CellType) -> Reduction:
    try:
        state = {"cell_contents": cell.cell_contents}
    except ValueError:  # it is empty
        return rebuilders.cell, ()
    return rebuilders.cell, (), state, None, None, rebuilders.set_attributes


def _reduce_cached_function(cached: Any) -> Reduction:
    if cached.__module__ != "__main__":
        return cached.__reduce__()
    return rebuilders.cached_function, (cached.__wrapped__, cached.cache_parameters())


def _reduce_cached_property(cached: functools.cached_property[Any]) -> Reduction:
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def _refuse_file(file: io.TextIOWrapper) -> NoReturn:
    """cloudpickle would turn it into a string buffer."""
    raise pickle.PicklingError("it is a closed file" if file.closed else "it is an open file")


def _with_member_attributes(kind: type[enum.Enum], reduction: Reduction) -> Reduction:
    """cloudpickle drops what an enum's `__init__` has set on its members."""
    create, arguments, state, _, _, set_state = reduction
    members = {
        member.name: {name: value for name, value in vars(member).items() if not name.endswith("_")}
        for member in kind
    }
    return create, arguments, (set_state, state, members), None, None, rebuilders.set_enum_state


def _with_slots(kind: type[Any], reduction: Reduction) -> Reduction:
    """cloudpickle sets `__slots__` only once the class is made, when they have no effect."""
    create, (metaclass, name, bases, body, *others), *rest = reduction
    return create, (metaclass, name, bases, {**body, "__slots__": kind.__slots__}, *others), *rest


_REDUCERS = {
    CodeType: _reduce_code,
    CellType: _reduce_cell,
    type(functools.cache(int)): _reduce_cached_function,
    functools.cached_property: _reduce_cached_property,
    io.TextIOWrapper: _refuse_file,
}
