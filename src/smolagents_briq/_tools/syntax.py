"""Finding the syntax of a function or a class, and what the names in it refer to."""

from __future__ import annotations

import ast
import copy
import inspect
import linecache
import symtable
import sys
import types
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import smolagents

DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class NotPortable(Exception):
    """The tool cannot be rebuilt in the sandbox. The text completes "because ..."."""


class SourceFile:
    """One parsed file, indexed by name."""

    def __init__(self, text: str) -> None:
        self.definitions: defaultdict[str, list[DefinitionNode]] = defaultdict(list)
        self.imported: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # as (module, attribute)
        self.reassigned: set[str] = set()  # the names in `global` and `nonlocal` statements
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, DefinitionNode):
                self.definitions[node.name].append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.reassigned.update(node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                for alias in node.names:
                    self.imported[alias.asname or alias.name].append((node.module, alias.name))


@dataclass
class Definition:
    """A function or a class as it was written. `scope` has the values of the names that it can see."""

    node: DefinitionNode
    file: SourceFile
    scope: Mapping[str, Any]


class Locator:
    """Finds definitions, and parses each file once however many tools it holds."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile] = {}

    def locate(self, thing: Any) -> Definition:
        """Raises `NotPortable` if the source is missing, or does not show all that the thing does."""
        functions = list(_functions_of(thing))
        module = getattr(sys.modules.get(thing.__module__), "__dict__", {})
        scope = ChainMap(_closure_of(functions), functions[0].__globals__ if functions else module)
        try:
            node, file = self._find(thing, functions, scope)
        except (OSError, TypeError, SyntaxError):
            raise NotPortable(f"the source of {thing.__name__} cannot be found") from None
        if isinstance(node, ast.ClassDef):
            return Definition(node, file, ChainMap(scope, _bases_by_name(node, thing)))
        node = copy.copy(node)
        node.decorator_list = _inner_decorators(node, scope)
        if _count_wrappers(thing) > len(node.decorator_list):
            raise NotPortable(f"{node.name} is wrapped by something that its source does not show")
        return Definition(node, file, scope)

    def _find(
        self, thing: Any, functions: list[types.FunctionType], scope: Mapping[str, Any]
    ) -> tuple[DefinitionNode, SourceFile]:
        # A function knows its file and line even in a notebook's cell, where `inspect` cannot find a class.
        filename = functions[0].__code__.co_filename if functions else inspect.getfile(thing)
        if filename not in self._files:
            self._files[filename] = SourceFile("".join(linecache.getlines(filename, dict(scope))))
        file = self._files[filename]
        candidates = file.definitions[thing.__name__]
        if not functions and len(candidates) == 1 and isinstance(candidates[0], ast.ClassDef):
            return candidates[0], file  # `findsource` would parse the whole file again
        line = functions[0].__code__.co_firstlineno if functions else inspect.findsource(thing)[1] + 1
        for node in candidates:
            first_line = min(each.lineno for each in [node, *node.decorator_list])
            if first_line <= line <= (node.end_lineno or 0):
                return node, file
        raise OSError("no definition is at that line")


def free_names(node: DefinitionNode) -> set[str]:
    """The names that a definition takes from outside itself."""
    try:
        tables = [symtable.symtable(f"from __future__ import annotations\n{ast.unparse(node)}", "<tool>", "exec")]
    except SyntaxError:
        raise NotPortable("it changes a variable of its closure") from None
    names = set()
    for table in tables:
        tables += table.get_children()
        # A class body reads a global even when it then binds the same name, as in `limit = limit`.
        in_class = table.get_type() == "class"
        names |= {
            symbol.get_name()
            for symbol in table.get_symbols()
            if (symbol.is_referenced() and (symbol.is_global() or in_class)) or symbol.is_declared_global()
        }
    if isinstance(node, ast.ClassDef):  # Dataclasses and pydantic evaluate the annotations of their fields.
        annotations = [field.annotation for field in node.body if isinstance(field, ast.AnnAssign)]
        names |= {each.id for hint in annotations for each in ast.walk(hint) if isinstance(each, ast.Name)}
    return names - {"__name__", "__class__"}


def _functions_of(thing: Any) -> Iterator[types.FunctionType]:
    """The function itself, or the methods that are written in the class's own body."""
    members = vars(thing).values() if isinstance(thing, type) else [thing]
    qualified_name = inspect.unwrap(thing).__qualname__
    for member in members:
        function = inspect.unwrap(getattr(member, "fget", member))
        # This leaves out what a decorator generated, and the `__init__` that `Tool` copies down from a base.
        if inspect.isfunction(function) and function.__code__.co_qualname.startswith(qualified_name):
            yield function


def _closure_of(functions: list[types.FunctionType]) -> dict[str, Any]:
    return {
        name: cell.cell_contents
        for function in functions
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    }


def _bases_by_name(node: ast.ClassDef, kind: type) -> dict[str, Any]:
    """A base class may have been local to a function, and then no scope holds it any longer."""
    if len(node.bases) != len(kind.__bases__):
        return {}
    pairs = zip(node.bases, kind.__bases__, strict=True)
    return {written.id: base for written, base in pairs if isinstance(written, ast.Name)}


def _inner_decorators(node: DefinitionNode, scope: Mapping[str, Any]) -> list[ast.expr]:
    """The decorators that are applied before `@tool`."""
    for position, decorator in enumerate(node.decorator_list):
        name = ast.unparse(decorator)
        if scope.get(name) is smolagents.tool or name.rpartition(".")[2] == "tool":
            return node.decorator_list[position + 1 :]
    return node.decorator_list


def _count_wrappers(function: Any) -> int:
    return 1 + _count_wrappers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0
