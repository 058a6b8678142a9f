"""Saving an instance so that it keeps its class and all its attributes, and loads without its class's help.

There are three ways. The code's own `__reduce__` is obeyed. An instance of a class whose base in C we know is
taken apart by its structure. Any other is left to its library's way, to which we add what that drops.
"""

from __future__ import annotations

import builtins
import copyreg
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

from . import rebuilders
from .inspection import ATOMS, attributes_of, find_in_classes, is_data, is_native, lines_in_memory, module_name_of
from .modules import Modules
from .reductions import Call, Reduction, Step, in_steps

PROTOCOL = 5
NEW_OBJECT: Any = vars(copyreg)["__newobj__"]
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__getnewargs__")
# The hooks of these modules lose something, or fail in a cycle, and the structure has all that they would save.
_NEEDLESS_HOOKS = ("collections", "dataclasses", "bs4", "bs4.element", "_weakrefset")
_IMMUTABLE: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    complex: lambda value: complex(complex.real.__get__(value), complex.imag.__get__(value)),
    str: str.__str__,
    bytes: lambda value: bytes.__getnewargs__(value)[0],
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: list(frozenset.__iter__(value)),
}
_MAPPINGS = (dict, OrderedDict, defaultdict)
_KNOWN = (object, list, set, deque, bytearray, property, classmethod, staticmethod, *_MAPPINGS, *_IMMUTABLE)
_UNSAVED_FIELDS = ("__weakref__", "obj", "exceptions", "message")  # of built-in exceptions
_SMALL, _LARGE = 50, 10_000


def count_references(value: object) -> int:
    attributes = attributes_of(value)
    return sys.getrefcount(attributes)


UNSHARED = count_references(Exception())  # for the `__dict__` of an object, if nothing else refers to it


