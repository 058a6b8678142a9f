"""The types that pickle refuses, or would bring back as something else."""

from __future__ import annotations

import contextvars
import functools
import gc
import io
import operator
import pickle
import queue
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from types import CellType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NoReturn

from . import arrays, definitions, rebuilders
from .inspection import CONTAINERS, attributes_of, is_native, module_name_of, reach
from .instances import default_reduction
from .modules import Modules
from .reductions import Call, Reduction, Step, in_steps

# It is given the code's folders too. If it returns None, the object is saved as any other.
Reducer = Callable[[Any, Collection[str]], Reduction]
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_WITH_LOCKS = (*CONTAINERS, CellType, threading.Condition, threading.Event, threading.Semaphore, queue.Queue)
_MAX_ITEMS, _MAX_SEARCHED = 1000, 20_000


def find_reducer(kind: type) -> Reducer | None:
    for each in kind.__mro__:
        package = module_name_of(each).partition(".")[0]
        if package == "multiprocessing" and not issubclass(kind, BaseException):
            return _refuse_shared
        if reducer := _REDUCERS.get(f"{package}.{each.__name__}"):
            return reducer if package != "typing" or is_native(each) else None
    return None


def reduce_before_fork(folders: Collection[str]) -> dict[int, tuple[Any, Reduction]]:
    """By id, each polars table and its reduction. polars waits for its threads, which a fork does not have."""
    reductions = {}
    for value in gc.get_objects() if "polars" in sys.modules else ():
        kind = type(value)
        if module_name_of(kind).startswith("polars.") and kind.__name__ in ("DataFrame", "Series", "LazyFrame"):
            with suppress(Exception):
                reducer = find_reducer(kind)
                reductions[id(value)] = value, reducer(value, folders) if reducer else default_reduction(value)
    return reductions


def reduce_locks_of_project(modules: Modules) -> dict[int, tuple[Any, Reduction]]:
    """By id, each free lock that one of the project's modules holds, and its reduction.

    Such a module cannot make its locks again, since it does not run. Any other lock is refused, which names the
    objects that need a thread.
    """

    def members(value: Any) -> list[Any]:
        is_large = type(value) in CONTAINERS and len(value) > _MAX_ITEMS
        is_entered = type(value) in _WITH_LOCKS or modules.is_own(value)
        if is_large or not is_entered or id(value) in modules.namespaces:
            return []
        return gc.get_referents(value)

    start = [tuple(attributes_of(module).values()) for module in modules.own.values()]
    return {
        key: (value, (_LOCKS[type(value)], ()))
        for key, value in reach(start, members, _MAX_SEARCHED).items()
        if type(value) in _LOCKS and repr(value).startswith("<unlocked")  # An RLock has no other way to tell.
    }


def _refuse_shared(value: object, _: object) -> NoReturn:
    raise pickle.PicklingError(
        f"it holds a {type(value).__name__} of multiprocessing, which belongs to its process"
    )


def _reduce_file(file: Any, _: object) -> Reduction:
    if not file.closed:
        raise pickle.PicklingError("it is an open file")
    mode = getattr(file, "mode", "r")  # What `gzip.open` returns has none.
    return rebuilders.closed_file, (getattr(file, "name", ""), mode, getattr(file, "encoding", None))


def _reduce_path(path: Any, _: object) -> Reduction:
    """Its own way is by its parts, in which the folder that it starts with cannot be found."""
    base: Any = next(each for each in type(path).__mro__ if module_name_of(each).startswith("pathlib"))
    steps: list[Step] = [(rebuilders.set_attributes, attributes_of(path))] if attributes_of(path) else []
    return in_steps(path, rebuilders.construct, (type(path), base, base.__str__(path)), steps)


def _reduce_method(method: MethodType, _: object) -> Reduction:
    """pickle would ask the object for an attribute of the function's name, which may be another by now."""
    return MethodType, (method.__func__, method.__self__)


