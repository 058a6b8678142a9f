"""What it takes to replace files safely: a draft to build the new ones in, and care for what the old ones leave."""

from __future__ import annotations

import os
import re
import shutil
import stat
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DRAFT = re.compile(r"\.transfer-[0-9a-f]{32}")


@contextmanager
def draft_in(place: Path) -> Iterator[Path]:
    """A private folder, which is removed at the end. If its process is killed, the next draft there removes it."""
    for left in place.glob(".transfer-*"):
        with _locked(left, waits=False) as is_abandoned:
            if is_abandoned and _DRAFT.fullmatch(left.name):
                shutil.rmtree(left, ignore_errors=True)
    while True:
        draft = place / f".transfer-{os.urandom(16).hex()}"
        draft.mkdir(0o700)
        with _locked(draft, waits=True):
            if draft.exists():  # Before it was locked, another process may have taken it for an abandoned one.
                try:
                    yield draft
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
                return


def keep_permissions(old: Path, new: Path, stays_executable: bool) -> None:
    """Give a file the permissions of the one that it replaces, so that a private file stays private."""
    if all(path.is_file() and not path.is_symlink() for path in (old, new)):
        mode = old.stat().st_mode & 0o777
        if new.stat().st_mode & stat.S_IXUSR:
            mode |= (mode & 0o444) >> 2  # Whoever may read it may run it.
        elif not stays_executable:
            mode &= 0o666
        new.chmod(mode)


def bytecode_of(folder: Path, names: Container[str]) -> list[Path]:
    """What Python and pytest have cached for these files of a folder.

    They know a source only by its size and the second in which it changed, so they can miss that it was replaced.
    """
    cache = folder / "__pycache__"
    if not is_folder(cache):
        return []
    return [path for path in cache.glob("*.pyc") if f"{path.name.partition('.')[0]}.py" in names and path.is_file()]


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


@contextmanager
def _locked(folder: Path, waits: bool) -> Iterator[bool]:
    """Whether a lock is now held that ends with the process. Windows and some network disks have none."""
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            with suppress(ImportError, OSError):
                import fcntl

                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                is_locked = True
        yield is_locked
