"""Checking the host folders that the user hands to a sandbox."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from ..._errors import SetupError
from ..workdirs import passes_through

Folder = str | os.PathLike[str]


def check_folders(workdir: Folder | None, mounts: Mapping[str, Folder] | None) -> tuple[str | None, dict[str, str]]:
    """Both with real paths, so that no later change of a link or of the current folder redirects them."""
    if mounts is not None and not isinstance(mounts, Mapping):
        raise TypeError(f"mounts must map names to folders, as in {{'data': '/srv/data'}}, not be {mounts!r}")
    real_workdir = None if workdir is None else _check_folder("workdir", workdir)
    real_mounts = {}
    for name, folder in (mounts or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"A mount's name must be a str, not {name!r}")
        if name in ("", ".", "..") or "/" in name or "\0" in name or len(os.fsencode(name)) > 255:
            raise ValueError(f"A mount's name must be that of one file, with no '/', not {name!r}")
        real_mounts[name] = _check_folder(f"mounts[{name!r}]", folder)
        if real_workdir and (real_mounts[name] == real_workdir or passes_through(folder, real_workdir)):
            raise ValueError(
                f"mounts[{name!r}] is reached through the workdir, where the code can write to it or put a link "
                "in its place. Keep it outside the workdir."
            )
    return real_workdir, real_mounts


def confirm_unchanged(folder: str) -> None:
    if os.path.realpath(folder) != folder or not os.path.isdir(folder):
        raise SetupError(f"{folder} has been removed, or replaced by a link, since the LocalBackend was made.")


def warn_if_git_is_outside(workdir: str) -> None:
    """A worktree's or a submodule's `.git` is a file that names its repository, which the sandbox cannot see."""
    link = Path(workdir, ".git")
    if link.is_file() and os.access(link, os.R_OK):
        with link.open("rb") as file:
            target = os.fsdecode(file.read(4096)).removeprefix("gitdir: ").strip()
        if not Path(os.path.normpath(link.parent / target)).is_relative_to(workdir):
            warnings.warn(
                f"git will not work in the workdir {workdir}, a worktree or a submodule whose repository is "
                "outside the sandbox. Use a clone, or upload the folder with gitignore=True.",
                stacklevel=1,
            )


def _check_folder(argument: str, folder: object) -> str:
    if not isinstance(folder, str | os.PathLike) or not isinstance(path := os.fspath(folder), str):
        raise TypeError(f"{argument} must be a str or a Path, not {folder!r}")
    if not os.path.isdir(path):
        raise ValueError(f"{argument} must be a folder that exists, and {path!r} is not one")
    real = os.path.realpath(path)
    if real == "/" or Path(real).is_relative_to("/proc"):
        raise ValueError(f"{argument} would give the code the whole machine. Name a narrower folder.")
    return real