def _reduce_view(view: Any, _: object) -> Reduction:
    """A view of a dict goes on showing that dict."""
    (mapping,) = gc.get_referents(view)
    base = OrderedDict if type(view).__name__.startswith("odict") else dict
    return getattr(base, type(view).__name__.partition("_")[2]), (mapping,)


def _reduce_dict_iterator(iterator: Any, _: object) -> Reduction:
    """Its own way is a list of the rest, which would not show a later change to a value."""
    if not (left := iterator.__length_hint__()):
        return None
    mapping = gc.get_referents(iterator)[0]
    name = type(iterator).__name__.removeprefix("dict_")
    part = name.removeprefix("reverse").replace("iterator", "s")
    return rebuilders.dict_iterator, (mapping, part, len(mapping), left, reversed if "reverse" in name else iter)


def _reduce_ordered_iterator(iterator: Any, _: object) -> Reduction:
    """One type serves every part and direction of an OrderedDict, so they are told by what it has left."""
    if not (rest := iterator.__reduce__()[1][0]):
        return None
    mapping, next_key, *is_of_items = gc.get_referents(iterator)
    length, matches = dict.__len__(mapping), []
    for order in (iter, reversed) if length > 1 else (iter,):
        for part in ("items",) if is_of_items else ("keys", "values"):
            arguments = (mapping, part, length, len(rest), order, OrderedDict)
            twin = rebuilders.dict_iterator(*arguments)
            is_same = (lambda one, other: one[0] is other[0]) if is_of_items else operator.is_
            if gc.get_referents(twin)[1] is next_key and all(map(is_same, twin, rest)):
                matches.append(arguments)
    if len(matches) != 1:
        raise pickle.PicklingError("it holds an iterator of an OrderedDict whose part or direction cannot be told")
    return rebuilders.dict_iterator, matches[0]


def _reduce_memory(view: memoryview, _: object) -> Reduction:
    if type(view.obj) is bytes:
        return memoryview.cast, (Call(memoryview, view.tobytes()), view.format, view.shape or (0,))
    whole = memoryview(view.obj)
    if view.readonly or (view.nbytes, view.strides, view.format) != (whole.nbytes, whole.strides, whole.format):
        raise pickle.PicklingError("it is a memoryview of a part of another object")
    return memoryview, (view.obj,)


def _reduce_reference(reference: Any, _: object) -> Reduction:
    kind, target = type(reference), weakref.ref.__call__(reference)
    names = [name for each in kind.__mro__[:-2] for name in vars(each).get("__slots__", ()) if name[:2] != "__"]
    steps: list[Step] = [(rebuilders.set_slots, {name: getattr(reference, name) for name in names})]
    steps.append((rebuilders.set_attributes, attributes_of(reference)))
    if target is None:
        return in_steps(reference, rebuilders.dead_reference, (kind,), steps)
    return in_steps(reference, rebuilders.new, (kind, weakref.ref, target, reference.__callback__), steps)


def _reduce_proxy(proxy: Any, _: object) -> Reduction:
    """It would pass pickle's questions on, and so come back as a copy. Only a bound method shows its target."""
    return weakref.proxy, (proxy.__sizeof__.__self__, *gc.get_referents(proxy))


def _reduce_context_variable(variable: Any, _: object) -> Reduction:
    """Its value, and its default, which is its value in an empty context. Either may be missing."""
    value, default = [], []
    with suppress(LookupError):
        default.append(contextvars.Context().run(variable.get))
    if variable in contextvars.copy_context():
        value.append(variable.get())
    return rebuilders.context_variable, (variable.name, default, value)


def _reduce_thread_local(local: Any, _: object) -> Reduction:
    """The actions' thread is the only one that a restore has."""
    return (threading.local, (), dict(vars(local))) if type(local) is threading.local else None


def _reduce_sort_key(key: Any, _: object) -> Reduction:
    """What `cmp_to_key` returns holds only the comparison. A key that it has made holds an object too."""
    parts = tuple(part for part in gc.get_referents(key) if part is not type(key))
    return (functools.cmp_to_key, parts) if len(parts) == 1 else None


