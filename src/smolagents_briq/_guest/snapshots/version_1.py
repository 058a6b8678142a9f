"""Loading the variables of a version 1 snapshot, which cloudpickle wrote.

It has only the names of the project's modules, so these are imported again. Their top level may then write no file
and start no program, since it has done so once already, and the code's work has been added since.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from . import rebuilders
from .clues import find_clues
from .modules import is_project_folder

_REBUILDERS = "_briq._guest.kernel.snapshots.rebuilders"
_HARMFUL = {
    *("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.utime", "shutil.rmtree"),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "subprocess.Popen", "sqlite3.connect"),
}
_work = Path()


def convert(record: dict[str, Any], work: str) -> dict[str, Any]:
    """The first record, as version 2 would have it."""
    global _work
    _work = Path(work)
    find_clues("seed(" if record["random"] else "", clues := {})  # type: ignore[var-annotated]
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
        "clues": clues,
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


@contextmanager
def guarded(folders: list[str]) -> Iterator[None]:
    """What a project's module writes with `open` goes nowhere. Any other change fails, and the module is named."""
    plain_open, watched = builtins.open, list(folders)
    diverted: list[tuple[Any, Any]] = []

    def is_importing() -> bool:
        frame: FrameType | None = sys._getframe() if watched else None
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is not None and is_project_folder(os.path.dirname(frame.f_code.co_filename), watched)

    def diverting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode or isinstance(file, int) or not is_importing():
            return plain_open(file, mode, *args, **kwargs)
        diverted.append((os.path.abspath(file), plain_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)))
        return diverted[-1][1]

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if watched and (event in _HARMFUL or event == "open") and _is_harmful(event, arguments) and is_importing():
            raise PermissionError(f"importing its module again would change files ({event}). Import it yourself")

    sys.addaudithook(audit)  # It cannot be removed, and does nothing once `watched` is empty.
    builtins.open = io.open = diverting_open
    try:
        yield
    finally:
        builtins.open = io.open = plain_open
        watched.clear()
        for path, file in diverted:
            _reconnect(path, file)


def _is_harmful(event: str, arguments: tuple[Any, ...]) -> bool:
    if arguments[:1] in ((os.devnull,), (":memory:",)):
        return False
    return event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int))


def _reconnect(path: str, file: Any) -> None:
    """If the module has kept the file open, what it writes from now on is added to the real one."""
    if not file.closed and os.path.isdir(os.path.dirname(path)):
        file.flush()
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(descriptor, file.fileno(), inheritable=False)
        os.close(descriptor)
