"""Keeps what an action patches in the standard library from reaching our own code."""

from __future__ import annotations

import builtins
import sys
from types import ModuleType

_OUR_PACKAGE = __name__.partition(".")[0]
_SHARED = ("sys", "builtins")  # we use these to change what the action sees


def shield_own_modules() -> None:
    """Give each module of ours its own copy of the built-ins, and of the standard modules that it has imported.

    After `json.dumps = ...` or `time.monotonic = ...` in an action, our code still calls the original. The copies
    are shallow, so classes are shared, and `isinstance` works as ever.
    """
    built_ins = {name: value for name, value in vars(builtins).items() if not name.startswith("_")}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == _OUR_PACKAGE:
            names = vars(module)
            copies = {name: _copy(value) for name, value in names.items() if _is_standard_module(value)}
            names.update(built_ins | names | copies)


def _is_standard_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    return value.__name__ in sys.stdlib_module_names and value.__name__ not in _SHARED


def _copy(module: ModuleType) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    return copy
