"""The kernel's side of `snapshot`: what is saved, and how that is kept from harming the kernel."""

from __future__ import annotations

import abc
import copyreg
import functools
import gc
import hashlib
import math
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import IO, Any

from . import definitions, forking, particular, rebuilders, settings
from .inspection import ATOMS, attributes_of
from .modules import Modules
from .pickler import Context, NeedsFork
from .records import Record, Writer
from .reductions import Call
from .surroundings import Surroundings

_SHORTEST_SECRET = 8  # A shorter one would be found by chance in large data.
_MAX_DEPTH = 5000  # pickle recurses in C, and this fits any thread's stack.
_OF_IMPORT = ("__name__", "__package__", "__loader__", "__spec__", "__builtins__", "__file__", "__cached__")
_OF_MODULE = (*_OF_IMPORT, "__path__", "__warningregistry__")
_OF_KERNEL = (*_OF_MODULE, "__doc__", "__annotate__", "__conditional_annotations__", "_dh", "get_ipython")
_OF_ANY_IMPORT = ("warnings.filters", "decimal.setcontext", "csv.field_size_limit", "calendar.setfirstweekday")


def save(
    file: IO[bytes],
    namespace: dict[str, Any],
    tools: Mapping[str, object],
    surroundings: Surroundings,
    *,
    actions: int,
    handlers: Mapping[Any, Any],
    folders: list[str],
    limit: int,
    secret_digests: Collection[str],
) -> dict[str, str]:
    """Return why each thing that could not be saved was skipped. Raises `OverflowError` past the limit."""
    secrets = [
        value
        for value in surroundings.first_environment.values()
        if len(value) >= _SHORTEST_SECRET and hashlib.sha256(os.fsencode(value)).hexdigest() in secret_digests
    ]
    clues = surroundings.clues()
    changed = settings.changed(surroundings.first_settings)
    with _calm():
        modules = Modules(namespace, folders, surroundings.first_modules, clues)
        variables = _variables(namespace, tools, modules)
        header = _header(modules, variables) | surroundings.record(secrets)
        header |= {"actions": actions, "has_settings": _has_settings(changed, clues["imported"], modules)}
        changed |= settings.random_states() if modules.is_seeded else {}
        changed |= settings.error_handlers(modules.error_handlers)
        changed |= {f"the handler of {n.name}": ("signal", "signal", (int(n), f), {}) for n, f in handlers.items()}
        records = sorted(variables, key=_rank) + list(_changes(changed, modules))
        writer = Writer(header, records, context := _context(modules, tools, folders, variables), limit, secrets)
        writer.skipped = _outside_the_process(modules.descriptors, clues["temporary"], folders)
        try:
            writer.write(file)
        except NeedsFork:
            context.may_call_hooks = True
            context.ready |= particular.reduce_before_fork(folders)
        else:
            return writer.report
        return forking.write_in_fork(writer, file)


def save_for_child(
    file: IO[bytes], namespace: dict[str, Any], tools: Mapping[str, object], surroundings: Surroundings
) -> None:
    """Save only the variables, for a process that multiprocessing spawns. It imports modules for itself."""
    with _calm():
        modules = Modules(namespace, [], (), surroundings.clues())
        variables = _variables(namespace, tools, modules)
        context = _context(modules, tools, [], variables)
        context.may_call_hooks = True
        Writer(_header(modules, variables), sorted(variables, key=_rank), context, sys.maxsize, []).write(file)


def _variables(namespace: dict[str, Any], tools: Collection[str], modules: Modules) -> list[Record]:
    spaces = [(name, attributes_of(module), _OF_MODULE) for name, module in modules.own.items()]
    return [
        (module, name, value)
        for module, members, provided in [*spaces, ("__main__", namespace, (*_OF_KERNEL, *tools))]
        for name, value in members.copy().items()
        if type(name) is str and name not in provided
    ]


def _rank(record: Record) -> int:
    """Loading an object may run its hooks, and those may use any constant or definition."""
    kind = type(record[2])
    return 0 if kind in ATOMS else 1 if issubclass(kind, (ModuleType, FunctionType, type)) else 2