def _reduce_cached_property(cached: Any, _: object) -> Reduction:
    """Before Python 3.12 it has a lock."""
    arguments = (type(cached), functools.cached_property, cached.func)
    attributes = {name: value for name, value in vars(cached).items() if name != "lock"}
    return in_steps(cached, rebuilders.construct, arguments, [(rebuilders.set_attributes, attributes)])


def _reduce_handler(handler: Any, _: object) -> Reduction:
    """One that logs to a file opens it again at its next record, and adds to it."""
    attributes = {**vars(handler), "lock": None}
    if "baseFilename" in attributes and isinstance(attributes.get("stream"), io.IOBase):
        attributes.update(stream=None, mode="a")
    steps: list[Step] = [(rebuilders.set_attributes, attributes), (rebuilders.create_lock, None)]
    return in_steps(handler, rebuilders.new, (type(handler), object), steps)


def _reduce_tree_builder(builder: Any, _: object) -> Reduction:
    """BeautifulSoup keeps its parser, which is of no use once the soup is made."""
    return None if builder.picklable else (type(builder), ())


def _scanner_options(scanner: Any) -> SimpleNamespace:
    names = ("strict", "object_hook", "object_pairs_hook", "parse_float", "parse_int", "parse_constant")
    return SimpleNamespace(**{name: getattr(scanner, name) for name in names})


def _reduce_descriptor(descriptor: Any, _: object) -> Reduction:
    return rebuilders.class_member, (descriptor.__objclass__, descriptor.__name__)


_REDUCERS: dict[str, Reducer] = {
    "builtins.code": lambda code, _: definitions.reduce_code(code),
    "builtins.method": _reduce_method,
    "builtins.mappingproxy": lambda proxy, _: (MappingProxyType, (gc.get_referents(proxy)[0],)),
    "builtins.memoryview": _reduce_memory,
    **{
        f"builtins.dict_{order}{part}iterator": _reduce_dict_iterator
        for order in ("", "reverse")
        for part in ("key", "value", "item")
    },
    "builtins.odict_iterator": _reduce_ordered_iterator,
    "builtins.getset_descriptor": _reduce_descriptor,
    "builtins.member_descriptor": _reduce_descriptor,
    **{
        f"builtins.{kind}_{part}": _reduce_view
        for kind in ("dict", "odict")
        for part in ("keys", "values", "items")
    },
    **{
        f"_io.{name}": _reduce_file
        for name in ("TextIOWrapper", "BufferedReader", "BufferedWriter", "BufferedRandom")
    },
    **{
        f"typing.{name}": lambda parameter, _: definitions.reduce_type_parameter(parameter)
        for name in ("TypeVar", "ParamSpec", "TypeVarTuple", "TypeAliasType")
    },
    "builtins.weakref": _reduce_reference,  # its name in Python 3.10
    "weakref.ReferenceType": _reduce_reference,
    **dict.fromkeys(("builtins.weakproxy", "builtins.weakcallableproxy"), _reduce_proxy),  # in Python 3.10
    **dict.fromkeys(("weakref.ProxyType", "weakref.CallableProxyType"), _reduce_proxy),
    "_contextvars.ContextVar": _reduce_context_variable,
    "_thread._local": _reduce_thread_local,
    "functools.KeyWrapper": _reduce_sort_key,
    "_json.Scanner": lambda scanner, _: (type(scanner), (_scanner_options(scanner),)),
    "_struct.Struct": lambda layout, _: (type(layout), (layout.format,)) if is_native(type(layout)) else None,
    "functools.cached_property": _reduce_cached_property,
    "logging.Handler": _reduce_handler,
    "pathlib.PurePath": _reduce_path,
    "bs4.TreeBuilder": _reduce_tree_builder,
    "numpy.ndarray": arrays.reduce_array,
    "numpy.void": arrays.reduce_row,
    "pandas.BaseBlockManager": arrays.reduce_block_manager,
    "polars.DataFrame": arrays.reduce_polars_table,
    "pyarrow.StringArray": arrays.reduce_arrow_texts,
    "pyarrow.LargeStringArray": arrays.reduce_arrow_texts,
}
