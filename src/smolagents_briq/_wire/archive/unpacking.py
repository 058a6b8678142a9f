"""Writing an archive to disk, so that its destination gets all of it or stays as it was."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import threading
from collections.abc import Container
from contextlib import ExitStack, suppress
from pathlib import Path

from ..parsing import Buffer
from .format import ArchiveReader, Entry
from .replacing import bytecode_of, draft_in, is_folder, keep_permissions


class CannotUnpack(ValueError):
    """The archive does not fit what is at its destination. The text gives the reason and the remedy."""


class Unpacker:
    """Builds the archive's contents in a private draft folder, and moves them into place after the last byte.

    A folder is merged into one that exists: files of the same name are replaced, and the rest stay. No link at or
    below the destination is followed. `close` must be called at the end, and may come from another thread.

    With a `file_name`, the destination is a folder either way: a lone file goes into it, under that name.
    `off_limits` holds folders below the destination that nothing may be merged into.
    """

    def __init__(
        self,
        destination: Path,
        max_bytes: int,
        *,
        file_name: str = "",
        confines_links: bool = True,
        off_limits: Container[Path] = (),
    ) -> None:
        self.is_done = False
        self.reader = ArchiveReader(max_bytes, confines_links)
        self._destination = destination
        self._file_name = file_name
        self._off_limits = off_limits
        self._root: Path | None = None  # in the draft
        self._draft = ExitStack()
        self._is_closed = False
        self._lock = threading.Lock()

    def feed(self, data: Buffer) -> None:
        """Raises `Malformed`, `CannotUnpack` or `OSError`."""
        with self._lock:
            parts = self.reader.feed(data)
            if not self.reader.entries:
                return
            self._check_open()
            self._root = self._root or self._make_draft()
            for entry, part in parts:
                self._check_open()
                with open(self._root / entry.path, "ab") as file:
                    file.write(part)
            if self.reader.is_complete:
                self._finish(self._root)
                self.is_done = True

    def close(self) -> None:
        """Remove the draft. If `feed` is running, it stops and undoes its work first."""
        self._is_closed = True
        with self._lock:
            self._draft.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise CannotUnpack("the transfer was given up")

    def _make_draft(self) -> Path:
        """Make the folders and empty files. The draft is as near the destination as can be, so on the same disk."""
        entries = self.reader.entries
        if entries[0].kind != "folder":
            self._destination /= self._file_name
        destination = self._destination
        _check_kinds(entries[0].kind == "folder", destination)
        place = destination if is_folder(destination) else next(filter(os.path.lexists, destination.parents))
        root = self._draft.enter_context(draft_in(place)) / "new"
        for entry in entries:
            self._check_open()
            path = root / entry.path
            if entry.kind == "folder":
                path.mkdir()
            elif entry.kind != "link":
                path.touch(0o777 if entry.kind == "executable" else 0o666, exist_ok=False)  # less the umask
        return root

    def _finish(self, root: Path) -> None:
        # Links are made last, so nothing is written through one, even where two names are the same to the disk.
        links = [entry for entry in self.reader.entries if entry.kind == "link"]
        for link in links:
            os.symlink(link.target, root / link.path)
        for entry in self.reader.entries:
            self._check_open()
            if entry.time is not None and entry.kind != "link":
                os.utime(root / entry.path, ns=(entry.time, entry.time))
        destination, draft = self._destination, root.parent
        with ExitStack() as undo:
            for folder in reversed(destination.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            if is_folder(destination):
                self._merge(root, destination, draft, undo)
                if self.reader.confines_links:
                    self._check_links(links)
            else:
                _set_aside(bytecode_of(destination.parent, {destination.name}), draft, undo)
                keep_permissions(destination, root, stays_executable=True)
                self._check_open()
                root.replace(destination)
            undo.pop_all()

    def _merge(self, new: Path, old: Path, draft: Path, undo: ExitStack) -> None:
        self._check_open()
        _check_kinds(is_folder(new), old)
        if old in self._off_limits:
            raise CannotUnpack(f"a running sandbox works in {str(old)!r}. Choose another destination")
        if is_folder(old):
            names = set(os.listdir(new))
            _set_aside(bytecode_of(old, names), draft, undo)
            for name in sorted(names):
                self._merge(new / name, old / name, draft, undo)
        elif os.path.lexists(old):
            keep_permissions(old, new, stays_executable=False)
            backup = _back_up(old, draft)
            new.replace(old)
            undo.callback(backup.replace, old)
        else:
            new.rename(old)
            undo.callback(old.rename, new)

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


def _back_up(path: Path, draft: Path) -> Path:
    """The file stays where it is, so that its name holds a whole file whenever the process is killed."""
    backup = draft / os.urandom(16).hex()
    try:
        os.link(path, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Not every disk has hard links.
        shutil.copy2(path, backup, follow_symlinks=False)
    return backup


def _set_aside(paths: list[Path], draft: Path, undo: ExitStack) -> None:
    for path in paths:
        # Python may have replaced it just now, or another user may own it, whose own Python then judges it.
        with suppress(FileNotFoundError, PermissionError):
            undo.callback(path.rename(draft / os.urandom(16).hex()).rename, path)


def _is_loop(link: Path) -> bool:
    try:
        link.stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _check_kinds(brings_folder: bool, old: Path) -> None:
    """A folder goes only where a folder is, and a file replaces only a regular file or a link."""
    if not os.path.lexists(old):
        return
    kinds = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "symbolic link"}
    old_kind = kinds.get(stat.S_IFMT(old.lstat().st_mode), "special file")
    if old_kind not in (["folder"] if brings_folder else ["file", "symbolic link"]):
        raise CannotUnpack(
            f"{str(old)!r} is a {old_kind}, and a {'folder' if brings_folder else 'file'} would replace it. "
            "Remove it, or give another path"
        )
