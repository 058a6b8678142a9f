"""Requirements that name a wheel, an archive or a project folder on the host."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...protocol import ARCHIVE_SUFFIXES, PackagesUnavailable
from ...workdirs import follows_link_in

_REQUIREMENT = re.compile(
    r"(?:[\w.-]+\s*(?P<leading_extras>\[[^\]]*\])?\s*@\s*(?=file:))?(?P<place>.+?)(?P<extras>\[[\w\s,.-]*\])?"
)
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_CACHES = {"__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", "node_modules"}
_SECRET_FILES = (".env", ".env.*", ".envrc", ".netrc", ".pypirc", ".git/config")


@dataclass(frozen=True)
class Source:
    """A file or a project to install. The installer gets a copy, since a build writes among the sources."""

    path: Path
    extras: str

    def fingerprint(self, max_bytes: int) -> list[object]:
        """A value that changes when any file does. Raises `PackagesUnavailable` if this is not fit to be copied."""
        if self.path.is_dir() and not any((self.path / name).exists() for name in _PROJECT_FILES):
            raise PackagesUnavailable(f"{self.path} is not a project: it has no {' or '.join(_PROJECT_FILES)}.")
        fingerprint: list[object] = [self.extras]
        size = 0
        for file in _files(self.path) if self.path.is_dir() else [self.path.resolve()]:
            stat = file.lstat()
            size += stat.st_size
            if size > max_bytes:
                raise PackagesUnavailable(
                    f"{self.path} is over the limit of {max_bytes:,} bytes. Raise Limits.transfer_bytes, or name "
                    "a smaller wheel that you have built."
                )
            if not file.is_relative_to(self.path / ".git"):  # Even `git status` rewrites files in there.
                fingerprint.append([str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        return fingerprint

    def copy_into(self, folder: Path) -> Path:
        folder.mkdir()
        copy = folder / self.path.name
        if self.path.is_dir():
            shutil.copytree(self.path, copy, symlinks=True, ignore=_left_out)
        else:
            shutil.copyfile(self.path, copy)
        return copy


def check_against_workdir(path: Path, workdir: str, may_code_run: bool) -> None:
    """Raise `PackagesUnavailable` if the code could choose what the installer gets when it is given this path."""
    if follows_link_in(path, workdir):
        raise PackagesUnavailable(
            f"{path} is reached by a link in the workdir, which the code could have made. Name the real path."
        )
    real = path.resolve()
    if may_code_run and (real.is_relative_to(workdir) or Path(workdir).is_relative_to(real)):
        raise PackagesUnavailable(
            f"{path} shares files with the workdir, where the code could change them as they are read. "
            "Name the package in additional_imports, which is installed before any code runs."
        )


def parse_source(requirement: str) -> Source | None:
    """The source that the requirement names, whether or not it exists. None for a name or a remote URL."""
    match = _REQUIREMENT.fullmatch(requirement)
    if not match:
        return None
    place = match["place"]
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    elif "://" in place or not ("/" in place or place in (".", "..") or place.endswith(ARCHIVE_SUFFIXES)):
        return None
    return Source(
        Path(os.path.abspath(os.path.expanduser(place))), match["leading_extras"] or match["extras"] or ""
    )


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _is_left_out(path):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files(path)
        else:
            yield path


def _left_out(folder: str, names: list[str]) -> set[str]:
    return {name for name in names if _is_left_out(Path(folder, name))}


def _is_left_out(path: Path) -> bool:
    """Whether this is no part of a build, and is either large or a usual place for secrets."""
    if path.name in _CACHES or any(map(path.match, _SECRET_FILES)):
        return True
    if path.is_dir():
        return (path / "pyvenv.cfg").exists() or (path / "CACHEDIR.TAG").exists()
    return not (path.is_file() or path.is_symlink())
