"""Import hooks that keep libraries from taking an action for a notebook."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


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


def install() -> None:
    sys.meta_path[:0] = [HiddenPackage("ipykernel"), PlotlyFinder()]
