"""Looking into objects without running any of their code."""

from __future__ import annotations

import gc
import linecache
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    GetSetDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_NATIVE_MEMBERS = (WrapperDescriptorType, MethodDescriptorType, GetSetDescriptorType)


def attributes_of(value: object) -> Any:
    """Its `__dict__`, or an empty one."""
    if issubclass(type(value), type):
        return vars(type)["__dict__"].__get__(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def class_dict(kind: type) -> dict[str, Any]:
    """The dict itself, which `vars` only shows."""
    namespace: dict[str, Any] = gc.get_referents(attributes_of(kind))[0]
    return namespace


def module_name_of(kind: type) -> str:
    try:
        name = vars(type)["__module__"].__get__(kind)
    except AttributeError:
        return ""
    return name if isinstance(name, str) else ""


def find_in_classes(kind: type, name: str) -> Any:
    """The attribute as the nearest class has it, or None."""
    for each in kind.__mro__:
        if name in (members := vars(each)):
            return members[name]
    return None


def is_native(kind: type) -> bool:
    """Whether the class is written in C, so that its instances may hold more than their attributes."""
    if kind.__flags__ & IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    return any(
        (
            type(member) in _NATIVE_MEMBERS
            and member.__objclass__ is kind
            and name not in ("__dict__", "__weakref__")
        )
        or (type(member) is BuiltinFunctionType and member.__self__ is kind)
        for name, member in vars(kind).items()
    )


def native_method(kind: type, name: str) -> Any:
    for each in kind.__mro__:
        if type(method := vars(each).get(name)) in (WrapperDescriptorType, BuiltinFunctionType):
            return method


def members_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def is_data(value: object, max_items: int, also: Callable[[Any], bool] = lambda _: False) -> bool:
    """Whether it is made of so many numbers, texts and built-in containers, and of objects that `also` accepts."""
    pending: list[Any] = [value]
    for item in pending:
        if type(item) in CONTAINERS:
            if len(pending) + len(item) > max_items:
                return False
            pending += members_of(item)
        elif type(item) not in ATOMS and not also(item):
            return False
    return True


def reach(starts: list[Any], members: Callable[[Any], list[Any]], limit: int) -> dict[int, Any]:
    """By id, the objects that are nearest to the starts, but for numbers and texts."""
    found, pending = {id(each): each for each in starts}, list(starts)
    for value in pending:
        if len(found) >= limit:
            break
        new = {id(each): each for each in members(value) if type(each) not in ATOMS and id(each) not in found}
        found |= new
        pending += new.values()
    return found


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of compiled code, with each text that has a slash in it changed."""
    if type(value) is CodeType:
        filename, constants = map_texts((value.co_filename, value.co_consts), change)
        return value.replace(co_filename=filename, co_consts=constants)
    if type(value) is tuple:
        return tuple(map_texts(item, change) for item in value)
    return change(value) if type(value) is str and "/" in value else value


def lines_in_memory(filename: str) -> list[str] | None:
    """The source of an action or a tool, which no file is sure to have."""
    entry: Any = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None