class Layout:
    """How the instances of one class are saved."""

    def __init__(self, kind: type, modules: Modules, is_own: Callable[[type], bool]) -> None:
        self._kind, self._modules = kind, modules
        self._is_own = is_own(kind)
        self._native: Any = next(filter(is_native, kind.__mro__))
        self._base: Any = next(each for each in kind.__mro__ if not is_own(each) and issubclass(each, self._native))
        self._is_exception = issubclass(kind, BaseException) and self._native.__name__ in vars(builtins)
        self._own_names = _names_used_by([each for each in kind.__mro__ if is_own(each)])
        self._slots = self._find_slots()
        self._has_value_hash = isinstance(find_in_classes(kind, "__hash__"), FunctionType)
        hooks = {name: hook for name in _HOOKS if (hook := self._find_hook(name))}
        if kind in copyreg.dispatch_table:
            hooks["__reduce_ex__"] = copyreg.dispatch_table[kind]
        own_hooks = {name for name, hook in hooks.items() if modules.is_own(hook)}
        self.has_own_hooks = bool(own_hooks)
        self._reduces_itself = bool(own_hooks & {"__reduce_ex__", "__reduce__"})
        self._has_state_hooks = bool(hooks.keys() & {"__getstate__", "__setstate__"})
        self._get_state = hooks.get("__getstate__")
        self._drops_on_purpose = "__getstate__" in own_hooks
        is_librarys = any(name not in own_hooks for name in hooks)
        self._is_known = self._is_exception or (self._native in _KNOWN and not is_librarys)
        if self._is_exception and not own_hooks:
            self._has_state_hooks = False
        overrides = ("__new__", "__getattr__", "__getattribute__", "__class__")
        self.is_plain = (
            self._native is object
            and not (hooks or self._slots or self._has_value_hash)
            and bool(kind.__dictoffset__)
            and not any(name in vars(each) for each in kind.__mro__[:-1] for name in overrides)
        )
        self.is_left_to_pickle = not (self._is_own or self._is_known or kind.__dictoffset__ or own_hooks)
        self.is_librarys = not (self._is_known or own_hooks)
        self.can_wait = self._is_known and not (self._has_state_hooks or self._reduces_itself)

    def reduce(self, value: Any) -> Reduction:
        if self._reduces_itself or not self._is_known:
            reduction = default_reduction(value)
            if not isinstance(reduction, str):
                return reduction if self._reduces_itself else self._complete(value, *reduction)
            if not (self._native in _KNOWN and (self._is_own or not self._modules.can_import(value, reduction))):
                return reduction
        create, arguments, early, late = self.take_apart(value)
        return in_steps(value, create, arguments, early + late)

    def take_apart(self, value: Any) -> tuple[Any, tuple[Any, ...], list[Step], list[Step]]:
        """The call that makes it, the steps that its hash may need, and the other steps."""
        is_shared = count_references(value) > UNSHARED
        native, attributes, slots = self._native, attributes_of(value), self._read_slots(value)
        arguments: tuple[Any, ...] = (self._kind, native)
        if native in _IMMUTABLE:
            arguments += (_IMMUTABLE[native](value),)
        elif self._is_exception and "exceptions" in vars(native):
            arguments += (value.message, list(value.exceptions))
        early: list[Step] = []
        steps: list[Step] = []
        if self._has_state_hooks:
            default = (attributes or None, slots) if slots else dict(attributes) or None
            state = self._get_state(value) if self._get_state else default
            if self._has_value_hash and type(state) is dict:
                kept = {name: member for name, member in attributes.items() if state.get(name) is member}
                early, _ = _steps_for_hash(kept, {})
            if early:
                steps.append((rebuilders.set_state_afresh, (list(early[0][1]), state)))
            elif state is not None:
                steps.append((rebuilders.set_state, state))
        else:
            if self._has_value_hash:
                early, steps = _steps_for_hash(attributes, slots)
            if slots:
                steps.append((rebuilders.set_slots, slots))
            if is_shared:
                steps.append((rebuilders.assign, {"__dict__": attributes}))
            elif attributes:
                steps.append((rebuilders.set_attributes, attributes))
        return rebuilders.new, arguments, early, self._steps_for_contents(value) + steps

    def _steps_for_contents(self, value: Any) -> list[Step]:
        native = self._native
        if native in _MAPPINGS:
            keys, values = list(native.keys(value)), list(native.values(value))
            return [(rebuilders.add_pairs, (native, keys, values))]
        if native in (list, set):
            return [(rebuilders.add_items, (native, list(native.__iter__(value))))]
        if native is deque:
            return [(rebuilders.initialize, (deque, (list(deque.__iter__(value)), value.maxlen)))]
        if native is bytearray:
            return [(rebuilders.initialize, (bytearray, (bytes(memoryview(value)),)))]
        if native is property:
            return [(rebuilders.initialize, (property, (value.fget, value.fset, value.fdel, value.__doc__)))]
        if native in (classmethod, staticmethod):
            return [(rebuilders.initialize, (native, (value.__func__,)))]
        return _steps_for_exception(value) if self._is_exception else []

    def _complete(
        self, value: Any, create: Any, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None,
        setter: Any = None,
    ) -> Reduction:  # fmt: skip
        """Add what the library's reduction drops, and keep it from calling the methods of the code's subclass."""
        extras = self._steps_for_extras(value, state)
        if not (self._is_own or extras):
            return create, arguments, state, items, pairs, setter
        steps: list[Step] = []
        if self._is_own and create is self._kind:
            create, arguments = rebuilders.construct, (self._kind, self._base, *arguments)
        elif self._is_own and create is NEW_OBJECT:
            create, arguments = rebuilders.new, (self._kind, self._base, *arguments[1:])
        if items is not None:
            steps.append((rebuilders.add_items, (self._base, list(items))))
        if pairs := list(pairs or ()):
            steps.append((rebuilders.add_pairs, (self._base, *map(list, zip(*pairs, strict=True)))))
        if state is not None:
            steps.append((setter or rebuilders.set_state, state))
        if self._is_own:
            steps.append((rebuilders.set_class, self._kind))
        return in_steps(value, create, arguments, steps + extras)

    def _steps_for_extras(self, value: Any, state: Any) -> list[Step]:
        """A library also drops caches and handles, on purpose. So keep what the code has set, and public data."""
        attributes = attributes_of(value)
        if self._drops_on_purpose or (state is attributes and attributes):
            return []
        saved = state if type(state) is dict else {}
        set_by_code = self._own_names | self._modules.assigned.get(id(value), set())
        keeps_all = self._is_own and self._base is self._native

        def is_extra(name: Any, member: object) -> bool:
            if name in saved:
                return False
            is_public = not str(name).startswith("_")
            return keeps_all or name in set_by_code or (is_public and is_data(member, _LARGE, self._modules.is_own))

        extras = {name: member for name, member in attributes.items() if is_extra(name, member)}
        slots = self._read_slots(value) if self._is_own else {}
        slots = {name: member for name, member in slots.items() if name not in dir(self._base)}
        return [step for step in ((rebuilders.set_attributes, extras), (rebuilders.set_slots, slots)) if step[1]]

    def _find_hook(self, name: str) -> Any:
        """The method of that name, unless it is the one in C that we know, or one that we do better without."""
        hook = find_in_classes(self._kind, name)
        if type(hook) is not FunctionType:
            return None if self._native in _KNOWN or self._is_exception else hook
        module = hook.__globals__.get("__name__")
        if module == "attr._make" and name.endswith("state__"):
            return None
        if self._native in _KNOWN and (module in _NEEDLESS_HOOKS or (module == "enum" and self._is_own)):
            return None
        return hook

    def _find_slots(self) -> dict[str, Any]:
        slots = {}
        for kind in reversed(self._kind.__mro__):
            native = is_native(kind)
            if not native or self._is_exception or kind is defaultdict:
                for name, member in vars(kind).items():
                    is_slot = type(member) is MemberDescriptorType and member.__objclass__ is kind
                    if is_slot and not (native and name in _UNSAVED_FIELDS):
                        slots[name] = member
        return slots

    def _read_slots(self, value: object) -> dict[str, Any]:
        slots = {}
        for name, slot in self._slots.items():
            with suppress(AttributeError):  # It is empty.
                member = slot.__get__(value)
                # An empty field of a built-in exception reads as None, but is not printed as None would be.
                if member is not None or module_name_of(slot.__objclass__) != "builtins":
                    slots[name] = member
        return slots


