"""Imports an installed project's modules from the project's own folder. A .pth file calls `follow`."""

import os
import sys


class ProjectFinder:
    """`sources` has the file of each outermost module. `built` names those below that only the build has made."""

    def __init__(self, sources: dict[str, str], built: list[str]) -> None:
        self._sources = sources
        self._built = built

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name in self._sources:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, self._sources[name])
        if name in self._built:
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [os.path.join(entry, *name.split(".")[:-1]) for entry in sys.path])
        return None


def follow(project: str, sources: dict[str, str], built: list[str]) -> None:
    """Where this sandbox cannot read the project, the installed copy serves."""
    _, _, files = next(os.walk(project), ("", [], []))  # It may exist only as the parent of what is mounted.
    if files:
        sys.meta_path.insert(0, ProjectFinder(sources, built))  # type: ignore[arg-type]
