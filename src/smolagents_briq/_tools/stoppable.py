"""A JSON Schema validator that a hostile value cannot keep busy past a deadline.

A thread cannot be killed, so each keyword looks at the clock. The keywords that jsonschema gives to `re`, which
holds the GIL for as long as it backtracks, and those that it checks in quadratic time, are replaced or bounded.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from .._wire.values.format import is_instance

Schema = Mapping[str, Any]
Keyword = Callable[[Any, Any, Any, Schema], Iterable[ValidationError]]

STANDARD: Mapping[str, Any] = Draft202012Validator.VALIDATORS
_MATCH_SECONDS = 2.0  # for one pattern, and as much again for each million characters
_MAX_UNEVALUATED = 1000

_deadline: ContextVar[tuple[float, threading.Event]] = ContextVar("deadline")


def validator_class(own_keywords: Mapping[str, Keyword], type_checker: Any) -> Any:
    keywords = {
        **STANDARD,
        **own_keywords,
        "pattern": _check_pattern,
        "patternProperties": _check_pattern_properties,
        "additionalProperties": _check_additional_properties,
        "uniqueItems": _check_unique,
        "unevaluatedItems": _unless_large(STANDARD["unevaluatedItems"]),
        "unevaluatedProperties": _unless_large(STANDARD["unevaluatedProperties"]),
    }
    keywords = {name: _within_deadline(keyword) for name, keyword in keywords.items()}
    kind = validators.extend(Draft202012Validator, keywords, type_checker=type_checker)
    kind.evolve = _keeping_class(kind.evolve)
    return kind


def first_error(kind: Any, schema: Schema, value: object, deadline: float, abandoned: threading.Event) -> Any:
    """Raises `TimeoutError` once `time.monotonic` has passed the deadline, or `abandoned` is set."""
    # jsonschema would give those patterns to `re`, in a place that we cannot replace.
    if all(keyword in repr(schema) for keyword in ("'unevaluatedProperties'", "'patternProperties'")):
        raise TypeError(
            "This tool's schema has patternProperties and unevaluatedProperties, which cannot be checked together "
            "in bounded time. Its author can use additionalProperties instead."
        )
    _deadline.set((deadline, abandoned))
    # An empty registry keeps jsonschema from fetching a `$ref` over the network.
    return next(kind(schema, registry=Registry()).iter_errors(value), None)


def _keeping_class(evolve: Callable[..., Any]) -> Callable[..., Any]:
    """Where a part of a schema names its own draft, jsonschema would go on with a validator that is not ours."""

    def without_draft(validator: Any, **changes: Any) -> Any:
        schema = changes.setdefault("schema", validator.schema)
        if isinstance(schema, Mapping) and "$schema" in schema:
            changes["schema"] = {key: value for key, value in schema.items() if key != "$schema"}
        return evolve(validator, **changes)

    return without_draft


def _seconds_left() -> float:
    deadline, abandoned = _deadline.get()
    left = deadline - time.monotonic()
    if left <= 0 or abandoned.is_set():
        raise TimeoutError("Checking the arguments took longer than host_tool_timeout. Pass less.")
    return left


def _within_deadline(keyword: Keyword) -> Keyword:
    def check(validator: Any, setting: Any, value: Any, schema: Schema) -> Iterable[ValidationError]:
        _seconds_left()
        return keyword(validator, setting, value, schema)

    return check


def _matches(pattern: str, text: object) -> bool:
    """Unlike `re`, this library lets other threads run meanwhile, and can give up."""
    if not isinstance(text, str):
        return False
    seconds = min(_seconds_left(), _MATCH_SECONDS * (1 + len(text) / 1e6))
    try:
        return regex.search(pattern, text, timeout=seconds, concurrent=True) is not None
    except TimeoutError:
        raise TimeoutError(f"Matching {text[:40]!r} against the pattern {pattern!r} took too long.") from None


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value[:100]!r} does not match {pattern!r}")


def _check_pattern_properties(
    validator: Any, patterns: Any, value: Any, schema: Schema
) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern in patterns:
            if _matches(pattern, key):
                yield from validator.descend(value[key], patterns[pattern], path=key)


def _check_additional_properties(
    validator: Any, setting: Any, value: Any, schema: Schema
) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        named = {*schema.get("properties", ()), *(key for key in value for each in patterns if _matches(each, key))}
        yield from STANDARD["additionalProperties"](validator, setting, value, {"properties": named})


def _check_unique(validator: Any, is_required: bool, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if is_required and validator.is_type(value, "array") and len(set(map(_identity, value))) < len(value):
        yield ValidationError("it has non-unique elements")


def _identity(value: Any) -> str:
    """A text that equal values share. Unlike the hash of a number, the code cannot make that of a text collide."""
    _seconds_left()
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        value = value.tolist()
    if isinstance(value, dict):
        return f"{{{','.join(sorted(map(_identity, value.items())))}}}"
    if isinstance(value, set | frozenset):
        return f"<{','.join(sorted(map(_identity, value)))}>"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_identity, value))}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _unless_large(keyword: Keyword) -> Keyword:
    def check(validator: Any, setting: Any, value: Any, schema: Schema) -> Iterable[ValidationError]:
        if (isinstance(value, dict) or validator.is_type(value, "array")) and len(value) > _MAX_UNEVALUATED:
            raise TypeError(f"This tool's schema can be checked for only {_MAX_UNEVALUATED:,} items. Pass fewer.")
        return keyword(validator, setting, value, schema)

    return check
