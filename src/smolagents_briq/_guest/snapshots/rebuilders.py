"""The functions that a snapshot's pickles call. Their names and arguments are part of the stored format.

None of them runs the code's own methods, but for those made for pickling. A setter takes an object and a state,
changes the object, and returns it. If one fails, that object counts as lost.
"""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import functools
import importlib
import itertools
import linecache
import marshal
import math
import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType, TracebackType
from typing import Any, TypeVar

from .inspection import attributes_of, class_dict, find_in_classes, map_texts, native_method

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SETTERS: list[object] = []
_MAX_REPLAYS = 1_000_000
_Function = TypeVar("_Function")

# These last for one load.
project_modules: dict[str, ModuleType] = {}
finalizers: list[Callable[[], object]] = []  # Each arms a finalizer, once what the load has discarded is gone.
counters: list[tuple[type, str, int]] = []  # They are set again at the end, since a hook may make an instance.


def _setter(function: _Function) -> _Function:
    SETTERS.append(function)
    return function


class ToolReference:
    """Stands for a tool that a variable held. It finds the tool at each use, since tools are bound anew."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._find()(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._find(), attribute)

    def __reduce__(self) -> tuple[Any, ...]:
        return ToolReference, (self.name,)

    def _find(self) -> Any:
        tool = vars(sys.modules["__main__"]).get(self.name, self)
        if isinstance(tool, ToolReference):
            raise NameError(f"There is no tool named {self.name} here.")
        return tool


# Modules, and what they hold


def module(name: str, submodules: list[str]) -> ModuleType:
    """After `import xml.dom`, the variable is `xml`, and the code expects `xml.dom` to be there."""
    imported = importlib.import_module(name)
    for submodule in submodules:
        with suppress(Exception):  # Another version of the package may lack it.
            importlib.import_module(submodule)
    return imported


def project_module(name: str, python: str) -> ModuleType:
    check_python(python)
    return project_modules[name]


def lookup(module_name: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module_name))


def held(module_name: str, keys: tuple[str, ...], type_name: str, copy: bytes | None) -> Any:
    """The object that an installed module holds. The copy is for a module that makes it only at its first use."""
    members: Any = {}
    with suppress(ImportError, KeyError):
        found: Any = importlib.import_module(module_name)
        for key in keys:
            holder, members = found, {}
            members = holder if type(holder) is dict else attributes_of(holder)
            found = members[key]
        if type(found).__name__ == type_name:
            return found
    if copy is None:
        raise pickle.UnpicklingError(f"it holds {'.'.join((module_name, *keys))}, which is not there now")
    found = pickle.loads(copy)
    if members and key is keys[-1] and members.get(key) is None:
        if isinstance(holder, type):
            type.__setattr__(holder, key, found)
        else:
            members[key] = found
    return found


def refill(target: Any, contents: Any, is_whole: bool) -> None:
    """Give a module's list, set or dict the contents that it had, or those of them that were data."""
    if type(target) is list:
        target[:] = contents
        return
    if is_whole:
        target.clear()
    target.update(contents)


def patch(holder: Any, key: str, value: Any) -> None:
    (assign if isinstance(holder, type) else set_attributes)(holder, {key: value})


