"""Lets multiprocessing's `spawn` and `forkserver` find what the actions have defined.

A spawned child normally gets a script's definitions by running the script again, which an action must never do.
But it is first sent the pickled name of the main module, and ours brings a copy of the variables with it.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import IO, Any


def main_spec(save: Callable[[IO[bytes]], object], work: Path) -> ModuleSpec:
    """The `__spec__` for the actions' namespace."""

    class Name(str):
        """The name `__main__`, which takes the variables along when it is pickled."""

        def __reduce__(self) -> tuple[Any, ...]:
            save(variables := io.BytesIO())
            return become_main, (variables.getvalue(), sys.path)

    return ModuleSpec(Name("__main__"), None, origin=str(work / "action.py"))


def become_main(variables: bytes, path: list[str]) -> str:
    """In the child, load the variables. multiprocessing runs nothing for the name that this returns."""
    from ..snapshots import loading

    sys.path = path
    loading.load(io.BytesIO(variables), vars(sys.modules["__main__"]), (), None, [])
    return "__main__"
