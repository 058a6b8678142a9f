"""Each action's source as a file, for whatever expects a script to be one."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

from ..script_file import ScriptFile
from . import tracebacks
from .spare import is_kernel


class Sources:
    """Names the actions' files.

    Compiled code points at a file in our own folder, which lasts as long as that code does. `__file__` points into
    the working folder, since code uses it to find its data. That file exists only while an action that mentions
    `__file__` is running.
    """

    def __init__(self, namespace: dict[str, Any], state: Path, work: Path) -> None:
        self.count = 0
        self._namespace = namespace
        self._folder = state / "actions"
        self._work = work
        self._script = ""
        self._script_file = ScriptFile(state)
        self._folder.mkdir(exist_ok=True)

    def next_filename(self) -> str:
        self.count += 1
        return f"{self._folder}/action_{self.count}.py"

    @contextmanager
    def as_script(self, source: str, tree: ast.AST, codes: list[CodeType], filename: str) -> Iterator[None]:
        self._latest = tracebacks.remember(source, filename, codes)
        data = source.encode()
        if _defines_something(codes):
            with suppress(OSError):  # The disk is full, and this may be the action that makes room.
                Path(filename).write_bytes(data)
            weakref.finalize(self._latest, _remove, filename)
        script = f"{self._work}/action_{self.count}.py"
        linecache.cache.pop(self._script, None)
        linecache.cache[script] = linecache.cache[filename]
        if sys.argv[:1] == [self._script]:
            sys.argv[0] = script
        self._namespace["__file__"] = self._script = script
        needs_file = "__file__" in source and _mentions_file(tree)
        if needs_file:
            self._script_file.write(Path(script), data)
        try:
            yield
        finally:
            if needs_file and is_kernel():  # a fork leaves it to its parent
                self._script_file.remove()
            if "class" in source:
                self._forget_class_lines()

    def _forget_class_lines(self) -> None:
        """From Python 3.13 on, `inspect.getsource` would look these lines up in a later action, and return them."""
        for value in list(self._namespace.values()):
            if issubclass(type(value), type) and vars(value).get("__module__") == "__main__":
                with suppress(AttributeError, TypeError):
                    type.__delattr__(value, "__firstlineno__")


def _defines_something(codes: list[CodeType]) -> bool:
    return any(isinstance(constant, CodeType) for code in codes for constant in code.co_consts)


def _mentions_file(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Name) and node.id == "__file__" for node in ast.walk(tree))


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
