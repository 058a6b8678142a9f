"""Where the host's modules come from: which installed distribution, at which version, and whether from an index."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .import_names import NAMESPACES, known_distribution


@dataclass(frozen=True)
class Package:
    """A distribution that a tool needs."""

    name: str  # empty if no distribution is known to provide the module
    module: str = ""  # what the tool imports from it
    version: str | None = None  # the host's, if the host has the distribution
    is_private: bool = False  # The host did not get it from an index, where its name may be a stranger's.
    private_dependencies: tuple[Package, ...] = ()

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}" if self.version else self.name


def index_name(module: str) -> str:
    """The name by which an index may be asked for the module. It is empty if there could only be a guess."""
    if known := known_distribution(module):
        return known
    as_written = "" if "." in module or module in NAMESPACES else module
    if as_written and any(importlib.metadata.distributions(name=as_written)):
        return as_written
    owner = _distribution_of(module)
    if owner is None:
        return as_written
    return "" if _is_private(owner) else owner.name


def package_of(module: str) -> Package:
    """The host's distribution that provides a module, or else the one that `index_name` gives."""
    distribution = _distribution_of(module)
    if distribution is None:
        return Package(canonicalize_name(index_name(module)), module, is_private=is_on_host(module))
    name, private = canonicalize_name(distribution.name), _private_dependencies(distribution)
    return Package(name, _importable_part(module), distribution.version, _is_private(distribution), private)


def is_library(module: str) -> bool:
    """Whether the module comes from Python or an installed package, or at least not from the caller's own files."""
    if top_level(module) in sys.stdlib_module_names or top_level(module) == "smolagents":
        return True
    try:
        spec = _find_spec(module) or importlib.util.find_spec(top_level(module))
    except (ImportError, ValueError):  # This is `__main__`, or a module that was made at run time.
        return False
    if spec is None:
        return True
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    if any("site-packages" in place.parts or any(map(place.is_relative_to, sites)) for place in places):
        return True
    return _distribution_of(module) is not None  # as after `pip install --target`


def is_on_host(module: str) -> bool:
    try:
        return _find_spec(module) is not None
    except (ImportError, ValueError):
        return module in sys.modules


def is_namespace(module: str) -> bool:
    """Whether the package has no code of its own, and is shared between distributions."""
    if module in NAMESPACES:
        return True
    try:
        spec = _find_spec(module)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.name == module and not spec.origin


def top_level(module: str) -> str:
    return module.partition(".")[0]


def _find_spec(module: str) -> ModuleSpec | None:
    """The spec of the outermost part that is more than a namespace. Finding it runs no code of the package."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        spec = importlib.util.find_spec(".".join(parts[:length]))
        if spec is None or spec.origin:
            break
    return spec


def _importable_part(module: str) -> str:
    spec = _find_spec(module)
    return spec.name if spec else module


def _distribution_of(module: str) -> Distribution | None:
    try:
        spec = _find_spec(module)
    except (ImportError, ValueError):  # This is `__main__`, or a module that was made at run time.
        return None
    if spec is None or not spec.origin or not spec.has_location:
        return None
    file = Path(spec.origin)
    depth = spec.name.count(".") if spec.submodule_search_locations is None else spec.name.count(".") + 1
    return _owner_of(file, file.parents[depth], spec.name, file.parents[depth].stat().st_mtime_ns)


@functools.cache
def _owner_of(file: Path, folder: Path, module: str, _folder_changed: int) -> Distribution | None:
    """The distribution that installed the file. The folder's time is an argument so that an upgrade is noticed."""
    line_start = f"\n{file.relative_to(folder).as_posix()},"
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        if record := distribution.read_text("RECORD"):
            if line_start in f"\n{record}":
                return distribution
        # A system's package manager may leave no list of files.
        elif (
            folder.name.endswith("-packages") and module in (distribution.read_text("top_level.txt") or "").split()
        ):
            return distribution
    return None


def _is_private(distribution: Distribution) -> bool:
    """Whether it was installed from a path or a URL. conda's packages say so of the folder they were built in."""
    installer = (distribution.read_text("INSTALLER") or "").strip()
    return distribution.read_text("direct_url.json") is not None and installer != "conda"


@functools.cache
def _private_dependencies(distribution: Distribution) -> tuple[Package, ...]:
    private = filter(_is_private, _dependencies_of(distribution))
    return tuple(Package(canonicalize_name(each.name), version=each.version, is_private=True) for each in private)


def _dependencies_of(root: Distribution) -> Iterator[Distribution]:
    """The installed distributions that installing this one would bring in too."""
    seen, pending = set(), [(root, "")]
    while pending:
        distribution, extra = pending.pop()
        for text in distribution.requires or ():
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                continue
            if requirement in seen or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
                continue
            seen.add(requirement)
            if dependency := next(iter(importlib.metadata.distributions(name=requirement.name)), None):
                pending += [(dependency, each) for each in ("", *requirement.extras)]
                yield dependency
