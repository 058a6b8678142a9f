"""The types that pickle refuses, or would bring back as something else."""

from __future__ import annotations

import functools
import gc
import io
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from types import MappingProxyType, MethodType
from typing import Any, NoReturn

from . import arrays, definitions, rebuilders
from .inspection import attributes_of, is_native, module_name_of
from .instances import default_reduction
from .reductions import Call, Reduction, Step, in_steps

# It is given the code's folders too. If it returns None, the object is saved as any other.
Reducer = Callable[[Any, Collection[str]], Reduction]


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


def _refuse_shared(value: object, _: object) -> NoReturn:
    raise pickle.PicklingError(
        f"it holds a {type(value).__name__} of multiprocessing, which belongs to its process"
    )


def _reduce_file(file: Any, _: object) -> Reduction:
    if not file.closed:
        raise pickle.PicklingError("it is an open file")
    return rebuilders.closed_file, (file.name, file.mode, getattr(file, "encoding", None))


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


def _reduce_memory(view: memoryview, _: object) -> Reduction:
    whole = memoryview(view.obj)
    if type(view.obj) is bytes:
        return memoryview.cast, (Call(memoryview, view.tobytes()), view.format, view.shape or (0,))
    if (view.nbytes, view.strides, view.format, view.readonly) != (
        whole.nbytes,
        whole.strides,
        whole.format,
        False,
    ):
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


def _reduce_descriptor(descriptor: Any, _: object) -> Reduction:
    return rebuilders.class_member, (descriptor.__objclass__, descriptor.__name__)


_REDUCERS: dict[str, Reducer] = {
    "builtins.code": lambda code, _: definitions.reduce_code(code),
    "builtins.method": _reduce_method,
    "builtins.mappingproxy": lambda proxy, _: (MappingProxyType, (gc.get_referents(proxy)[0],)),
    "builtins.memoryview": _reduce_memory,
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
    "functools.cached_property": _reduce_cached_property,
    "logging.Handler": _reduce_handler,
    "pathlib.PurePath": _reduce_path,
    "bs4.TreeBuilder": _reduce_tree_builder,
    "numpy.ndarray": arrays.reduce_array,
    "pandas.BaseBlockManager": arrays.reduce_block_manager,
    "polars.DataFrame": arrays.reduce_polars_table,
    "pyarrow.StringArray": arrays.reduce_arrow_texts,
    "pyarrow.LargeStringArray": arrays.reduce_arrow_texts,
}
