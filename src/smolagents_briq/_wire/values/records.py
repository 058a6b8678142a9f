"""Objects with named fields. In the sandbox their fields can be read as attributes, as they can on the host."""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Iterable
from typing import Any

from .format import is_instance


class Record(dict[Any, Any]):
    """Stands for a dataclass or a pydantic model: a dict whose keys are also its attributes."""

    def __getattribute__(self, name: str) -> Any:
        # A field comes before a method of dict, since `items` and `values` are common names for one.
        is_field = name in self and not (name == "items" and _is_asked_by_json())
        return self[name] if is_field else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This value has no field {name!r}. It is a dict with the keys {list(self)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return dict.__repr__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (list(dict.items(self)),)


def _is_asked_by_json() -> bool:
    """json reads a dict through its `items` method, and has no hook by which a dict could say otherwise."""
    asker = sys._getframe(2)  # noqa: SLF001 (it is documented, and `inspect` only wraps it)
    return asker.f_globals.get("__name__") in ("json.encoder", "simplejson.encoder")


class Row(tuple[Any, ...]):
    """Stands for a named tuple."""

    _fields: tuple[str, ...] = ()

    def __getattribute__(self, name: str) -> Any:
        fields = super().__getattribute__("_fields")
        return self[fields.index(name)] if name in fields else super().__getattribute__(name)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    @classmethod
    def of(cls, fields: Iterable[str], items: Iterable[Any]) -> Row:
        row = cls(items)
        row._fields = tuple(fields)
        return row


def is_record(value: object) -> bool:
    return (
        is_instance(value, "pydantic.main", "BaseModel")
        or isinstance(value, types.SimpleNamespace)
        or (not isinstance(value, type) and (dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__")))
    )


def as_record(value: Any) -> Any:
    """A `Record` of the object's fields. A pydantic root model gives its one value instead."""
    if is_instance(value, "pydantic.main", "BaseModel"):
        return _mark_records(value, value.model_dump())  # which leaves out the fields that the model excludes
    if isinstance(value, types.SimpleNamespace):
        return Record(vars(value))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else value.__attrs_attrs__
    return Record({field.name: getattr(value, field.name) for field in fields})


def _mark_records(original: Any, dumped: Any) -> Any:
    """Find the dicts in a model's dump that were objects, by walking the model beside it."""
    if is_instance(original, "pydantic.root_model", "RootModel"):
        return _mark_records(original.root, dumped)
    if type(dumped) is dict and is_record(original):
        return Record({key: _mark_records(getattr(original, str(key), None), item) for key, item in dumped.items()})
    if type(dumped) is dict and isinstance(original, dict):
        return {key: _mark_records(original.get(key), item) for key, item in dumped.items()}
    if type(dumped) in (list, tuple) and isinstance(original, (list, tuple)) and len(original) == len(dumped):
        items = map(_mark_records, original, dumped)
        return Row.of(original._fields, items) if hasattr(original, "_fields") else type(dumped)(items)
    return dumped
