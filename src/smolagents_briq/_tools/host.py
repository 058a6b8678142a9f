"""Serving the sandbox's calls to tools that stay in this process. Their arguments are untrusted."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Mapping
from typing import Any

import anyio
from smolagents import MultiStepAgent

from .._core.session import Session
from .._errors import ProtocolError
from .._operations.variables import decode, encode
from .._runs import Run
from .._telemetry import logger, span
from .._threads import call_user, in_thread
from .._wire.messages import ToolCall, ToolResult
from .._wire.text import DETAIL_CHARS, clip
from .._wire.values.format import is_instance

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list, tuple, set, frozenset),
    "null": (type(None),),
}
_AGENT_INPUTS: dict[str, dict[str, Any]] = {
    "task": {"type": "string"},
    "additional_args": {"type": "object", "nullable": True},
}


class HostTools:
    """The tools that the sandbox may call in this process. Each call's arguments are checked first."""

    def __init__(self, session: Session) -> None:
        self.offered: dict[str, Any] = {}
        self._withdrawn: set[str] = set()
        self._session = session

    def offer(self, tools: dict[str, Any]) -> None:
        self._withdrawn = (self._withdrawn | self.offered.keys()) - tools.keys()
        self.offered = tools

    @property
    def may_be_called(self) -> bool:
        return bool(self.offered or self._withdrawn)

    async def serve(self, call: ToolCall) -> ToolResult:
        """Call the tool once, and return its result or its exception."""
        limits = self._session.limits
        if call.name in self._withdrawn:  # honest code may have kept it under another name
            return self._failure(NameError(f"The tool {call.name} is no longer available."))
        if call.name not in self.offered:
            raise ProtocolError(f"The sandbox called {call.name!r}, which is not among the host_tools.")
        try:
            arguments = await decode(call.body, self._session.arguments)
        except ImportError as error:
            return self._failure(error)
        match arguments:
            case [list(args), dict(kwargs)] if all(type(name) is str for name in kwargs):
                pass
            case _:
                raise ProtocolError("The sandbox's arguments for a host tool are malformed.")
        try:
            with span("host_tool", self._session.sandbox, tool=call.name):
                result = await self._call(call.name, args, kwargs)
            body, needs = await in_thread(encode, result, f"The result of {call.name}", limits.transfer_bytes)
        except (Exception, SystemExit) as error:
            logger.debug("Sandbox %s: host tool %s raised %s", self._session.sandbox.label, call.name, type(error))
            return self._failure(error)
        return ToolResult(needs=needs, body=body)

    async def _call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tool, timeout = self.offered[name], self._session.limits.host_tool_timeout
        arguments = await in_thread(_bind, name, tool, args, kwargs)
        with anyio.move_on_after(timeout):
            if isinstance(tool, MultiStepAgent):
                run = Run(tool)  # which, unlike a plain thread, can be stopped
                await run.start(lambda: tool(**arguments))
                return await run.result()
            return await call_user(lambda: tool(**arguments))
        raise TimeoutError(f"{name} did not return in {timeout:g} s (host_tool_timeout), and may still be running.")

    def _failure(self, error: BaseException) -> ToolResult:
        """The exception's name, nearest built-in class and text. Its traceback stays here."""
        base = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
        message = clip(self._session.redact(str(error)), DETAIL_CHARS)
        # Only arguments that the text shows anyway, such as a KeyError's key.
        args = error.args if all(type(each) in (str, int) and str(each) in message for each in error.args) else ()
        base_name = base.__name__ if issubclass(base, Exception) else "Exception"
        return ToolResult(error=[type(error).__name__, base_name, message, *args])


def _bind(name: str, tool: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, checked against the tool's inputs."""
    inputs = inputs_of(tool)
    order = [each for each in _parameters(tool) if each in inputs] or list(inputs)
    if len(args) > len(order):
        raise TypeError(f"{name}() takes {len(order)} arguments ({', '.join(order)}), not {len(args)}")
    arguments = dict(zip(order, args, strict=False))
    for key, value in kwargs.items():
        if key not in inputs:
            raise TypeError(f"{name}() has no argument {key!r:.80}. It takes: {', '.join(order)}")
        if key in arguments:
            raise TypeError(f"{name}() got two values for {key!r}")
        arguments[key] = value
    for key, value in arguments.items():
        if not _fits(value, inputs[key]):
            wanted = inputs[key].get("enum") or inputs[key].get("type")
            items = (
                f" of {inputs[key]['items'].get('type')}" if isinstance(inputs[key].get("items"), Mapping) else ""
            )
            raise TypeError(f"{name}(): {key} must be {wanted}{items}, and this {type(value).__name__} is not")
    return arguments


def inputs_of(tool: Any) -> Mapping[str, Mapping[str, Any]]:
    return getattr(tool, "inputs", _AGENT_INPUTS)  # an agent is given its own only by a manager


def _parameters(tool: Any) -> list[str]:
    return list(inspect.signature(tool.forward).parameters) if hasattr(tool, "forward") else []


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if options := schema.get("anyOf") or schema.get("oneOf"):  # MCP's, beside a made-up type
        return any(_fits(value, option) for option in options)
    if "enum" in schema:
        return any(type(value) is type(choice) and value == choice for choice in schema["enum"])
    kinds = schema.get("type", "any")
    if not any(_has_type(value, kind) for kind in ([kinds] if isinstance(kinds, str) else kinds)):
        return False
    items = schema.get("items")
    if isinstance(items, Mapping) and type(value) in _JSON_TYPES["array"]:
        return all(_fits(item, items) for item in value)
    return True


def _has_type(value: object, kind: str) -> bool:
    if kind == "array" and is_instance(value, "numpy", "ndarray"):
        return True
    if kind in _JSON_TYPES:
        return type(value) in _JSON_TYPES[kind]
    if kind in ("image", "audio"):  # never a str, which the tool would take for a path on the host
        return (
            type(value) in (bytes, tuple)  # smolagents takes audio as (rate, samples)
            or is_instance(value, "PIL.Image", "Image")
            or is_instance(value, "numpy", "ndarray")
        )
    # smolagents calls any class that it does not know an object, `set` and `tuple` among them.
    return kind == "any" or type(value) not in (str, bool, int, float, list, type(None))
