"""The kernel's Python environment."""

from __future__ import annotations

import importlib
import os
import re
import shlex
import shutil
import site
import sys
import venv
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .projects import origin_folder

SHARED_PACKAGES = "SMOLAGENTS_BRIQ_PACKAGES"  # This variable names the read-only packages that the host installs.
BASE_SITES = "SMOLAGENTS_BRIQ_SITES"  # The local backend lists the folders of the base's packages in this variable.
_OUR_TOOLS = ("cloudpickle", "ipykernel", "jupyter-client", "pip", "setuptools", "uv")
RUNNER = (str(Path(__file__).parent.with_name("__main__.py")), "install.runner")
_PIP_SCRIPT = f'#!/bin/sh\nexec "$(dirname "$0")/python" {shlex.join(RUNNER)} pip "$@"\n'
# Under Landlock an editable install's folder exists and cannot be listed. pip fails on such an import path.
_DROP_UNREADABLE = (
    "import os, sys; sys.path[:] = [p for p in sys.path if not os.path.isdir(p) or any(os.walk(p))]\n"
)


class _Builder(venv.EnvBuilder):
    """Builds on the interpreter's real path. From a link's folder, a relocated build cannot find its library."""

    def ensure_directories(self, env_dir: Any) -> Any:
        context = super().ensure_directories(env_dir)
        context.executable = os.path.realpath(context.executable)
        context.python_dir = os.path.dirname(context.executable)
        return context


