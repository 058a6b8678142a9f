"""Checking the arguments that untrusted code gives a host tool against the tool's `inputs`."""

from __future__ import annotations

import inspect
import threading
import time
import types
import typing
from typing import Any

import anyio

from .._concurrency.threads import in_thread

_JSON_CLASSES = (dict, list, str, int, float, bool, types.NoneType)


async def bind(name: str, tool: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name. Raises `TypeError` if they do not fit the tool. Cancelling ends the work too."""
    deadline = time.monotonic() + anyio.current_effective_deadline() - anyio.current_time()
    abandoned = threading.Event()
    try:
        return await in_thread(_bind, name, tool, args, kwargs, deadline, abandoned)
    finally:
        abandoned.set()


def _bind(
    name: str,
    tool: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    deadline: float,
    abandoned: threading.Event,
) -> dict[str, Any]:
    from .schemas import find_fault  # jsonschema is slow to import, and many programs have no host tool.

    inputs = tool.inputs
    parameters = [each for each in inspect.signature(tool.forward).parameters.values() if each.name in inputs]
    order = [each.name for each in parameters] or list(inputs)
    if len(args) > len(order):
        raise TypeError(f"{name}() takes {len(order)} arguments ({', '.join(order)}), not {len(args)}")
    arguments = dict(zip(order, args, strict=False))
    for key, value in kwargs.items():
        if key not in inputs:
            raise TypeError(f"{name}() has no argument {key!r:.80}. It takes: {', '.join(order)}")
        if key in arguments:
            raise TypeError(f"{name}() got two values for {key!r}")
        arguments[key] = value
    if missing := [each.name for each in parameters if each.default is each.empty and each.name not in arguments]:
        raise TypeError(f"{name}() is missing {len(missing)} required argument(s): {', '.join(missing)}")
    hints = _type_hints(tool)
    for key, value in arguments.items():
        # smolagents calls any class that it does not know an "object", so only the hint can say that it is a dict.
        objects_are_dicts = _names_only_json(hints.get(key))
        if fault := find_fault(key, value, inputs[key], objects_are_dicts, deadline, abandoned):
            raise TypeError(f"{name}(): {fault}")
    return arguments


def _type_hints(tool: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(tool.forward)
    except (AttributeError, NameError, TypeError):  # A hint names what is not imported.
        return {}


def _names_only_json(hint: Any) -> bool:
    parts = typing.get_args(hint)
    return all(map(_names_only_json, parts)) if parts else hint in _JSON_CLASSES
