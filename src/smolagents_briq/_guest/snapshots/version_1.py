"""Loading the variables of a version 1 snapshot, which cloudpickle wrote."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import FunctionType
from typing import Any

from . import rebuilders

_REBUILDERS = "_briq._guest.kernel.snapshots.rebuilders"
_work = Path()


def convert(record: dict[str, Any], work: str) -> dict[str, Any]:
    """The first record, as version 2 would have it."""
    global _work
    _work = Path(work)
    changes = []
    for module, function, state in zip(
        ("random", "numpy.random"), ("setstate", "set_state"), record["random"] or (), strict=False
    ):
        if state:
            change = functools.partial(rebuilders.apply_setting, module, function, (state,), {})
            changes.append((None, f"{module}.seed", change))
    return {
        "python": rebuilders.PYTHON,
        "modules": {},
        "order": [],
        "has_settings": False,
        "changes": changes,
        "actions": record["actions"],
        "clues": {"seeded": {"seed"}} if record["random"] else {},
        "removed_path": [],
        "removed_environment": [],
        "folder": _local(record["folder"]),
        "path": [(index, _local(entry)) for index, entry in record["path"]],
        "environment": {name: [value] for name, value in record["environment"].items()},
    }


def _local(portable: list[str]) -> str:
    return portable[0] if len(portable) == 1 else str(_work / portable[1])


def find_class(module: str, name: str) -> Any:
    if module == _REBUILDERS:
        return _FUNCTIONS[name]
    if module.startswith("cloudpickle") and name == "_class_setstate":
        return _set_class_state
    found = rebuilders.lookup(module, name)
    return _postpone_finalizers(found) if isinstance(found, type) else found


def _set_class_state(kind: type, state: Any) -> type:
    return _postpone_finalizers(rebuilders.lookup("cloudpickle.cloudpickle", "_class_setstate")(kind, state))


def _postpone_finalizers(kind: type) -> type:
    for each in kind.__mro__:
        if type(finalizer := vars(each).get("__del__")) is FunctionType:
            type.__delattr__(each, "__del__")
            rebuilders.finalizers.append(functools.partial(rebuilders.assign, each, {"__del__": finalizer}))
    return kind


def _set_registry(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def _set_enum_state(kind: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_class_state, class_state, members = state
    set_class_state(kind, class_state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(rebuilders, name) for name in ("ToolReference", "module", "code", "cell")},
    "function": lambda code, module, closure: rebuilders.function(
        code, vars(importlib.import_module(module)), closure
    ),
    "cached_function": lambda wrapped, parameters: functools.lru_cache(**parameters)(wrapped),
    "exception": lambda kind, arguments: kind.__new__(kind, *arguments),
    "path_in_work": lambda relative: _work / relative,
    "set_attributes": rebuilders.assign,
    "set_registry": _set_registry,
    "set_enum_state": _set_enum_state,
}
