"""Packing a tool for the sandbox, and checking that the copy built there is the same tool."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from smolagents import FinalAnswerTool, Tool

from .._wire.fingerprints import DESCRIPTION, fingerprint
from .source import ToolSource
from .syntax import Locator, NotPortable


@dataclass
class PackedTool:
    """A tool's definition, which is all that travels, and what the host keeps in order to check the copy.

    Attributes:
        modules: What it imports from outside the standard library.
        variables: The names that it may look up in the environment.
        fingerprint: Digests of its attributes, by name, which the copy must match.
        set_by_setup: The attributes that its `setup` method assigns.
        read_by_setup: The attributes that its `setup` method reads.
    """

    definition: dict[str, Any]
    modules: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    fingerprint: dict[str, str | None] = field(default_factory=dict)
    set_by_setup: set[str] = field(default_factory=set)
    read_by_setup: set[str] = field(default_factory=set)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.definition).encode()).hexdigest()[:32]

    def differences(self, theirs: Mapping[str, Any]) -> list[str]:
        """The attributes in which a copy with that fingerprint may differ from the host's tool."""
        ours = self.fingerprint
        differing = {name for name in {*ours, *theirs} if ours.get(name) is None or ours[name] != theirs.get(name)}
        # The host's tool may have been set up, and the copy has not. That is no difference, unless `setup`
        # builds on a value that the attribute had before.
        overwritten = self.set_by_setup - (self.read_by_setup & theirs.keys())
        return sorted(differing - overwritten)


def pack_proxy(name: str, tool: Any) -> PackedTool:
    """Pack only the description of a tool that stays on the host."""
    return PackedTool({**_describe(name, tool), "kind": "host", "helpers": []})


def pack_source(name: str, tool: Any, locator: Locator) -> PackedTool:
    """Pack a tool to be rebuilt in the sandbox. Raises `NotPortable`."""
    kind = type(tool)
    is_function = kind.__qualname__ == "tool.<locals>.SimpleTool"
    if not is_function and (required := _required_arguments(kind)):
        raise NotPortable(f"its constructor needs {', '.join(required)}, and arguments are never copied in")
    if is_function and "forward" in vars(tool):
        raise NotPortable("its forward has been replaced")
    source = ToolSource(tool, tool.forward.__wrapped__ if is_function else kind, locator)
    definition = {
        **_describe(name, tool),
        "kind": "function" if is_function else "class",
        "source": source.text,
        "target": source.target,
        "helpers": list(source.helpers),
    }
    if is_function:
        return PackedTool(definition, source.modules, source.variables, fingerprint(None, source.helpers))
    digests = fingerprint(tool, source.helpers)
    return PackedTool(definition, source.modules, source.variables, digests, *_used_by_setup(source.text))


def is_stock_answer(tool: object) -> bool:
    """Judge by its code, since the copy in an agent loaded from a folder is a class without source."""
    code = getattr(getattr(getattr(tool, "forward", None), "__func__", None), "__code__", None)
    stock = FinalAnswerTool.forward.__code__
    return (
        code is not None
        and (code.co_code, code.co_varnames) == (stock.co_code, stock.co_varnames)
        and all(getattr(type(tool), method) is getattr(Tool, method) for method in ("__call__", "setup"))
    )


def _describe(name: str, tool: Any) -> dict[str, Any]:
    attributes = {each: getattr(tool, each, None) for each in DESCRIPTION}
    return {"name": name, "attributes": json.loads(json.dumps(attributes, default=_json_default))}


def _json_default(value: object) -> object:
    """A schema may hold more than JSON, such as MCP's lazy references."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def _required_arguments(kind: type[Any]) -> list[str]:
    _self, *parameters = inspect.signature(kind.__init__).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


def _used_by_setup(source: str) -> tuple[set[str], set[str]]:
    """The attributes that `setup` methods assign, and those that they read."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    nodes = [node for function in functions if function.name == "setup" for node in ast.walk(function)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    read = {node.attr for node in attributes if isinstance(node.ctx, ast.Load) or node in updated}
    return assigned, read
