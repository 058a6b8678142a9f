"""The modules of `LocalBackend(preload=[...])`, which are imported before any code runs."""

from __future__ import annotations

import importlib
import os
import sys

from ..._wire.messages import PRELOAD


def import_all() -> None:
    """Exits, with a message that names the module, if one cannot be imported."""
    main = vars(sys.modules["__main__"])
    main["__file__"] = os.path.abspath("action.py")  # Without one, libraries such as DuckDB expect a person.
    for name in os.environ.get(PRELOAD, "").split():
        try:
            importlib.import_module(name)
        except BaseException as error:
            sys.exit(
                f"{name} is in preload, and importing it raised {type(error).__name__}: {error}\n"
                "Install it for the sandbox's Python, list it in additional_imports, or take it out of preload."
            )
    del main["__file__"]
