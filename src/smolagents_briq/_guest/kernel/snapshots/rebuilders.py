"""The functions that a snapshot's pickles call. Their names and arguments are part of the stored format."""

from __future__ import annotations

import functools
import importlib
import linecache
import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
work = Path()  # the working folder of the kernel that is loading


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


def module(name: str, submodules: list[str]) -> ModuleType:
    """After `import xml.dom`, the variable is `xml`, and the code expects `xml.dom` to be there."""
    imported = importlib.import_module(name)
    for submodule in submodules:
        with suppress(Exception):  # another version of the package may lack it
            importlib.import_module(submodule)
    return imported


def code(magic_number: bytes, python: str, data: bytes, lines: list[str] | None) -> CodeType:
    if magic_number != MAGIC_NUMBER:
        raise ValueError(f"it holds code that was compiled by Python {python}, and this is Python {PYTHON}")
    compiled: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[compiled.co_filename] = (0, None, lines, compiled.co_filename)
    return compiled


def function(compiled: CodeType, module_name: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    """Its globals are the module's own, so it sees whatever later actions assign."""
    return FunctionType(compiled, vars(importlib.import_module(module_name)), closure=closure)


def cell() -> CellType:
    return CellType()


def cached_function(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def path_in_work(relative: str) -> Path:
    return work / relative


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def set_registry(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def set_enum_state(kind: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_class_state, class_state, members = state
    set_class_state(kind, class_state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)
