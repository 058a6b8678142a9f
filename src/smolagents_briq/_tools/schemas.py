"""JSON Schema as smolagents writes it, applied to Python values.

smolagents adds the keyword `nullable` and the types `any`, `image` and `audio`. The values are not only JSON's:
an array may be a tuple, a set or a NumPy array. Every other keyword is left to the jsonschema library.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match

from .._wire.text import clip
from .._wire.values.format import is_instance
from .stoppable import STANDARD, Keyword, Schema, first_error, validator_class

_CLASSES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "array": (list, tuple, set, frozenset),
    "object": (dict,),
    "null": (type(None),),
}
_CHOICE_KEYWORDS = ("anyOf", "oneOf", "allOf", "enum", "const")
_DICT_KEYWORDS = ("properties", "additionalProperties", "patternProperties", "required")
_TYPE_KEYWORDS = {"type", "nullable", "description", "title", "items"}


def find_fault(
    name: str, value: object, schema: Schema, objects_are_dicts: bool, deadline: float, abandoned: threading.Event
) -> str | None:
    """Say how the value of the argument `name` breaks the schema, if it does.

    Raises `TimeoutError` when `time.monotonic` passes the deadline, or `abandoned` is set.
    """
    first = first_error(_validator_class(objects_are_dicts), schema, value, deadline, abandoned)
    if first is None:
        return None
    error = best_match([first], key=lambda each: -len(each.path))  # Of several options, the one that got furthest.
    place = name + "".join(f"[{step!r:.40}]" for step in error.absolute_path)
    return f"{name} must be {_summarize(schema)}. At {place}: {clip(error.message, 300)}"


@functools.cache
def _validator_class(objects_are_dicts: bool) -> Any:
    keywords = {name: STANDARD[name] for name in _CHOICE_KEYWORDS}
    keywords |= {"type": functools.partial(_check_type, objects_are_dicts), "items": _check_items}
    checker = Draft202012Validator.TYPE_CHECKER.redefine("array", lambda _, value: _has_type(value, "array"))
    keywords = {name: _unless_null(keyword) for name, keyword in keywords.items()}
    return validator_class(keywords, checker)


def _unless_null(keyword: Keyword) -> Keyword:
    def check(validator: Any, setting: Any, value: Any, schema: Schema) -> Iterable[ValidationError]:
        return () if value is None and schema.get("nullable") else keyword(validator, setting, value, schema)

    return check


def _check_type(
    objects_are_dicts: bool, validator: Any, wanted: str | list[str], value: Any, schema: Schema
) -> Iterator[ValidationError]:
    if wanted == "string" and any(keyword in schema for keyword in _CHOICE_KEYWORDS):
        return  # The MCP adapter puts this type on every input that has none.
    kinds = [wanted] if isinstance(wanted, str) else wanted
    if any(_has_type(value, kind) for kind in kinds):
        return
    may_be_any_class = not (objects_are_dicts or any(keyword in schema for keyword in _DICT_KEYWORDS))
    if "object" in kinds and may_be_any_class and type(value) not in (str, bool, int, float, list, type(None)):
        return
    yield ValidationError(f"this {type(value).__name__} is not of type {' or '.join(kinds)}")


def _check_items(validator: Any, items: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if not _has_type(value, "array"):
        return
    is_about_types = "prefixItems" not in schema and _is_about_types(items)
    if isinstance(items, list):  # Older drafts write a tuple in this way.
        yield from STANDARD["prefixItems"](validator, items, value, schema)
    elif is_instance(value, "numpy", "ndarray"):
        if not is_about_types:
            yield ValidationError("a NumPy array cannot be checked here. Use .tolist()")
        elif len(value):  # All of its items have the same type.
            yield from validator.descend(value[0], items, path=0)
    elif is_about_types and "items" not in items:
        # A list may have millions of items, and one of each class is enough.
        samples = {type(item): (index, item) for index, item in enumerate(value)}
        for index, item in samples.values():
            yield from validator.descend(item, items, path=index)
    else:
        yield from STANDARD["items"](validator, items, list(value), schema)


def _is_about_types(schema: object) -> bool:
    if not isinstance(schema, Mapping) or not schema.keys() <= _TYPE_KEYWORDS:
        return False
    return "items" not in schema or _is_about_types(schema["items"])


def _has_type(value: Any, kind: str) -> bool:
    if is_instance(value, "numpy", "generic"):
        value = value.item()
    is_array = is_instance(value, "numpy", "ndarray") and value.ndim > 0
    if kind in ("image", "audio"):
        # Never a str or a Path, which the tool would open on the host. Audio is a tuple of (rate, samples).
        return is_array or type(value) in (bytes, tuple) or is_instance(value, "PIL.Image", "Image")
    return kind == "any" or (kind == "array" and is_array) or type(value) in _CLASSES.get(kind, ())


def _summarize(schema: Any) -> str:
    """The schema in a few words, such as "array of integer"."""
    if not isinstance(schema, Mapping):
        return "any"
    if "enum" in schema:
        return str(schema["enum"])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(_summarize, options))
    wanted = schema.get("type", "any")
    text = wanted if isinstance(wanted, str) else " or ".join(wanted)
    contents = schema.get("items") or schema.get("additionalProperties")
    return f"{text} of {_summarize(contents)}" if isinstance(contents, Mapping) else text
