"""Import hooks, which keep the code's files out of our imports, and libraries from seeing a notebook."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_thread = threading.local()


@contextmanager
def own_imports() -> Iterator[None]:
    """Keep a file of the code's, such as `email.py`, from standing in for a module that we import in this block.

    It acts on this thread alone, since the code's other threads may be importing their own files meanwhile.
    """
    was_ours, _thread.is_ours = getattr(_thread, "is_ours", False), True
    try:
        yield
    finally:
        _thread.is_ours = was_ours


class OwnFinder:
    """Stands before `PathFinder`. Within `own_imports`, it searches the import path without the working folder."""

    def __init__(self, work: str) -> None:
        self._hidden = [work, "", "."]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path is not None or not getattr(_thread, "is_ours", False):
            return None
        spec = PathFinder.find_spec(name, [entry for entry in sys.path if entry not in self._hidden])
        if spec is None and PathFinder.find_spec(name):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec


class HiddenPackage:
    """Takes a package out of `sys.modules`, where libraries look for it, until the code itself imports it."""

    def __init__(self, package: str) -> None:
        names = [name for name in sys.modules if name.partition(".")[0] == package]
        self._modules = {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules.pop(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has run already."""


class PlotlyFinder:
    """Has `PlotlyLoader` load the module that chooses plotly's renderer."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "plotly.io._renderers" or os.environ.get("PLOTLY_RENDERER"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = PlotlyLoader(name, spec.loader.path)
        return spec


class PlotlyLoader(SourceFileLoader):
    """Gives plotly a renderer that needs neither a notebook nor a browser, which its own setting cannot name."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)

        class Renderer(module.ExternalRenderer):  # type: ignore[name-defined, misc]
            """Says how to save the figure, in place of showing it."""

            def render(self, figure: Any) -> None:
                print("[The figure is not shown: there is no display. Save it with fig.write_html('chart.html').]")

        module.renderers["sandbox"] = Renderer()
        module.renderers.default = "sandbox"


def install(work: str) -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), OwnFinder(work))
    sys.meta_path[:0] = [HiddenPackage("ipykernel"), PlotlyFinder()]
