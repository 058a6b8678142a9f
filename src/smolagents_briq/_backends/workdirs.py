"""The host folders that this process has let sandboxes write to, and how the host stays safe in them.

The code can leave a link in such a folder, and while it runs, it can swap one in between any check and the use
that follows. So the host follows no link out of a workdir, and writes nothing in one whose sandbox is running.
The record is the process's, since one executor can be given a path in the workdir of another.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_MAX_LINKS = 40

_ever_lent: set[Path] = set()
_in_use: dict[str, Path] = {}  # by the sandbox's label


def lend(workdir: str, label: str) -> None:
    _ever_lent.add(Path(workdir))
    _in_use[label] = Path(workdir)


def take_back(label: str) -> None:
    _in_use.pop(label, None)


def in_use() -> dict[str, Path]:
    return _in_use.copy()


def resolve(path: str | os.PathLike[str]) -> Path:
    """The real path. Raises `ValueError` if a link in a workdir has led it out of there."""
    real = Path(os.path.realpath(path))
    # The question is not whether a step is a link, since it may have stopped being one by now.
    if real != Path(os.path.abspath(path)):
        for workdir in _ever_lent.copy():
            if not real.is_relative_to(workdir) and passes_through(path, workdir):
                raise ValueError(
                    f"{os.fspath(path)!r} leads out of the workdir {workdir} through a symbolic link, which the "
                    "code could have made. Remove the link, or if it is yours, give the real path."
                )
    return real


def open_resolved(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a real path for reading. If the code has put a link on the way to it since, that is an `OSError`."""
    text = os.fspath(path)
    workdirs = [folder for folder in in_use().values() if text.startswith(f"{folder}/")]
    if not workdirs:
        return open(path, "rb")
    from .._guest.supervisor.files import open_file  # POSIX only

    return open_file(min(workdirs), Path(path))  # the outermost, whose own name no code can change


def passes_through(path: str | os.PathLike[str], workdir: str | Path) -> bool:
    """Whether any step on the way to the path is a name that the code controls."""
    return any(step.parent.is_relative_to(workdir) for step in _steps(path))


def follows_link_in(path: str | os.PathLike[str], workdir: str) -> bool:
    """Whether the way to the path goes through a link that the code could have made."""
    return any(step.parent.is_relative_to(workdir) and step.is_symlink() for step in _steps(path))


def _steps(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Each name that is looked up to resolve the path, in its real folder."""
    current, names, links = Path("/"), list(Path(path).absolute().parts), 0
    while names and links < _MAX_LINKS:
        name = names.pop(0)
        if name == "..":
            current = current.parent
            continue
        step = current / name
        yield step
        if step.is_symlink():
            names[:0] = step.readlink().parts
            links += 1
        else:
            current = step
