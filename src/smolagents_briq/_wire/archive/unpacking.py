"""Writing an archive to disk, so that its destination gets all of it or stays as it was."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ..parsing import Buffer
from .format import ArchiveReader, Entry


class CannotUnpack(ValueError):
    """The archive does not fit what is at its destination. The text gives the reason and the remedy."""


class Unpacker:
    """Builds the archive's contents in a private draft folder, and moves them into place after the last byte.

    A folder is merged into one that exists: files of the same name are replaced, and the rest stay. No link at or
    below the destination is followed. `close` must be called at the end, and may come from another thread.
    """

    def __init__(self, destination: Path, max_bytes: int) -> None:
        self.is_done = False
        self._destination = destination
        self._reader = ArchiveReader(max_bytes)
        self._draft: Path | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def feed(self, data: Buffer) -> None:
        """Raises `Malformed`, `CannotUnpack` or `OSError`."""
        with self._lock:
            parts = self._reader.feed(data)
            if not self._reader.entries:
                return
            self._check_open()
            root = (self._draft or self._make_draft()) / "new"
            for entry, part in parts:
                self._check_open()
                with open(root / entry.path, "ab") as file:
                    file.write(part)
            if self._reader.is_complete:
                self._finish(root)
                self.is_done = True

    def close(self) -> None:
        """Remove the draft. If `feed` is running, it stops and undoes its work first."""
        self._is_closed = True
        with self._lock:
            # A replaced file that could not be put back is the user's only copy, so the draft then stays.
            if self._draft and (self.is_done or not any(self._draft.glob("old-*"))):
                shutil.rmtree(self._draft, ignore_errors=True)
            self._draft = None

    def _check_open(self) -> None:
        if self._is_closed:
            raise CannotUnpack("the transfer was given up")

    def _make_draft(self) -> Path:
        """Make the folders and empty files. The draft is as near the destination as can be, so on the same disk."""
        destination, entries = self._destination, self._reader.entries
        _check_kinds(entries[0].kind == "folder", destination)
        place = destination if _is_folder(destination) else next(filter(os.path.lexists, destination.parents))
        self._draft = Path(tempfile.mkdtemp(prefix=".transfer-", dir=place))
        for entry in entries:
            self._check_open()
            path = self._draft / "new" / entry.path
            if entry.kind == "folder":
                path.mkdir()
            elif entry.kind != "link":
                path.touch(0o777 if entry.kind == "executable" else 0o666, exist_ok=False)  # less the umask
        return self._draft

    def _finish(self, root: Path) -> None:
        # Links are made last, so nothing is written through one, even where two names are the same to the disk.
        links = [entry for entry in self._reader.entries if entry.kind == "link"]
        for link in links:
            os.symlink(link.target, root / link.path)
        destination = self._destination
        with ExitStack() as undo:
            for folder in reversed(destination.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            if _is_folder(destination):
                self._merge(root, destination, undo.callback)
                self._check_links(links)
            else:
                _keep_permissions(destination, root, stays_executable=True)
                root.replace(destination)
            undo.pop_all()

    def _merge(self, new: Path, old: Path, on_failure: Callable[..., object]) -> None:
        self._check_open()
        _check_kinds(_is_folder(new), old)
        if _is_folder(old):
            for name in os.listdir(new):
                self._merge(new / name, old / name, on_failure)
            return
        if os.path.lexists(old):
            assert self._draft is not None
            _keep_permissions(old, new, stays_executable=False)
            backup = old.rename(self._draft / f"old-{os.urandom(16).hex()}")
            on_failure(backup.rename, old)
        new.rename(old)
        on_failure(old.rename, new)

    def _check_links(self, links: list[Entry]) -> None:
        """A link that stays inside the archive may still lead out, through one that the destination had before."""
        root = os.path.realpath(self._destination)
        for link in links:
            self._check_open()
            path = self._destination / link.path
            if not _is_loop(path) and not Path(os.path.realpath(path)).is_relative_to(root):
                raise CannotUnpack(
                    f"the symbolic link {link.path!r} would lead out of {self._destination}, through a link that "
                    "is there already. Choose another destination"
                )


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _is_loop(link: Path) -> bool:
    try:
        link.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _check_kinds(is_folder: bool, old: Path) -> None:
    """A folder goes only where a folder is, and a file replaces only a regular file or a link."""
    if not os.path.lexists(old):
        return
    kinds = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "symbolic link"}
    old_kind = kinds.get(stat.S_IFMT(old.lstat().st_mode), "special file")
    if old_kind not in (["folder"] if is_folder else ["file", "symbolic link"]):
        raise CannotUnpack(
            f"{str(old)!r} is a {old_kind}, and a {'folder' if is_folder else 'file'} would replace it. "
            "Remove it, or give another path"
        )


def _keep_permissions(old: Path, new: Path, stays_executable: bool) -> None:
    """Give a file the permissions of the one that it replaces, so that a private file stays private."""
    if all(path.is_file() and not path.is_symlink() for path in (old, new)):
        mode = old.stat().st_mode & 0o777
        if new.stat().st_mode & stat.S_IXUSR:
            mode |= (mode & 0o444) >> 2  # Whoever may read it may run it.
        elif not stays_executable:
            mode &= 0o666
        new.chmod(mode)