def default_reduction(value: Any) -> Reduction:
    reduce = copyreg.dispatch_table.get(type(value))
    return reduce(value) if reduce else find_in_classes(type(value), "__reduce_ex__")(value, PROTOCOL)


def _steps_for_hash(attributes: dict[str, Any], slots: dict[str, Any]) -> tuple[list[Step], list[Step]]:
    """In a cycle, it is put in a set before all its attributes are loaded. So data goes first, and sets last."""
    members = attributes | slots
    if ATOMS.issuperset(map(type, members.values())):
        return [], []
    data = {name: member for name, member in members.items() if is_data(member, _SMALL)}
    others = [name for name, member in members.items() if name not in data]
    others.sort(key=lambda name: not find_in_classes(type(members[name]), "__hash__"))
    return [(rebuilders.set_slots, data)], [(rebuilders.set_slots, {name: members[name]}) for name in others[:-1]]


def _steps_for_exception(error: BaseException) -> list[Step]:
    fields = {name: vars(BaseException)[name].__get__(error) for name in ("args", "__cause__", "__context__")}
    entries, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        entries.append((code.co_filename, code.co_name, entry.tb_lineno or 0, lines_in_memory(code.co_filename)))
        entry = entry.tb_next
    fields["__traceback__"] = Call(rebuilders.traceback, entries)
    return [(rebuilders.set_exception_fields, fields)]


def _names_used_by(classes: list[type]) -> set[str]:
    methods = [member for kind in classes for member in vars(kind).values() if type(member) is FunctionType]
    return {name for method in methods for name in method.__code__.co_names}
