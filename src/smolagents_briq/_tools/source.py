"""The source of a tool, with the helpers and imports that it uses, as one module for the sandbox.

Only code, numbers, booleans and None travel. A tool that uses other data from its module or its closure is
refused, because that data may be a key.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import types
from decimal import Decimal
from fractions import Fraction
from typing import Any

from .._operations.distributions import is_library, is_namespace, is_on_host, top_level
from .syntax import Definition, Locator, NotPortable, SourceFile, free_names

_MISSING = object()
_READS_ENVIRONMENT = re.compile(r"\b(environb?|getenvb?|expandvars)\b")


class ToolSource:
    """A module that defines `root` and all that it uses. The constructor raises `NotPortable`.

    Attributes:
        text: The module's source.
        target: The name that `root` has in it.
        helpers: The functions and classes that it defines, `root` among them, by name.
        modules: What it imports from outside the standard library.
        variables: The names that it may look up in the environment.
    """

    def __init__(self, tool: object, root: Any, locator: Locator) -> None:
        self.modules: set[str] = set()
        self.helpers: dict[str, object] = {}
        self.target: str = root.__name__
        self._tool = tool
        self._locator = locator
        self._package = top_level(inspect.unwrap(root).__module__)
        self._bound: dict[str, object] = {}
        self._nodes: list[ast.AST] = []
        self._parts = ["from __future__ import annotations"]  # Type hints then need no imports.
        self._include(root)
        self.text = "\n".join(self._parts) + "\n"
        self.variables = self._find_variables()

    def _include(self, thing: Any) -> None:
        definition = self._locator.locate(thing)
        node, scope = definition.node, definition.scope
        self._bind(node.name, thing)
        self._nodes.append(node)
        self._require_imports(node)
        names = free_names(node)
        if "input" in names and "input" not in scope:
            raise NotPortable("it asks the user for input")
        if isinstance(thing, type) and top_level(thing.__module__) == "smolagents":
            self._require(thing.__module__)
            self._parts.append(f"from {thing.__module__} import {node.name}")
            return
        for name in sorted(names):
            if name in scope:
                self._provide(name, scope[name], definition)
        self._parts.append(ast.unparse(node))
        self.helpers[node.name] = thing

    def _bind(self, name: str, thing: object) -> bool:
        """Note what the name stands for in the module, and return whether the name is new."""
        if name in self._bound:
            if self._bound[name] is not thing:
                raise NotPortable(f"it uses two different things named {name}")
            return False
        self._bound[name] = thing
        return True

    def _provide(self, name: str, value: Any, user: Definition) -> None:
        """Add the statements that give `name` its value, for the definition that uses it."""
        if isinstance(value, types.ModuleType):
            self._import_module(name, value, user.node)
        elif (value is self._tool and name == self.target) or self._bound.get(name, _MISSING) is value:
            pass  # This is the tool calling itself, or something that is provided already.
        elif origin := self._find_in_library(name, value, user.file):
            module, attribute = origin
            self._bind(name, value)
            self._require(module)
            self._parts.append(f"from {module} import {attribute} as {name}")
        elif isinstance(value, type) or (callable(value) and inspect.isfunction(inspect.unwrap(value))):
            if self._bound.get(value.__name__) is not value:
                self._include(value)
            if self._bind(name, value):
                self._parts.append(f"{name} = {value.__name__}")
        elif expression := _write_constant(value):
            if name in user.file.reassigned:
                raise NotPortable(f"it uses {name}, which a function reassigns, so a copy would go out of date")
            self._bind(name, value)
            self._parts.append(f"{name} = {expression}")
        else:
            raise NotPortable(
                f"it uses {name}, a {type(value).__name__} from outside its own code "
                "(only numbers, booleans and None are copied in)"
            )

    def _import_module(self, name: str, module: types.ModuleType, user: ast.AST) -> None:
        submodules = sorted(_submodules(name, module, user))
        for each in [module.__name__, *submodules]:
            if not is_namespace(each):  # A namespace comes with its parts.
                self._require(each)
        self._parts += [f"__import__({submodule!r})" for submodule in submodules]
        if self._bind(name, module):
            self._parts.append(f"import {module.__name__} as {name}")

    def _find_in_library(self, name: str, value: Any, file: SourceFile) -> tuple[str, str] | None:
        """The module and attribute from which the sandbox can import the same thing."""
        where_defined = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", name))
        for module, attribute in [*file.imported[name], where_defined]:
            is_beside_tool = top_level(module) == self._package and self._package != "smolagents"
            is_there = getattr(sys.modules.get(module), attribute, _MISSING) is value
            if is_there and not is_beside_tool and is_library(module):
                return module, attribute
        return None

    def _require_imports(self, node: ast.AST, is_optional: bool = False) -> None:
        """Require what the import statements name. An optional import counts if it succeeds on the host."""
        if isinstance(node, ast.ImportFrom) and node.level and self._package != "smolagents":
            raise NotPortable("it has a relative import")
        for module in _imported_by(node):
            if not is_optional or is_on_host(module):
                self._require(module)
        guarded = node.body if isinstance(node, ast.Try) and _survives_import_error(node) else []
        for child in ast.iter_child_nodes(node):
            self._require_imports(child, is_optional or child in guarded)

    def _require(self, module: str) -> None:
        if not is_library(module):  # Installing by that name would fetch a stranger's package.
            raise NotPortable(f"it imports {module}, which is your own module and not an installed package")
        if top_level(module) not in sys.stdlib_module_names:
            self.modules.add(module)

    def _find_variables(self) -> set[str]:
        """A name often reaches `os.getenv` through a helper or an attribute, so any string in the code counts."""
        if not _READS_ENVIRONMENT.search("\n".join([self.text, *map(ast.unparse, self._nodes)])):
            return set()
        constants = [
            each.value for node in self._nodes for each in ast.walk(node) if isinstance(each, ast.Constant)
        ]
        strings = [constant for constant in constants if isinstance(constant, str)]
        return {name for string in strings for name in [string, *re.findall(r"\$\{?(\w+)", string)]}


def _write_constant(value: object) -> str | None:
    """An expression for the value, if it is one that may travel."""
    if value is None or type(value) in (bool, int, float, complex):
        return ast.unparse(ast.Constant(value))  # type: ignore[arg-type]
    if type(value) in (Decimal, Fraction):
        return f"__import__({type(value).__module__!r}).{value!r}"
    return None


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom) or node.level or not node.module:
        return []
    if is_namespace(node.module):  # Each part of a namespace comes from a distribution of its own.
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [node.module]


def _submodules(name: str, module: types.ModuleType, node: ast.AST) -> set[str]:
    """The submodules that the code reaches as attributes, as in `urllib.request.urlopen`."""
    paths = {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    candidates = {module.__name__ + path.removeprefix(name) for path in paths if path.startswith(name + ".")}
    return {candidate for candidate in candidates if candidate in sys.modules}


def _survives_import_error(node: ast.Try) -> bool:
    return any(
        handler.type is not None
        and any(name in ast.unparse(handler.type) for name in ("ImportError", "ModuleNotFoundError"))
        and not any(isinstance(each, ast.Raise | ast.Return) for each in ast.walk(handler))
        for handler in node.handlers
    )
