"""Which modules are the project's own, and so are saved, and what the installed ones hold, which is referred to."""

from __future__ import annotations

import functools
import glob
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .clues import Clues, find_clues
from .inspection import ATOMS, IMMUTABLE_TYPE, attributes_of, find_in_classes, module_name_of

# Nothing that these hold reaches the code, and they are most of a new kernel's modules.
_MACHINERY = {"_briq", "IPython", "ipykernel", "jupyter_client", "prompt_toolkit", "traitlets", "tornado", "zmq"}
_OF_THE_PROCESS = (("sys", "stdin"), ("sys", "stdout"), ("sys", "stderr"), ("os", "environ"), ("os", "environb"))
_MARKS = (("argparse", "SUPPRESS"), ("math", "nan"), ("numpy", "nan"))  # values that are told by their identity
_NOT_PATCHES = ("stdin", "stdout", "stderr", "path", "argv", "modules")  # of `sys`
_COPIED = (list, dict, set, bytearray, str, float)
_MAX_MEMBERS = 256  # A larger dict is a table or a cache, whose members nobody knows by their identity.


class Place(NamedTuple):
    """Where an installed module holds an object: an attribute of it, or a member of one."""

    value: Any
    module: str
    keys: tuple[str, ...]

    @property
    def is_of_the_process(self) -> bool:
        return self.module == "sys" or (self.module, self.keys[0]) in _OF_THE_PROCESS


def is_project_folder(path: str, folders: Collection[str]) -> bool:
    """Whether an entry of `sys.path` is in one of the code's folders, and is no place that pip has installed to."""
    path = os.path.abspath(path)
    if path in folders:
        return True
    if not path.startswith(tuple(folder + os.sep for folder in folders)):
        return False
    is_installed = "site-packages" in Path(path).parts or Path(path).is_relative_to(sys.prefix)
    return not is_installed and not glob.glob(f"{glob.escape(path)}/*.dist-info")


