"""Tools in the action's namespace. Definitions are kept on disk by digest, for a new kernel to find."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import json
import os
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._wire.fingerprints import fingerprint
from . import coroutines, tracebacks
from .answers import Answers
from .host_calls import HostCalls

_STOCK_FINAL_ANSWER = {"kind": "answer", "attributes": {"name": "final_answer", "inputs": {"answer": {}}}}


class Tools:
    """Builds tools from their definitions, and binds their names before each action."""

    def __init__(self, namespace: dict[str, Any], folder: Path, host: HostCalls, answers: Answers) -> None:
        self._namespace = namespace
        self._folder = folder
        self._host = host
        self._answers = answers
        self._built: dict[str, Callable[..., Any]] = {}
        self._bound: dict[str, Callable[..., Any]] = {}
        self._build("", _STOCK_FINAL_ANSWER)
        folder.mkdir(exist_ok=True)

    def define(self, definitions: dict[str, dict[str, Any]]) -> dict[str, object]:
        """Build each tool, and report its fingerprint or why it failed. None is bound until the host says."""
        importlib.invalidate_caches()  # Their packages may just have been installed.
        reports: dict[str, object] = {}
        for digest, definition in definitions.items():
            try:
                tool = self._build(digest, definition)
            except Exception as error:
                reports[digest] = f"{type(error).__name__}: {error}"[:500]
            else:
                helpers = {name: getattr(sys.modules[f"_tool_{digest}"], name) for name in definition["helpers"]}
                reports[digest] = fingerprint(tool if definition["kind"] == "class" else None, helpers)
                (self._folder / digest).write_text(json.dumps(definition))
        return reports

    def bind(self, digests: dict[str, str]) -> None:
        for name in self._bound.keys() - digests.keys():
            self._namespace.pop(name, None)
        self._bound = {}
        for name, digest in {"final_answer": "", **digests}.items():
            if digest not in self._built:
                self._build(digest, json.loads((self._folder / digest).read_text()))
            self._bound[name] = self._built[digest]
        self._namespace.update(self._bound)

    @property
    def bound(self) -> dict[str, Callable[..., Any]]:
        return dict(self._bound)

    def displaced(self) -> list[str]:
        return [name for name, tool in self._bound.items() if self._namespace.get(name) is not tool]

    def _build(self, digest: str, definition: dict[str, Any]) -> object:
        kind, attributes = definition["kind"], definition["attributes"]
        tool: Any
        if kind == "class":
            tool = _instantiate(_load(digest, definition), attributes)
        elif kind == "host":
            tool = FunctionTool(functools.partial(self._host.call, definition["name"]), attributes)
        elif kind == "function":
            tool = FunctionTool(_load(digest, definition), attributes)
        else:  # called directly, so that a dict with the one key "answer" is the answer, and not the arguments
            tool = FunctionTool(_stock_answer, attributes).forward
        is_answer = definition.get("name", "final_answer") == "final_answer"
        self._built[digest] = self._answers.wrap(tool) if is_answer else tool
        return tool


def survey(packages: list[list[str]], variables: list[str]) -> list[list[Any]]:
    """The version of each `[distribution, module]`, whether it is imported, and whether each variable is set."""
    importlib.invalidate_caches()
    return [
        [_version_of(distribution, module) for distribution, module in packages],
        [module in sys.modules for _, module in packages],
        [name in os.environ for name in variables],
    ]


def _version_of(distribution: str, module: str) -> str | None:
    """The version is empty if the module is here without that distribution, and None if neither is."""
    from importlib.metadata import version  # It is slow to import, and most kernels never need it.

    with suppress(ImportError):
        return version(distribution)
    with suppress(ImportError, ValueError):
        if module and (spec := importlib.util.find_spec(module)) and spec.origin:
            return ""
    return None


class FunctionTool:
    """Does what smolagents' `Tool` does for a function, without the second that importing it takes."""

    def __init__(self, function: Callable[..., Any], attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.forward = _blocking(function)
        self.__doc__ = attributes.get("description")
        self._inputs = attributes["inputs"].keys()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], dict):
            (only,) = args
            if set(only) <= self._inputs and (only or not self._inputs):
                return self.forward(**only)
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {vars(self)['name']}>"


def _stock_answer(answer: object) -> object:
    return answer


_stock_answer.__qualname__ = "final_answer"  # what a wrong call is told


def _load(digest: str, definition: dict[str, Any]) -> Any:
    module = sys.modules[f"_tool_{digest}"] = types.ModuleType(f"_tool_{digest}")
    filename = f"<tool {definition['name']} {digest[:6]}>"
    code = compile(definition["source"], filename, "exec", dont_inherit=True)
    vars(module)["__source__"] = tracebacks.remember(definition["source"], filename, [code])
    exec(code, vars(module))
    return getattr(module, definition["target"])


def _instantiate(kind: type[Any], attributes: dict[str, Any]) -> Any:
    from smolagents import Tool

    Tool.validate_arguments = lambda _: None  # done on the host, where the annotations can be resolved
    tool = kind()
    vars(tool).update(attributes)
    if inspect.iscoroutinefunction(tool.forward):
        kind.__call__ = _blocking(kind.__call__)
    return tool


def _blocking(function: Callable[..., Any]) -> Callable[..., Any]:
    """The model is shown every tool as a plain function, so an async one must act as one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return coroutines.run(result) if inspect.iscoroutine(result) else result

    return call