def _header(modules: Modules, variables: list[Record]) -> dict[str, Any]:
    places = {}
    for name, module in modules.own.items():
        members = attributes_of(module)
        folders = getattr(members.get("__path__"), "_path", members.get("__path__"))
        places[name] = (members.get("__name__", name), members.get("__file__"), folders and list(folders))
    order = [(module, name) for module, name, _ in variables]
    return {"version": 2, "python": rebuilders.PYTHON, "modules": places, "order": order}


def _context(modules: Modules, tools: Mapping[str, object], folders: list[str], variables: list[Record]) -> Context:
    values = {id(value) for _, _, value in variables}

    def is_apart(name: object) -> bool:
        return name not in sys.modules or name in modules.own

    for _, _, value in variables:
        members = attributes_of(value) if type(value) is ModuleType else None
        if members and id(members) not in modules.namespaces and is_apart(members.get("__name__")):
            modules.namespaces[id(members)] = value  # Its functions may be met first.
    names = {id(tool): name for name, tool in tools.items()}
    nans = [value for _, _, value in variables if type(value) is float and math.isnan(value)]
    return Context(modules, names, folders, values, nans, ready=particular.reduce_locks_of_project(modules))


def _changes(changed: dict[str, settings.Setting], modules: Modules) -> Iterator[Record]:
    """Patches come last, so that nothing which is loaded meets them."""
    for name, (module, function, args, kwargs) in changed.items():
        yield None, name, Call(functools.partial, rebuilders.apply_setting, module, function, args, kwargs)
    has_own_reducers = any(map(modules.is_own, copyreg.dispatch_table.values()))
    for value in [*modules.mutated, *[copyreg.dispatch_table] * has_own_reducers]:
        if (
            (place := modules.held.get(id(value)))
            and not place.is_of_the_process
            and type(value) in (list, dict, set)
        ):
            yield None, ".".join((place.module, *place.keys)), Call(functools.partial, id, value)
    for place in modules.held.values():
        is_abstract = issubclass(type(place.value), abc.ABCMeta)
        if is_abstract and (own := list(filter(modules.is_own, definitions.virtual_subclasses(place.value)))):
            register = Call(functools.partial, rebuilders.register_subclasses, place.value, own)
            yield None, f"the subclasses of {place.value.__name__}", register
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if (armed := finalizer.peek()) and modules.is_own(armed[0]):
            yield None, f"the finalizer of a {type(armed[0]).__name__}", Call(functools.partial, id, finalizer)
    for name, (holder, key, value) in modules.patches.items():
        yield None, name, Call(functools.partial, rebuilders.patch, holder, key, value)


def _has_settings(changed: Collection[str], imported: set[str], modules: Modules) -> bool:
    """Whether the model should hear of the settings that are not kept: it has set some, or has other libraries."""
    known = {*sys.stdlib_module_names, *settings.LIBRARIES, *modules.own}
    decimal = sys.modules.get("decimal")
    if decimal and (decimal.getcontext().prec, decimal.getcontext().rounding) != (28, decimal.ROUND_HALF_EVEN):
        return True
    is_set = any(name not in _OF_ANY_IMPORT and not name.startswith("the ") for name in changed)
    return is_set or any(name in sys.modules for name in imported - known)


def _outside_the_process(descriptors: list[str], paths: set[str], folders: list[str]) -> dict[str, str]:
    """Name what looks like any other number or path, but stands for something that is not saved."""
    skipped = dict.fromkeys(descriptors, "it is an open file descriptor")
    for path in sorted(paths):
        is_kept = any(os.path.commonpath([path, folder]) in (path, folder) for folder in folders)
        if os.path.exists(path) and not is_kept:
            skipped[path] = f"it is outside the sandbox's own folders. Use {tempfile.gettempdir()}"
    return skipped


@contextmanager
def _calm() -> Iterator[None]:
    """The collector would walk a large heap again and again, and would run the code's finalizers."""
    was_enabled, depth = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(_MAX_DEPTH)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.setrecursionlimit(depth)
        if was_enabled:
            gc.enable()