class Modules:
    """A survey of the modules that are imported now."""

    def __init__(
        self, main: dict[str, Any], folders: Collection[str], first: Collection[str], clues: Clues
    ) -> None:
        self.own: dict[str, ModuleType] = {}
        self.held: dict[int, Place] = {}
        self.patches: dict[str, tuple[Any, str, Any]] = {}  # by its full name: the holder, the key and the value
        self.mutated: list[Any] = []  # containers that the code has changed through a module's name
        self.assigned: dict[int, set[str]] = {}  # by the id of an object, attributes that the code has set
        self.namespaces: dict[int, ModuleType] = {}  # each module, by the id of its dict
        self.descriptors: list[str] = []  # variables that are numbers of open files
        self.error_handlers: list[str] = []  # names that the code may have given to `codecs.register_error`
        self.is_seeded = False
        self._is_project_folder = functools.cache(lambda path: is_project_folder(path, folders))
        self._kinds: dict[int, str] = {}  # by the id of a type
        self._dull: set[int] = set()  # the id of each type that is of no interest in a module
        self._dull_members: set[int] = set()  # and of each that is of none in a class
        modules = {name: each for name, each in sys.modules.copy().items() if issubclass(type(each), ModuleType)}
        for name, module in modules.items():
            self.namespaces[id(attributes_of(module))] = module
            if name not in first and attributes_of(module) is not main and self._is_in_project(name, module):
                self.own[name] = module
        self._own_namespaces = {id(main), *(id(attributes_of(module)) for module in self.own.values())}
        self._follow(clues, main, "")
        for name, module in self.own.items():
            self._follow(_clues_in(module), attributes_of(module), f"{name}.")
        self._index(modules)

    def is_own(self, value: Any) -> bool:
        """Whether it is a function or a class of the code's, or an instance of such a class."""
        if type(value) is FunctionType:
            return id(value.__globals__) in self._own_namespaces
        name = module_name_of(value if issubclass(type(value), type) else type(value))
        return name == "__main__" or name in self.own

    def can_import(self, value: Any, qualified_name: str) -> bool:
        """Whether it has that name in the installed module that it claims to be from."""
        with suppress(Exception):
            if (name := value.__module__) != "__main__" and name not in self.own:
                return functools.reduce(getattr, qualified_name.split("."), sys.modules[name]) is value
        return False

    def find_function(self, function: Any) -> Place | None:
        """Where a library keeps a function that cannot be imported by its own name, such as a decorated one."""
        for name in (function.__module__, function.__globals__.get("__name__")):
            if isinstance(name, str) and name != "__main__" and name not in self.own:
                for key, member in attributes_of(sys.modules.get(name)).items():
                    if member is function and f"{name}.{key}" not in self.patches:
                        return Place(function, name, (key,))
        return None

    def _is_in_project(self, name: str, module: ModuleType) -> bool:
        members = attributes_of(module)
        file = members.get("__file__")
        if name.partition(".")[0] in _MACHINERY:
            return False
        if not isinstance(file, str):  # A package with no `__init__.py` has only folders.
            is_namespace = type(members.get("__path__")).__name__ == "_NamespacePath"
            folders = members["__path__"]._path if is_namespace else []
            return bool(folders) and all(self._is_project_folder(_above(each, name, 1)) for each in folders)
        if not (file.endswith((".py", ".pyc")) and self._is_project_folder(os.path.dirname(file))):
            return False
        root = _above(file, name, 2 if "__path__" in members else 1)
        return root not in sys.path or self._is_project_folder(root)

    def _follow(self, clues: Clues, namespace: dict[str, Any], prefix: str) -> None:
        self.is_seeded = self.is_seeded or bool(clues["seeded"])
        for name in sorted(clues["assigned"] | clues["set"] | clues["patched"]):
            *path, key = name.split(".")
            holder = _resolve(namespace, path)
            self.assigned.setdefault(id(holder), set()).add(key)
        names = sorted(name.strip() for targets in clues["descriptors"] for name in targets.split(","))
        self.descriptors += [prefix + name for name in names if _is_open(namespace.get(name))]
        self.mutated += [_resolve(namespace, name.split(".")) for name in sorted(clues["mutated"])]
        for name in sorted(clues["error_handlers"]):
            self.error_handlers += [
                each for each in (name, _resolve(namespace, name.split("."))) if type(each) is str
            ]

    def _index(self, modules: dict[str, ModuleType]) -> None:
        for name, key in (*_OF_THE_PROCESS, *_MARKS):
            if (value := getattr(modules.get(name), key, None)) is not None:
                self.held[id(value)] = Place(value, name, (key,))
        inner = []
        for name, module in modules.items():
            if name.partition(".")[0] not in _MACHINERY and id(attributes_of(module)) not in self._own_namespaces:
                inner += self._index_members(module, name, ())
        # These come second, since a module's own attribute is the surer way to an object.
        for holder, name, keys in inner:
            self._index_members(holder, name, keys)

    def _index_members(self, holder: Any, module: str, keys: tuple[str, ...]) -> list[tuple[Any, str, Any]]:
        """Return the members that are worth looking into."""
        is_dict, held, inner = type(holder) is dict, self.held, []
        assigned = self.assigned.get(id(holder), ())
        # This line sees a hundred thousand members, and nearly all are plain values and libraries' functions.
        dull, own = (self._dull_members if keys else self._dull), self._own_namespaces
        members = [
            (key, value)
            for key, value in (holder if is_dict else attributes_of(holder)).copy().items()
            if (id(value.__globals__) in own if type(value) is FunctionType else id(type(value)) not in dull)
            or key in assigned
        ]
        for key, value in members:
            kind = self._kinds.get(id(type(value))) or self._classify(type(value))
            if type(key) is not str or (id(value) in held and not assigned):
                continue
            if key in assigned or kind == "own" or (kind == "definition" and self.is_own(value)):
                if not (is_dict or (module == "sys" and (key in _NOT_PATCHES or key.startswith("last_")))):
                    self.patches[".".join((module, *keys, key))] = (holder, key, value)
                if key not in _NOT_PATCHES:
                    continue
            if kind == "value" or id(value) in held or (key[:2] == "__" and module != "sys"):
                continue
            if kind == "constant" and module_name_of(type(value)).partition(".")[0] != module.partition(".")[0]:
                continue  # Many libraries may hold this one, which is no reason to import them.
            if keys and kind in ("definition", "descriptor"):
                continue
            held[id(value)] = Place(value, module, (*keys, key))
            if not keys and _has_members(value, module, key):
                inner.append((value, module, (key,)))
        return inner

    def _classify(self, kind: type) -> str:
        if (
            kind in ATOMS
            or kind in (tuple, frozenset, re.Pattern)
            or issubclass(kind, (ModuleType, logging.Logger))
        ):
            name = "value"
        elif issubclass(kind, (FunctionType, type)):
            name = "definition"
        elif self.is_own(kind):
            name = "own"
        elif kind in (MethodType, BuiltinFunctionType) or find_in_classes(kind, "__get__"):
            name = "descriptor"
        else:
            name = "object" if find_in_classes(kind, "__hash__") in (None, object.__hash__) else "constant"
        self._kinds[id(kind)] = name
        if name in ("value", "descriptor"):
            self._dull_members.add(id(kind))
        if name == "value" or kind is BuiltinFunctionType:
            self._dull.add(id(kind))
        return name

    def is_list_of_names(self, container: Any) -> bool:
        """A copy does for a class's private list of names, which pandas puts in the state of every table."""
        if type(container) is not list:
            return False
        keys = self.held[id(container)].keys
        return len(keys) > 1 and keys[-1].startswith("_") and all(type(each) is str for each in container)

    def containers(self) -> Iterator[Any]:
        """What modules hold that pickle would copy without asking."""
        yield from (place.value for place in self.held.values() if type(place.value) in _COPIED)
        yield from map(attributes_of, self.namespaces.values())


def _has_members(value: Any, module: str, key: str) -> bool:
    if issubclass(type(value), type):
        return not value.__flags__ & IMMUTABLE_TYPE
    if module == "sys" or (module, key) in _OF_THE_PROCESS or type(value) is FunctionType:
        return False
    return key[:1] != "_" and (type(value) is not dict or len(value) <= _MAX_MEMBERS)


def _above(path: str, module_name: str, steps: int) -> str:
    """The entry of `sys.path` from which a module of that name would be found at the path."""
    return os.path.normpath(os.path.join(path, *[os.pardir] * (module_name.count(".") + steps)))


def _resolve(namespace: dict[str, Any], path: list[str]) -> Any:
    """A module may be known by its name alone, inside a function or in the text given to `mock.patch`."""
    value = namespace.get(path[0], sys.modules.get(path[0]))
    for key in path[1:]:
        value = attributes_of(value).get(key)
    return value


def _is_open(number: object) -> bool:
    with suppress(OSError, OverflowError):
        return type(number) is int and number > 2 and bool(os.fstat(number))
    return False


def _clues_in(module: ModuleType) -> Clues:
    source = ""
    with suppress(OSError, TypeError):
        source = Path(attributes_of(module).get("__file__")).read_text("utf-8", "replace")
    return find_clues(source)
