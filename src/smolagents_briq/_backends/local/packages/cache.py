"""The folder in which installed packages are kept, shared by all of one user's processes.

    entries/KEY        the packages, complete and never changed; or a link to the entry that was enough
    entries/KEY.lock   locked while KEY is being installed
    temporary/NAME     an install under way, or what one sandbox sees

A folder that is in use has a shared `flock`, which the system drops however its process ends.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from ...._guest.trees import remove_tree

_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_NEW_FOLDER_SECONDS = 60  # A new temporary folder is not locked at once.
_LOCK_POLL_INTERVAL = 0.05


class Cache:
    """Keeps entries by key. An entry appears by one rename, so none is ever seen half written. Methods block."""

    def __init__(self) -> None:
        self.root = platformdirs.user_cache_path("smolagents-briq").resolve()
        self._entries = self.root / "entries"
        self._temporary = self.root / "temporary"

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._entries.mkdir(exist_ok=True)
        self._temporary.mkdir(exist_ok=True)
        (self.root / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")

    def find(self, key: str, holder: ExitStack) -> Path | None:
        """The entry, if there is one. It is not pruned until `holder` is closed."""
        path = self._entries / key
        try:
            entry = path.resolve(strict=True)
            holder.enter_context(_locked(entry, fcntl.LOCK_SH))
            os.utime(entry)  # This fails if it was pruned just before we had the lock.
            os.utime(path, follow_symlinks=False)
        except (FileNotFoundError, BlockingIOError):  # There is none, or it is being pruned.
            return None
        return entry

    def add_empty(self, key: str) -> None:
        (self._entries / key).mkdir(exist_ok=True)

    def add(self, key: str, folder: Path) -> Path:
        """Move the folder in. The caller has the key's lock, and has found no entry."""
        path = self._entries / key
        path.unlink(missing_ok=True)  # A link may be left, to an entry that was pruned.
        os.utime(folder)
        return folder.rename(path)

    def add_link(self, key: str, entry_key: str) -> None:
        path = self._entries / key
        path.unlink(missing_ok=True)
        path.symlink_to(entry_key)

    def lock(self, key: str, holder: ExitStack, must_stop: Callable[[], bool]) -> bool:
        """Wait until nobody else is installing this key, and lock it until `holder` is closed. False if stopped."""
        path = self._entries / f"{key}.lock"
        path.touch()
        while True:
            with suppress(BlockingIOError):
                holder.enter_context(_locked(path, fcntl.LOCK_EX))
                return True
            if must_stop():
                return False
            time.sleep(_LOCK_POLL_INTERVAL)

    def temporary_folder(self, holder: ExitStack) -> Path:
        """A folder that is removed when `holder` is closed, or by a later `prune` if this process is killed."""
        folder = Path(tempfile.mkdtemp(dir=self._temporary))
        holder.enter_context(_locked(folder, fcntl.LOCK_SH))
        holder.callback(remove_tree, folder)
        return folder

    def prune(self) -> None:
        """Remove what killed processes have left, and the entries that nobody has used for a month."""
        for parent, age in ((self._entries, _MAX_UNUSED_SECONDS), (self._temporary, _NEW_FOLDER_SECONDS)):
            for path in parent.iterdir():
                with suppress(OSError):  # It is in use, or another process has removed it.
                    if time.time() - path.lstat().st_mtime > age:
                        self._remove(path)

    def _remove(self, path: Path) -> None:
        if path.is_symlink() or path.is_file():
            path.unlink()
            return
        with _locked(path, fcntl.LOCK_EX):
            remove_tree(path.rename(self._temporary / uuid.uuid4().hex))


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    """Raises `BlockingIOError` if the lock is taken."""
    descriptor, owner = os.open(path, os.O_RDONLY), os.getpid()
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        yield
    finally:
        if os.getpid() == owner:  # Closing is not enough while a forked child has a copy.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
