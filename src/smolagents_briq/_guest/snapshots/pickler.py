"""The pickler: it refers to what installed modules hold, and saves whole what is the code's own."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from . import definitions, particular, rebuilders
from .inspection import attributes_of, is_data, is_native, module_name_of
from .instances import NEW_OBJECT, PROTOCOL, UNSHARED, Layout
from .modules import Modules, Place
from .reductions import Call, Reduction, Step, in_steps

_CACHED_FUNCTION = type(functools.cache(int))
_UNNAMED_TYPES = {id(kind): name for name, kind in vars(types).items() if isinstance(kind, type)}
_MAX_DATA_ITEMS = 1_000_000


class NeedsFork(BaseException):
    """One of the code's own hooks has to be called, and it could do anything to the kernel."""


@dataclass
class Context:
    """What every attempt at one snapshot knows."""

    modules: Modules
    tools: Mapping[int, str]  # each one's name, by its id
    folders: Collection[str]
    variables: set[int]  # the id of each variable's value
    nans: list[float]  # those that are NaN, which a dict or `in` finds only by its identity
    may_call_hooks: bool = False
    has_hooks: bool = False
    ready: dict[int, tuple[Any, Reduction]] = field(default_factory=dict)


class Pickler(pickle.Pickler):
    """One attempt. It copies every list, dict and set, since pickle does not ask about those."""

    def __init__(self, file: Any, context: Context) -> None:
        self.changes: list[tuple[str, Call]] = []  # what is to be done after the variables are loaded, by name
        self.waiting: list[Call] | None = None  # If it is a list, instances are made empty, and filled from it.
        self._context, self._modules, self._held = context, context.modules, context.modules.held
        self._definitions = definitions.Definitions(context.variables)
        self._layouts: dict[type, tuple[Layout, particular.Reducer | None]] = {}
        self._plain: dict[type, tuple[type]] = {}
        self._namespaces: dict[int, Call] = {}
        super().__init__(file, PROTOCOL)

    def reducer_override(self, value: Any) -> Reduction:
        # Most of a large state takes this short way.
        if (arguments := self._plain.get(type(value))) and id(value) not in self._held and self.waiting is None:
            attributes = value.__dict__
            if sys.getrefcount(attributes) <= UNSHARED:
                return NEW_OBJECT, arguments, attributes or None
            del attributes
        return self._reduce(value)

    def _reduce(self, value: Any) -> Reduction:
        kind, context = type(value), self._context
        if kind is Call:
            return value.reduction
        if id(value) in context.tools:
            return rebuilders.ToolReference, (context.tools[id(value)],)
        if kind is FunctionType or kind is _CACHED_FUNCTION or issubclass(kind, type):
            return self._reduce_definition(value)
        if issubclass(kind, ModuleType):
            return self._reduce_module(value)
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType) and value.__module__:
            # If the code has patched that name, it has this function again until the patch is loaded.
            is_found = self._modules.can_import(value, value.__name__)
            return NotImplemented if is_found else (rebuilders.lookup, (value.__module__, value.__name__))
        if id(value) in self._held:
            return self._reduce_held(self._held[id(value)])
        if id(value) in context.ready:
            return context.ready[id(value)][1]
        if kind is CellType:
            return self._definitions.reduce_cell(value)
        if kind is weakref.finalize:
            return self._reduce_finalizer(value)
        if kind is MethodType and self._is_library_method(value):
            return NotImplemented
        return self._reduce_instance(value)

    def _reduce_instance(self, value: Any) -> Reduction:
        kind = type(value)
        layout, reducer = self._layouts.get(kind) or self._study(kind)
        if reducer and not layout.has_own_hooks and (reduction := reducer(value, self._context.folders)):
            return reduction
        if layout.is_left_to_pickle:
            return NotImplemented
        if self.waiting is None or not layout.can_wait:
            return layout.reduce(value)
        create, arguments, early, late = layout.take_apart(value)
        self.waiting += [Call(setter, value, state) for setter, state in late]
        return in_steps(value, create, arguments, early)

    def is_librarys(self, value: object) -> bool:
        """Whether the object is saved in its library's own way, which may not keep its members."""
        kind = type(value)
        if not kind.__dictoffset__ or callable(value) or issubclass(kind, ModuleType) or id(value) in self._held:
            return False
        layout, reducer = self._layouts.get(kind) or self._study(kind)
        return layout.is_librarys and not reducer

    def _study(self, kind: type) -> tuple[Layout, particular.Reducer | None]:
        layout, reducer = Layout(kind, self._modules, self._is_own_class), particular.find_reducer(kind)
        if layout.has_own_hooks:
            if not self._context.may_call_hooks:
                raise NeedsFork
            self._context.has_hooks = True
        is_ours = module_name_of(kind).startswith(("_briq.", "_tool_"))
        if layout.is_plain and not (reducer or is_ours):
            self._plain[kind] = (kind,)
        self._layouts[kind] = layout, reducer
        return layout, reducer

    def _is_own_class(self, kind: type) -> bool:
        """Whether it is saved whole."""
        if is_native(kind):
            return False
        return self._modules.is_own(kind) or not (
            self._modules.can_import(kind, kind.__qualname__) or id(kind) in self._held
        )

    def _is_library_method(self, method: MethodType) -> bool:
        holder, function = method.__self__, method.__func__
        if type(function) is not FunctionType or self._modules.is_own(holder) or self._modules.is_own(function):
            return False
        return issubclass(type(holder), type) and getattr(holder, function.__name__, None) == method

    def _reduce_definition(self, value: Any) -> Reduction:
        is_class = issubclass(type(value), type)
        if not self._modules.is_own(value) or (is_class and is_native(value)):
            name = getattr(value, "__qualname__", "")
            if self._modules.can_import(value, name):
                public = is_class and definitions.public_module(value)
                return (rebuilders.lookup, (public, name)) if public else NotImplemented
            if id(value) in _UNNAMED_TYPES:
                return rebuilders.lookup, ("types", _UNNAMED_TYPES[id(value)])
            is_function = type(value) is FunctionType
            place = self._modules.find_function(value) if is_function else self._held.get(id(value))
            if place:
                return rebuilders.lookup, (place.module, place.keys[0])
        if is_class:
            if len(names := [each.__qualname__ for each in type.__subclasses__(value)]) > 1:
                order = Call(functools.partial, rebuilders.order_subclasses, value, names)
                self.changes.append((f"the subclasses of {value.__name__}", order))
            return self._definitions.reduce_class(value)
        if type(value) is _CACHED_FUNCTION:
            return self._reduce_cached_function(value)
        return self._definitions.reduce_function(value, self.namespace_of(value.__globals__))

    def _reduce_cached_function(self, cached: Any) -> Reduction:
        function, calls = definitions.read_cache(cached)
        relay = Call(functools.partial, int)
        if calls:
            refill = Call(
                functools.partial, rebuilders.refill_cache, cached, relay, calls, *cached.cache_info()[:2]
            )
            self.changes.append((f"the cache of {getattr(cached, '__qualname__', 'a function')}", refill))
        while type(function) is functools.partial and not (function.args or function.keywords):
            function = function.func  # It is the relay of an earlier restore.
        attributes = {name: member for name, member in vars(cached).items() if name != "cache_parameters"}
        steps: list[Step] = [
            (rebuilders.finish, Call(rebuilders.point_relay, relay, function)),
            (rebuilders.set_attributes, attributes),
        ]
        return in_steps(cached, rebuilders.cached_function, (relay, cached.cache_parameters()), steps)

    def _reduce_finalizer(self, finalizer: Any) -> Reduction:
        if armed := finalizer.peek():
            target, *call = armed
            arm = Call(functools.partial, rebuilders.arm_finalizer, finalizer, Call(weakref.ref, target), *call)
            self.changes.append((f"the finalizer of a {type(target).__name__}", arm))
        return rebuilders.new, (weakref.finalize, object)

    def namespace_of(self, namespace: dict[str, Any]) -> Call | None:
        """What stands for the dict, if it is a module's."""
        if id(namespace) not in self._namespaces and (module := self._modules.namespaces.get(id(namespace))):
            self._namespaces[id(namespace)] = Call(vars, module)
        return self._namespaces.get(id(namespace))

    def _reduce_module(self, module: ModuleType) -> Reduction:
        members = attributes_of(module)
        name = str(members.get("__name__"))
        for own_name in (name, *self._modules.own):
            if self._modules.own.get(own_name) is module:
                return rebuilders.project_module, (own_name, rebuilders.PYTHON)
        if name in sys.modules and name not in self._modules.own:
            inside = [each for each in list(sys.modules) if each.startswith(f"{name}.") and "._" not in each]
            return rebuilders.module, (name, [each for each in inside if each not in self._modules.own])
        self._namespaces[id(members)] = Call(vars, module)
        members = {key: member for key, member in members.items() if key != "__builtins__"}
        return in_steps(module, ModuleType, (name,), [(rebuilders.set_attributes, members)])

    def _reduce_held(self, place: Place) -> Reduction:
        value, copy = place.value, None
        if not place.is_of_the_process:
            self.keep_contents(place)
            with suppress(Exception):
                _Copier(file := io.BytesIO(), self._modules).dump(value)
                copy = file.getvalue()
        return rebuilders.held, (place.module, place.keys, type(value).__name__, copy)

    def keep_contents(self, place: Place) -> None:
        """The code may have changed the data in a module's container, or added its own objects to it."""
        value = place.value

        def is_kept(member: object) -> bool:
            return is_data(member, _MAX_DATA_ITEMS, self._modules.is_own)

        if type(value) is dict:
            contents: Any = {key: member for key, member in value.items() if is_kept(key) and is_kept(member)}
        elif type(value) in (list, set) and is_kept(value):
            contents = list(value)
        else:
            return
        refill = Call(functools.partial, rebuilders.refill, value, contents, len(contents) == len(value))
        self.changes.append((".".join((place.module, *place.keys)), refill))


class CarefulPickler(Pickler):
    """Also refers to the lists, dicts and sets that modules hold. It is slower, since it looks at every object."""

    def __init__(self, file: Any, context: Context) -> None:
        # pickle remembers no float, but it does remember the call that stands for one.
        self._references: dict[int, Call | None] = {
            id(nan): Call(pickle.loads, pickle.dumps(nan)) for nan in context.nans
        }
        self._references |= dict.fromkeys(map(id, context.modules.containers()))
        super().__init__(file, context)

    def persistent_id(self, value: Any) -> Call | None:
        if id(value) not in self._references:
            return None
        if self._references[id(value)] is None:
            reference = self.namespace_of(value)
            if reference is None:
                create, arguments = self._reduce_held(self._held[id(value)])
                reference = Call(create, *arguments)
            self._references[id(value)] = reference
        return self._references[id(value)]


class _Copier(pickle.Pickler):
    """Copies what a library holds, unless that would call a hook of the code's."""

    def __init__(self, file: io.BytesIO, modules: Modules) -> None:
        self._modules = modules
        super().__init__(file, PROTOCOL)

    def reducer_override(self, value: Any) -> Reduction:
        if self._modules.is_own(value):
            raise pickle.PicklingError
        return NotImplemented
