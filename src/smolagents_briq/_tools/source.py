"""The source of a tool, with the helpers and imports that it uses, as one module for the sandbox.

Only code travels. A tool that uses data from its module or its closure is refused: that may be a key.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import linecache
import site
import symtable
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import smolagents

from .._operations.packages import NAMESPACES

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class NotPortable(Exception):
    """The tool cannot be rebuilt in the sandbox. The text completes "because ..."."""


class ToolSource:
    """`text` defines `helpers`, `target` among them, and imports `modules` from outside the standard library."""

    def __init__(self, tool: object, root: Any) -> None:
        self.modules: set[str] = set()
        self.helpers: dict[str, object] = {}
        self.target: str = root.__name__
        self._tool = tool
        self._package = _top(inspect.unwrap(root).__module__)
        self._bound: dict[str, object] = {}
        self._parts = ["from __future__ import annotations"]  # so that hints need nothing imported
        self._include(root)
        self.text = "\n".join(self._parts) + "\n"

    def _include(self, thing: Any) -> None:
        node, file, scope = _locate(thing)
        self._claim(node.name, thing)
        self._note_imports(node)
        names = _free_names(node)
        if "input" in names and "input" not in scope:
            raise NotPortable("it asks the user for input")
        if isinstance(thing, type) and _top(thing.__module__) == "smolagents":
            self._parts.append(f"from {thing.__module__} import {node.name}")
            return
        for name in sorted(names & scope.keys()):
            self._provide(name, scope[name], node, file)
        self._parts.append(ast.unparse(node))
        self.helpers[node.name] = thing

    def _claim(self, name: str, thing: object) -> bool:
        """Whether the name is new."""
        if name in self._bound and self._bound[name] is not thing:
            raise NotPortable(f"it uses two different things named {name}")
        is_new, self._bound[name] = name not in self._bound, thing
        return is_new

    def _provide(self, name: str, value: Any, user: Definition, file: ast.Module) -> None:
        if isinstance(value, types.ModuleType):
            for module in _submodules(name, value, user):
                self._require(module)
                self._parts.append(f"__import__({module!r})")
            if self._claim(name, value):
                self._require(value.__name__)
                self._parts.append(f"import {value.__name__} as {name}")
        elif (value is self._tool and name == self.target) or self._bound.get(name, self) is value:
            pass
        elif origin := self._library_origin(name, value, file):
            self._claim(name, value)
            self._require(origin[0])
            self._parts.append(f"from {origin[0]} import {origin[1]} as {name}")
        elif isinstance(value, type) or (callable(value) and inspect.isfunction(inspect.unwrap(value))):
            if self._bound.get(value.__name__) is not value:
                self._include(value)
            if self._claim(name, value):
                self._parts.append(f"{name} = {value.__name__}")
        else:
            raise NotPortable(f"it uses {name}, a value from outside its own code (which is never copied in)")

    def _library_origin(self, name: str, value: Any, file: ast.Module) -> tuple[str, str] | None:
        """The module and attribute from which the sandbox can import the same thing."""
        candidates = [
            (node.module, alias.name)
            for node in ast.walk(file)
            if isinstance(node, ast.ImportFrom) and node.module and not node.level
            for alias in node.names
            if (alias.asname or alias.name) == name
        ]
        candidates.append((str(getattr(value, "__module__", "")), str(getattr(value, "__name__", name))))
        for module, attribute in candidates:
            is_ours = _top(module) == self._package != "smolagents"
            if not is_ours and getattr(sys.modules.get(module), attribute, self) is value and _is_library(module):
                return module, attribute
        return None

    def _note_imports(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._require(alias.name)
        elif isinstance(node, ast.ImportFrom):
            if not node.level and node.module:
                for alias in node.names:
                    self._require(f"{node.module}.{alias.name}" if node.module in NAMESPACES else node.module)
            elif self._package != "smolagents":
                raise NotPortable("it has a relative import")
        children = node.handlers if _is_optional_import(node) else ast.iter_child_nodes(node)  # type: ignore[attr-defined]
        for child in children:
            self._note_imports(child)

    def _require(self, module: str) -> None:
        if not _is_library(module):  # installing by that name would fetch a stranger's package
            raise NotPortable(f"it imports {module}, which is your own module and not an installed package")
        if _top(module) not in sys.stdlib_module_names:
            self.modules.add(module)


def _locate(thing: Any) -> tuple[Definition, ast.Module, Mapping[str, Any]]:
    """A definition's syntax, its file's, and what the names in it refer to."""
    functions = list(_functions_of(thing))
    scope = dict(
        functions[0].__globals__ if functions else getattr(sys.modules.get(thing.__module__), "__dict__", {})
    )
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            scope[name] = cell.cell_contents
    node, file = _find_syntax(thing, functions)
    if isinstance(node, ast.ClassDef):
        if len(node.bases) == len(thing.__bases__):  # which may have been local to a function
            pairs = zip(node.bases, thing.__bases__, strict=True)
            scope = {base.id: kind for base, kind in pairs if isinstance(base, ast.Name)} | scope
    else:
        node.decorator_list = _inner_decorators(node, scope)
        if _count_wrappers(thing) > len(node.decorator_list):
            raise NotPortable(f"{node.name} is wrapped by something that its source does not show")
    return node, file, scope


def _functions_of(thing: Any) -> Iterator[types.FunctionType]:
    for member in vars(thing).values() if isinstance(thing, type) else [thing]:
        function = inspect.unwrap(getattr(member, "fget", member))
        # Not what a decorator generated, nor the __init__ that Tool copies down from a base.
        if inspect.isfunction(function) and function.__code__.co_qualname.startswith(
            inspect.unwrap(thing).__qualname__
        ):
            yield function


def _find_syntax(thing: Any, functions: list[types.FunctionType]) -> tuple[Definition, ast.Module]:
    """By way of a function's line, which also works for a class in a notebook's cell."""
    try:
        if functions:
            code = functions[0].__code__
            lines, line = linecache.getlines(code.co_filename, functions[0].__globals__), code.co_firstlineno
        else:
            lines, index = inspect.findsource(thing)
            line = index + 1
        file = ast.parse("".join(lines))
    except (OSError, TypeError, SyntaxError):
        file, line = ast.parse(""), 0
    for node in ast.walk(file):
        if isinstance(node, Definition) and node.name == thing.__name__:
            first = min(each.lineno for each in [node, *node.decorator_list])
            if first <= line <= (node.end_lineno or 0):
                return node, file
    raise NotPortable(f"the source of {thing.__name__} cannot be found")


def _inner_decorators(node: Definition, scope: Mapping[str, Any]) -> list[ast.expr]:
    """Those that apply before `@tool`."""
    for position, decorator in enumerate(node.decorator_list):
        name = ast.unparse(decorator)
        if scope.get(name) is smolagents.tool or name.rpartition(".")[2] == "tool":
            return node.decorator_list[position + 1 :]
    return node.decorator_list


def _count_wrappers(function: Any) -> int:
    return 1 + _count_wrappers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def _free_names(node: Definition) -> set[str]:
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
    for field in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(field, ast.AnnAssign):  # dataclasses and pydantic do read these hints
            names |= {each.id for each in ast.walk(field.annotation) if isinstance(each, ast.Name)}
    return names - {"__name__", "__class__"}


def _submodules(name: str, module: types.ModuleType, node: Definition) -> set[str]:
    """Those that the code reaches as attributes, as in `urllib.request.urlopen`."""
    paths = {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return {
        module.__name__ + path[len(name) :] for path in paths if path.startswith(name + ".")
    } & sys.modules.keys()


def _is_optional_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Try) and any(
        handler.type is not None
        and any(name in ast.unparse(handler.type) for name in ("ImportError", "ModuleNotFoundError"))
        and not any(isinstance(each, ast.Raise | ast.Return) for each in ast.walk(handler))
        for handler in node.handlers
    )


@functools.cache
def _is_library(module: str) -> bool:
    """Whether it comes from Python or an installed package, or at least not from the caller's own files."""
    top = _top(module)
    if top in sys.stdlib_module_names or top == "smolagents":
        return True
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # `__main__`, or a module made at run time
        return False
    if spec is None:
        return True
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    return any("site-packages" in place.parts or any(map(place.is_relative_to, sites)) for place in places)


def _top(module: str) -> str:
    return module.partition(".")[0]
