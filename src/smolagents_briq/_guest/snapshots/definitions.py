"""Functions and classes that cannot be imported, saved whole."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import gc
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from . import rebuilders
from .inspection import ATOMS, attributes_of, class_dict, is_data, is_native, lines_in_memory, map_texts
from .reductions import Call, Reduction, Step, in_steps

_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
_FUNCTION_ATTRIBUTES = (*_NAMES, "__defaults__", "__kwdefaults__", "__type_params__")
# Setting one of these on a finished class would reach `type`'s own attribute of that name.
_SET_AT_CREATION = ("__module__", "__dict__", "__class__", "__name__")
_NOT_SAVED = ("_abc_impl", "__slotnames__", *_SET_AT_CREATION)
_METHODS = (FunctionType, classmethod, staticmethod, property)
_SMALL_NAMESPACE = 100


class Definitions:
    """Reduces functions and classes for one pickler."""

    def __init__(self, variables: set[int]) -> None:
        self._variables = variables  # the id of each variable's value
        self._namespaces: dict[int, Call] = {}
        self._made: dict[int, list[type]] = {}

    def reduce_function(self, function: FunctionType, namespace: Call | None) -> Reduction:
        """`namespace` gives its globals, if they are a module's."""
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES if hasattr(function, name)}
        # From Python 3.14 on, reading the annotations would evaluate them.
        annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"
        attributes[annotations] = getattr(function, annotations)
        steps: list[Step] = [(rebuilders.assign, attributes | {"__dict__": vars(function)})]
        names: Any = namespace or function.__globals__
        if not (namespace or id(names) in self._variables or _is_small(names)):
            # A library that generates code often gives it a copy of a whole module's globals.
            used = {name: names[name] for name in ("__name__", *_names_in(function.__code__)) if name in names}
            names = self._namespaces.setdefault(id(names), Call(dict))
            steps.insert(0, (rebuilders.finish, Call(dict.update, names, used)))
        return in_steps(function, rebuilders.function, (function.__code__, names, function.__closure__), steps)

    def reduce_cell(self, cell: CellType) -> Reduction:
        try:
            contents = cell.cell_contents
        except ValueError:  # It is empty.
            return rebuilders.cell, ()
        contents = self._namespaces.get(id(contents), contents)
        return in_steps(cell, rebuilders.cell, (), [(rebuilders.assign, {"cell_contents": contents})])

    def reduce_class(self, kind: type) -> Reduction:
        """It is made empty and then filled, so no metaclass, `__init_subclass__` or `__set_name__` runs again."""
        if is_native(kind):
            raise pickle.PicklingError(f"it holds {kind.__qualname__}, a compiled class that cannot be imported")
        self._namespaces[id(class_dict(kind))] = Call(rebuilders.class_namespace, kind)  # Annotations refer to it.
        members = dict(attributes_of(kind))
        storage = [name for name, member in members.items() if _is_storage(member, name, kind)]
        members = {name: member for name, member in members.items() if name not in storage}
        body = {name: members[name] for name in _SET_AT_CREATION if name in members}
        body["__qualname__"] = kind.__qualname__
        if "__slots__" in members:
            body["__slots__"] = storage
        members = {name: member for name, member in members.items() if name not in _NOT_SAVED}
        # An attribute may hold instances of the class, which need its methods to be loaded.
        first = {name: member for name, member in members.items() if _is_needed_first(name, member)}
        rest = {name: member for name, member in members.items() if name not in first}
        steps: list[Step] = [(rebuilders.set_class_attributes, each) for each in (first, rest)]
        steps.append((rebuilders.order_class, list(attributes_of(kind))))
        if isinstance(kind, abc.ABCMeta):
            steps.append((rebuilders.register_subclasses, virtual_subclasses(kind)))
        python = None if type(kind) is type else rebuilders.PYTHON  # What a metaclass adds differs between them.
        arguments = (self._made.setdefault(id(kind), []), type(kind), kind.__name__, kind.__bases__, body, python)
        return in_steps(kind, rebuilders.empty_class, arguments, steps)


def virtual_subclasses(kind: type) -> list[type]:
    with suppress(AttributeError):  # Its metaclass has passed ABCMeta by.
        return [found for reference in _abc._get_dump(kind)[0] if (found := reference()) is not None]
    return []


def reduce_code(code: CodeType) -> Reduction:
    paths: list[str] = []
    map_texts(code, lambda text: paths.append(text) or text)  # type: ignore[func-returns-value]
    lines = lines_in_memory(code.co_filename)
    return rebuilders.code, (MAGIC_NUMBER, rebuilders.PYTHON, marshal.dumps(code), lines, paths)


def read_cache(cached: Any) -> tuple[Any, list[tuple[Any, Any, Any]]]:
    """The function behind an `lru_cache`, and each call that it remembers, with the oldest first.

    Only the garbage collector's view shows them: the links of a bounded cache, the dict and the function, and the
    mark that comes before a key's keyword arguments.
    """
    parts = gc.get_referents(cached)
    at = next(index for index in reversed(range(len(parts))) if type(parts[index]) is object)
    cache, function = sorted(parts[at - 2 : at], key=lambda part: type(part) is not dict)
    mark, links, parameters = parts[at], parts[1 : at - 2], cached.cache_parameters()
    stride = len(links) // len(cache) if links else 0
    calls = []
    for key, result in zip(links[::stride], links[1::stride], strict=True) if links else cache.items():
        words = list(key) if type(key) is tuple else [key]
        split = next((index for index, word in enumerate(words) if word is mark), None)
        if parameters["typed"]:  # The type of each argument follows.
            del words[len(words) // 2 if split is None else len(words) - (len(words) - 1 + split) // 3 :]
        named = [] if split is None else words[split + 1 :]
        calls.append((words[:split], dict(zip(named[::2], named[1::2], strict=True)), result))
    return function, calls


def reduce_type_parameter(value: Any) -> Reduction:
    """From Python 3.12 on these are written in C, and would be saved by a name that does not find them."""
    kind, options = type(value), {}
    if kind.__name__ == "TypeAliasType":
        arguments, options = (value.__value__,), {"type_params": value.__type_params__}
    else:
        arguments = tuple(getattr(value, "__constraints__", ()))
        names = ("bound", "covariant", "contravariant", "infer_variance", "default")
        options = {name: getattr(value, f"__{name}__") for name in names if hasattr(value, f"__{name}__")}
    return rebuilders.type_parameter, (kind, (value.__name__, *arguments), options, value.__module__)


def public_module(kind: type) -> str | None:
    """The standard library moves classes between private modules, so another Python needs the public name."""
    package, _, rest = kind.__module__.partition(".")
    is_exported = vars(sys.modules[package]).get(kind.__qualname__) is kind if package in sys.modules else False
    return package if rest.startswith("_") and package in sys.stdlib_module_names and is_exported else None


def _is_small(namespace: dict[str, Any]) -> bool:
    return "__name__" not in namespace and len(namespace) < _SMALL_NAMESPACE


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_storage(member: Any, name: str, kind: type) -> bool:
    is_descriptor = type(member) in (MemberDescriptorType, GetSetDescriptorType)
    return is_descriptor and member.__name__ == name and member.__objclass__ is kind


def _is_needed_first(name: str, member: object) -> bool:
    return type(member) in ATOMS or type(member) in _METHODS or name == "__parameters__" or is_data(member, 50)
