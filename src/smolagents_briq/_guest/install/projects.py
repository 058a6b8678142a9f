"""Making a project that was installed from a folder follow the edits there, as `pip install -e` does.

pip's own editable install would lead to the folder that it built from, which may be a copy that is gone by then.
So pip installs the project as usual, and we find the files that its modules were copied from.
"""

from __future__ import annotations

import filecmp
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

_MAX_DEPTH = 3  # as in src/namespace/package
_NOT_SOURCES = ("build", "node_modules", "__pycache__")


def origin_folder(distribution: Any, is_editable: bool) -> Path | None:
    """The folder that the distribution was installed from, if it was, and in that way."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "dir_info" not in origin or origin["dir_info"].get("editable", False) != is_editable:
        return None
    return Path(unquote(urlsplit(origin["url"]).path))


def follow_projects(site: Path, originals: Mapping[str, str]) -> None:
    """Give each project in the site a .pth file. `originals` has the real folder of each that was a copy."""
    from importlib.metadata import distributions

    for distribution in distributions(path=[str(site)]):
        folder = origin_folder(distribution, is_editable=False)
        files = [Path(file) for file in distribution.files or ()]
        record = next((file for file in files if file.match("*.dist-info/RECORD")), None)
        if not (folder and record):
            continue
        hook = site / f"{record.parent.stem}-project.pth"
        if not hook.exists():
            original = Path(originals.get(str(folder), folder))
            arguments = (str(original), *_trace(site, files, folder, original))
            hook.write_text(f"import briq_projects; briq_projects.follow{arguments!a}\n")
            with open(site / record, "a") as file:  # so that pip removes it with the project
                file.write(f"{hook.name},,\n")


def _trace(site: Path, files: list[Path], folder: Path, original: Path) -> tuple[dict[str, str], list[str]]:
    """The source of each outermost module, and the names of the modules below those that have none."""
    modules = [file for file in files if inspect.getmodulename(file) and "__pycache__" not in file.parts]
    packages = {file.parent for file in modules if file.name == "__init__.py"}
    places = list(_folders(folder, _MAX_DEPTH))
    sources, built = {}, []
    for file in modules:
        is_package = file.name == "__init__.py"
        if file.suffix != ".py" or not packages.isdisjoint(file.parents[is_package:]):
            continue
        members = [each for each in modules if each.is_relative_to(file.parent)] if is_package else [file]
        names = [member.relative_to(file.parent) for member in members]
        if place := _likeliest(
            [each for each in places if (each / file.name).is_file()], site / file.parent, names
        ):
            sources[_module_name(file)] = str(original / place.relative_to(folder) / file.name)
            built += [_module_name(file.parent / name) for name in names if not (place / name).exists()]
    return sources, built


def _likeliest(places: list[Path], installed: Path, names: list[Path]) -> Path | None:
    """The place with the most of these files unchanged. Of equals, one of the same name, and then the outermost."""

    def count_copies(place: Path) -> int:
        return len(filecmp.cmpfiles(place, installed, list(map(str, names)), shallow=False)[0])

    best = max(places, key=lambda at: (count_copies(at), at.name == installed.name, -len(at.parts)), default=None)
    return best if best and count_copies(best) else None


def _folders(folder: Path, depth: int) -> Iterator[Path]:
    yield folder
    for path in folder.glob("[!.]*") if depth else ():
        if path.name not in _NOT_SOURCES and path.is_dir():
            yield from _folders(path, depth - 1)


def _module_name(file: Path) -> str:
    return ".".join([*file.parent.parts, str(inspect.getmodulename(file))]).removesuffix(".__init__")