def apply_setting(module_name: str, function_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with suppress(ModuleNotFoundError):  # The settings of a library that is not here change no result.
        lookup(module_name, function_name)(*args, **kwargs)


# Functions


def check_python(python: str) -> None:
    if python != PYTHON:
        raise ValueError(f"it holds code that was compiled by Python {python}, and this is Python {PYTHON}")


def code(
    magic_number: bytes, python: str, data: bytes, lines: list[str] | None, paths: list[str] | None = None
) -> CodeType:
    """`paths` has each text in the code that may be a path, as it is in this sandbox."""
    check_python(python if magic_number == MAGIC_NUMBER or python != PYTHON else f"{python} of another build")
    compiled: CodeType = marshal.loads(data)
    if paths:
        moved = iter(paths)
        compiled = map_texts(compiled, lambda _: next(moved))
    if lines:
        linecache.cache[compiled.co_filename] = (0, None, lines, compiled.co_filename)
    return compiled


def function(compiled: CodeType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(compiled, namespace, closure=closure)


def cell() -> CellType:
    return CellType()


@_setter
def assign(target: Any, attributes: dict[str, Any]) -> Any:
    """Set attributes with the `__setattr__` of the nearest class that is written in C."""
    set_attribute = native_method(type(target), "__setattr__")
    for name, value in attributes.items():
        set_attribute(target, name, value)
    return target


def cached_function(relay: functools.partial[Any], parameters: dict[str, Any]) -> Any:
    """The cache calls the function through `relay`, so that `refill_cache` can answer in its place."""
    return functools.lru_cache(**parameters)(relay)


@_setter
def point_relay(relay: Any, target: Callable[..., Any]) -> Any:
    relay.__setstate__((target, (), None, None))
    return relay


def refill_cache(cached: Any, relay: Any, calls: list[tuple[Any, Any, Any]], hits: int, misses: int) -> None:
    wrapped = relay.func
    try:
        point_relay(relay, _miss)
        for _ in range(min(misses - len(calls), _MAX_REPLAYS)):
            with suppress(LookupError):
                cached()
        results = (result for _, _, result in calls)
        point_relay(relay, lambda *args, **kwargs: next(results))
        for args, kwargs, _ in calls:
            cached(*args, **kwargs)
        for args, kwargs, _ in calls[-1:] * min(hits, _MAX_REPLAYS):
            cached(*args, **kwargs)
    finally:
        point_relay(relay, wrapped)


def _miss() -> None:
    raise LookupError


# Classes


def empty_class(
    made: list[type], metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any], python: str | None
) -> type:
    """`made` remembers the class, since pickle asks for it twice where its base or its metaclass refers to it."""
    if python:
        check_python(python)
    if not made:
        with _without("__init_subclass__", itertools.chain(*(base.__mro__ for base in bases))):
            made.append(native_method(metaclass, "__new__")(metaclass, name, bases, body))
        if issubclass(metaclass, abc.ABCMeta):
            _abc._abc_init(made[0])
    return made[0]


@_setter
def set_class_attributes(kind: type, attributes: dict[str, Any]) -> type:
    for name, value in attributes.items():
        if name == "__del__":
            finalizers.append(functools.partial(assign, kind, {name: value}))
        else:
            assign(kind, {name: value})
        if type(value) is int:
            counters.append((kind, name, value))
    return kind


@_setter
def order_class(kind: type, names: list[str]) -> type:
    """Put its attributes in the order of their definition."""
    members = class_dict(kind)
    for name in names:
        if name in members:
            members[name] = members.pop(name)
    return kind


def order_subclasses(kind: type, names: list[str]) -> None:
    """Put `__subclasses__()` in the order of their definition. A class goes to the end when its bases are set."""
    places = {name: place for place, name in enumerate(names)}
    present: list[type] = type.__subclasses__(kind)
    wanted = sorted(present, key=lambda subclass: places.get(subclass.__qualname__, len(names)))
    for subclass in wanted if wanted != present else ():
        assign(subclass, {"__bases__": subclass.__bases__})


@_setter
def register_subclasses(kind: abc.ABCMeta, subclasses: list[type]) -> type:
    for subclass in subclasses:
        abc.ABCMeta.register(kind, subclass)
    return kind


def type_parameter(kind: type, arguments: tuple[Any, ...], options: dict[str, Any], module_name: str) -> Any:
    """It takes its module's name from the globals of its caller."""
    names = {"__name__": module_name, "kind": kind, "arguments": arguments, "options": options}
    return eval("kind(*arguments, **options)", names)


def class_member(kind: type, name: str) -> Any:
    return vars(kind)[name]


def class_namespace(kind: type) -> dict[str, Any]:
    return class_dict(kind)


@contextmanager
def _without(method: str, classes: Iterable[type]) -> Iterator[None]:
    with ExitStack() as undo:
        for kind in classes:
            if method in vars(kind):
                with suppress(TypeError):  # It is written in C.
                    original = vars(kind)[method]
                    type.__setattr__(kind, method, staticmethod(lambda *args, **kwargs: None))
                    undo.callback(type.__setattr__, kind, method, original)
        yield


# Instances


def new(kind: type, base: Any, *arguments: Any) -> Any:
    return base.__new__(kind, *arguments)


def construct(kind: type, base: Any, *arguments: Any) -> Any:
    """Make an instance of the code's class as its library's base class would make one of its own."""
    return initialize(base.__new__(kind, *arguments), (base, arguments))


@_setter
def initialize(target: Any, state: tuple[Any, tuple[Any, ...]]) -> Any:
    base, arguments = state
    if base.__init__ is not object.__init__:
        base.__init__(target, *arguments)
    return target


@_setter
def finish(target: Any, steps: object) -> Any:
    """The steps were taken as they were loaded."""
    return target


@_setter
def set_class(target: Any, kind: type) -> Any:
    if type(target) is not kind:
        vars(object)["__class__"].__set__(target, kind)
    return target


@_setter
def set_attributes(target: Any, attributes: dict[str, Any]) -> Any:
    if present := attributes_of(target):
        for name in attributes:  # So they keep their order.
            present.pop(name, None)
    present.update(attributes)
    return target


@_setter
def set_slots(target: Any, slots: dict[str, Any]) -> Any:
    for name, value in slots.items():
        for kind in type(target).__mro__:
            if type(slot := vars(kind).get(name)) is MemberDescriptorType:
                slot.__set__(target, value)
                break
        else:
            set_attributes(target, {name: value})
    return target


@_setter
def set_state(target: Any, state: Any) -> Any:
    """Do as pickle does with an object's state."""
    if hook := find_in_classes(type(target), "__setstate__"):
        hook.__get__(target)(state)
        return target
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if attributes:
        set_attributes(target, attributes)
    return set_slots(target, slots or {})


@_setter
def set_state_afresh(target: Any, state: tuple[list[str], Any]) -> Any:
    """Take away the attributes that were set early for its hash, and then set its state."""
    names, rest = state
    for name in names:
        attributes_of(target).pop(name, None)
    return set_state(target, rest)


@_setter
def add_items(target: Any, state: tuple[Any, list[Any]]) -> Any:
    base, items = state
    (base.update if base is set else base.extend)(target, items)
    return target


@_setter
def add_pairs(target: Any, state: tuple[Any, list[Any], list[Any]]) -> Any:
    base, keys, values = state
    deque(map(base.__setitem__, itertools.repeat(target), keys, values), maxlen=0)
    return target


# Particular types


@_setter
def set_exception_fields(error: BaseException, fields: dict[str, Any]) -> BaseException:
    for name, value in fields.items():
        vars(BaseException)[name].__set__(error, value)
    return error


def traceback(entries: list[tuple[str, str, int, list[str] | None]]) -> TracebackType | None:
    """Each frame has its file, its function's name and its line, and no variables."""
    chain = None
    for filename, name, line, lines in reversed(entries):
        # A generator's frame has no caller, through which it would keep this whole load alive.
        frame = FunctionType(_idle.__code__.replace(co_filename=filename, co_name=name), {})().gi_frame
        chain = TracebackType(chain, frame, -1, line)
        if lines:
            linecache.cache[filename] = (0, None, lines, filename)
    return chain


def _idle() -> Iterator[None]:
    yield


def dict_iterator(
    mapping: dict[Any, Any], part: str, length: int, left: int, order: Any = iter, base: type = dict
) -> Iterator[Any]:
    if dict.__len__(mapping) != length:
        raise pickle.UnpicklingError("it holds an iterator that is inside its own dict")
    iterator: Iterator[Any] = order(getattr(base, part)(mapping))
    deque(itertools.islice(iterator, length - left), maxlen=0)
    return iterator


def context_variable(name: str, default: list[Any], value: list[Any]) -> ContextVar[Any]:
    variable: ContextVar[Any] = ContextVar(name, default=default[0]) if default else ContextVar(name)
    if value:
        variable.set(value[0])
    return variable


def dead_reference(kind: Any) -> Any:
    return weakref.ref.__new__(kind, set())


def arm_finalizer(finalizer: Any, reference: Any, callback: Any, args: Any, kwargs: Any) -> None:
    def arm() -> None:
        if (target := reference()) is not None:
            weakref.finalize.__init__(finalizer, target, callback, *args, **kwargs)

    finalizers.append(arm)


def closed_file(name: object, mode: str, encoding: str | None) -> Any:
    with open(os.devnull, mode.replace("x", "w"), encoding=encoding) as file:
        (file if "b" in mode else file.buffer).raw.name = name  # type: ignore[attr-defined, union-attr]
    return file


# Arrays and tables


def array(kind: Any, shape: Any, dtype: Any, strides: Any, memory: Any, offset: int | None) -> Any:
    """A NumPy array in `memory`, at the offset. Without one, it has a copy of that memory."""
    numpy = importlib.import_module("numpy")
    with _without("__array_finalize__", kind.__mro__[:-2]):
        if offset is None:
            made = numpy.ndarray.__new__(kind, shape, dtype, strides=strides)
            _flat(numpy, made).view("u1")[:] = numpy.frombuffer(memory, "u1")
            if type(memory) is bytearray:
                memory.clear()  # The unpickler would keep it to the end.
            return made
        if dtype.kind == "T":  # NumPy makes no array of StringDType from a buffer.
            steps = [stride // dtype.itemsize for stride in strides]
            return _slice_out(_flat(numpy, memory), offset // dtype.itemsize, shape, steps).view(kind)
        if dtype.hasobject:
            start = _flat(numpy, memory)[offset // dtype.itemsize :]
            return numpy.lib.stride_tricks.as_strided(start, shape, strides).view(kind)
        if isinstance(memory, numpy.ndarray):
            memory = _flat(numpy, memory).view("u1")
        return numpy.ndarray.__new__(kind, shape, dtype, memory, offset, strides)


def array_as(kind: Any, plain: Any) -> Any:
    with _without("__array_finalize__", kind.__mro__[:-2]):
        return plain.view(kind)


def _flat(numpy: Any, dense: Any) -> Any:
    return numpy.ndarray.view(dense, numpy.ndarray).ravel("K")


def _slice_out(flat: Any, start: int, shape: tuple[int, ...], steps: list[int]) -> Any:
    """The view that begins at that item and takes those steps, made by splitting off one axis after another."""
    start += sum((length - 1) * step for length, step in zip(shape, steps, strict=True) if step < 0)
    axes = sorted((axis for axis, length in enumerate(shape) if length > 1), key=lambda axis: -abs(steps[axis]))
    view = flat
    for axis in axes:
        row_length = math.gcd(view.shape[-1], steps[axis])
        first_row, start = divmod(start, row_length)
        rows = view.reshape(*view.shape[:-1], -1, row_length)[..., first_row :: abs(steps[axis]) // row_length, :]
        view = rows[..., : shape[axis], :]
        if steps[axis] < 0:
            view = view[..., ::-1, :]
    return view[..., start].transpose([axes.index(axis) for axis in sorted(axes)]).reshape(shape)


def text_array(texts: list[Any], dtype: Any) -> Any:
    """Its texts may have grown, as their paths moved."""
    made = importlib.import_module("numpy").array(texts, str)
    return made.astype(dtype) if made.itemsize <= dtype.itemsize else made


@_setter
def set_writeable(target: Any, is_writeable: bool) -> Any:
    target.flags.writeable = is_writeable
    return target


@_setter
def mark_blocks_shared(manager: Any, indexes: list[int]) -> Any:
    """pandas copies a block before it writes to it, if it counts more than one user of the block's memory."""
    for index in indexes:
        block = manager.blocks[index]
        block.refs.add_reference(block)
    return manager


@_setter
def set_columns(table: Any, columns: dict[str, list[str | None]]) -> Any:
    polars = importlib.import_module("polars")
    for name, texts in columns.items():
        table.replace_column(table.get_column_index(name), polars.Series(name, texts, polars.String))
    return table


# Logging


@_setter
def create_lock(handler: Any, _: object) -> Any:
    importlib.import_module("logging").Handler.createLock(handler)
    return handler


def set_logger(name: str | None, library: str | None, level: int, attributes: dict[str, Any]) -> None:
    """A library that has the logger is imported first, or it would add its own handlers a second time."""
    if library:
        with suppress(ImportError):
            importlib.import_module(library)
    logger = importlib.import_module("logging").getLogger(name)
    vars(logger).update(attributes)
    logger.setLevel(level)


# Other settings


def set_warning_filters(filters: list[Any]) -> None:
    warnings = importlib.import_module("warnings")
    warnings.resetwarnings()
    warnings.filters[:] = filters


def set_pandas_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        importlib.import_module("pandas").set_option(name, value)


def add_accessor(kind: str, name: str, accessor: type) -> None:
    if name not in vars(lookup("pandas", kind)):  # A library adds its own as it is imported.
        lookup("pandas.api.extensions", f"register_{kind.lower()}_accessor")(name)(accessor)


def add_colormap(name: str, colormap: Any) -> None:
    if name not in (colormaps := lookup("matplotlib", "colormaps")):  # A library adds its own as it is imported.
        colormaps.register(colormap, name=name)


def set_pyplot_figures(figures: list[tuple[int, Any]]) -> None:
    """Loading has given each figure the next number. The last one here is the current figure."""
    managers = importlib.import_module("matplotlib._pylab_helpers").Gcf.figs
    managers.clear()
    for number, figure in figures:
        manager = managers[number] = figure.canvas.manager
        manager.num = number
        if "number" in vars(figure):  # From Matplotlib 3.10 on, it is the manager's.
            figure.number = number
        figure._number = number