class Environment:
    """A private virtual environment that also sees the base interpreter's packages.

    Whatever is installed, by us or by the code, lands in it, and the base is never changed. The packages that
    the host installs from outside, if it does, come between the two.
    """

    def __init__(self, state: Path) -> None:
        self.state = state
        self.root = state / "python"
        self._shared = [Path(os.environ[SHARED_PACKAGES])] if SHARED_PACKAGES in os.environ else []
        self.python = str(self.root / "bin" / "python")
        self._conflicts = self.root / "conflicts.txt"
        self._linked: list[str] = []  # which versions of the shared packages `_links` leads into
        self._links: list[Path] = []
        if not (self.root / "bin" / "pip").exists():
            self._create()
        _add_to_import_path(_base_sites())

    @property
    def site(self) -> Path:
        return next(self.root.glob("lib/*/site-packages"))

    @property
    def variables(self) -> dict[str, str]:
        return {
            "MPLBACKEND": "module://briq_figures",
            **os.environ,
            "PATH": f"{self.root / 'bin'}:{os.environ.get('PATH', os.defpath)}",
            "VIRTUAL_ENV": str(self.root),
            "PYTHONUNBUFFERED": "1",
        }

    def missing(self, needs: list[list[str]]) -> list[str]:
        """The requirement, if it has one, of each `[module, requirement]` of which neither is present."""
        return [
            requirement
            for module, requirement in needs
            if requirement and not ((module and self.has_module(module)) or self.satisfies(requirement))
        ]

    def has_module(self, name: str) -> bool:
        """Whether there is a file or a folder for each part of the name. Nothing is imported."""
        importlib.invalidate_caches()
        folders = self._path()
        for part in name.split("."):
            spec = PathFinder.find_spec(part, folders)
            if spec is None:
                return False
            folders = list(spec.submodule_search_locations or ())
        return True

    def versions(self) -> dict[str, str]:
        from importlib.metadata import distributions

        shadowed_first = reversed(list(distributions(path=self._path())))
        return {str(each.name).lower(): each.version for each in shadowed_first if each.name}

    def satisfies(self, requirement: str) -> bool:
        """Whether the requirement is known to be met. A URL, a path or an extra is left for pip to judge."""
        parsed, present = self._find(requirement)
        if present is None or parsed.extras or _hidden_source(present):
            return False
        return bool(parsed.specifier.contains(present.version, prereleases=True))

    def has_distribution(self, name: str) -> bool:
        return self._find(name)[1] is not None

    def hidden_source(self, requirement: str) -> str | None:
        """If this is installed as editable, from a folder that we cannot read, that folder."""
        _, present = self._find(requirement)
        return _hidden_source(present) if present else None

    def version_of(self, requirement: str) -> str | None:
        _, present = self._find(requirement)
        return present and present.version  # type: ignore[no-any-return]

    def describe_packages(self, needs: dict[str, list[str]]) -> dict[str, Any]:
        """For a snapshot's manifest: the packages that the host has asked for, and those that the code has added.

        One that came from a folder or a URL gets no pin, which would fetch a stranger's package of the same name.
        """
        found = {spec: present for spec, (_, wanted) in needs.items() if (present := self._find(wanted)[1])}
        added = self._added()
        pins = {
            each: f"{each.name}=={each.version}"
            for each in (*found.values(), *added)
            if each.read_text("direct_url.json") is None
        }
        return {
            "packages": needs,
            "pins": {spec: pins[each] for spec, each in found.items() if each in pins},
            "additions": [pins[each] for each in added if each in pins],
            "versions": {each.name: each.version for each in (*found.values(), *added)},
        }

    def _added(self) -> list[Any]:
        """What was installed here by name, but for our own tools. uv marks as such what those need, too."""
        from importlib.metadata import distributions

        installed = list(distributions(path=[str(self.site)]))
        needed = {_plain_name(line) for each in installed for line in each.requires or () if "extra" not in line}
        return [
            each
            for each in installed
            if each.read_text("REQUESTED") is not None
            and _plain_name(each.name) not in _OUR_TOOLS
            and not (_plain_name(each.name) in needed and (each.read_text("INSTALLER") or "").strip() == "uv")
        ]

    def changed_at(self) -> int:
        """When a package was last installed or removed, by us or by the code."""
        return max(folder.stat().st_mtime_ns for folder in self._sites() if folder.exists())

    def link_shared(self) -> None:
        """Give the shared packages' scripts and data files the places that pip would have given them here."""
        versions = [os.readlink(root) for root in self._shared if root.is_symlink()]
        if versions == self._linked:
            return
        self._linked = versions
        while self._links:
            if (link := self._links.pop()).is_symlink():
                link.unlink()
        for root in self._shared:
            for folder, folders, files in os.walk(root):
                folders[:] = set(folders) - {"site-packages"}
                for path in (Path(folder, name) for name in files):
                    link = self.root / path.relative_to(root)
                    with suppress(FileExistsError, NotADirectoryError):  # What was installed here comes first.
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(path)
                        self._links.append(link)

    def note_conflicts(self, text: str) -> None:
        """Keep pip's words on the requirements that it broke. As a file, they come with shared packages too."""
        text = f"{self.take_conflicts()}\n{text}"
        self._conflicts.write_text(text.strip(), "utf-8")

    def take_conflicts(self) -> str:
        if not self._conflicts.is_file():
            return ""
        text = self._conflicts.read_text("utf-8", "replace")
        self._conflicts.unlink()
        return text

    def lend_to_supervisor(self) -> None:
        """Let the supervisor import the pyzmq that set-up installed, before any code has run."""
        if "zmq" not in sys.modules:
            sys.path[:0] = [str(folder) for folder in self._sites() if any(folder.glob("*.dist-info"))]

    def _find(self, requirement: str) -> tuple[Any, Any]:
        """The parsed requirement, and the distribution of that name. Either may be None."""
        from importlib.metadata import distributions

        try:
            parsed = _parse_requirement(requirement)
        except (ImportError, ValueError):  # Neither packaging nor pip is installed yet, or this is a path.
            return None, None
        if parsed.url:
            return parsed, None
        return parsed, next(iter(distributions(name=parsed.name, path=self._path())), None)

    def _path(self) -> list[str]:
        return [*map(str, self._sites()), *sys.path]

    def _sites(self) -> list[Path]:
        own = self.site
        return [own, *(root / own.relative_to(self.root) for root in self._shared)]

    def _create(self) -> None:
        _Builder(symlinks=True).create(self.root)
        bases = [*map(str, self._sites()[1:]), *_base_sites()]
        lines = [f"import site; site.addsitedir({base!a})\n" for base in bases]
        (self.site / "base.pth").write_text("".join(lines) + _DROP_UNREADABLE)
        # The Matplotlib backend goes in site-packages so that the code's child processes can import it too.
        shutil.copyfile(Path(__file__).with_name("figures.py"), self.site / "briq_figures.py")
        shutil.copyfile(Path(__file__).with_name("project_finder.py"), self.site / "briq_projects.py")
        # A process that multiprocessing spawns imports our package by this name.
        (self.site / "_briq.py").write_text(f"__path__ = [{str(Path(__file__).parents[2])!a}]\n")
        if Path(sys.prefix, "pip.conf").exists():
            shutil.copy(Path(sys.prefix, "pip.conf"), self.root)
        pip = self.root / "bin" / "pip"
        pip.write_text(_PIP_SCRIPT)
        pip.chmod(0o755)


def _base_sites() -> list[str]:
    if BASE_SITES in os.environ:
        return os.environ[BASE_SITES].split(os.pathsep)
    if site.ENABLE_USER_SITE:
        return [site.getusersitepackages(), *site.getsitepackages()]
    return site.getsitepackages()


def _add_to_import_path(sites: list[str]) -> None:
    """As in the kernel, they come in this order, and before the folders that their .pth files have added."""
    first = next((index for index, entry in enumerate(sys.path) if entry in sites), len(sys.path))
    sys.path[first:] = dict.fromkeys([*sites, *sys.path[first:]])


def _hidden_source(distribution: Any) -> str | None:
    folder = origin_folder(distribution, is_editable=True)
    if folder is None:
        return None
    _, _, files = next(os.walk(folder), ("", [], []))  # It may exist only as the parent of what is mounted.
    return None if files else str(folder)


def _plain_name(requirement: str) -> str:
    """The name that a requirement starts with, as the index would spell it."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _parse_requirement(requirement: str) -> Any:
    try:
        module = importlib.import_module("packaging.requirements")
    except ImportError:
        module = importlib.import_module("pip._vendor.packaging.requirements")
    return module.Requirement(requirement)
