"""Making the code's folders what a snapshot's archive says, by changing only what differs."""

from __future__ import annotations

import io
import os
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any

from ..._wire.parsing import Buffer
from ..trees import remove_tree
from .folders import HOME, SYSTEM_TEMPORARY, TEMPORARY, WORK, Folder
from .moves import Moves

_PIECE = 2**20


@dataclass
class _Entry:
    member: tarfile.TarInfo
    folder: Folder
    data: Buffer  # of a file, or the target of a link
    draft: str | None = None


class _Reader:
    """A file for tarfile to read headers from. `BytesIO` would copy the whole archive."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int) -> bytes:
        piece = bytes(self._data[self._position : self._position + size])
        self._position += len(piece)
        return piece

    def seek(self, position: int, whence: int = io.SEEK_SET) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position


def read_members(archive: memoryview, top: str, check_stop: Callable[[], None]) -> dict[str, tarfile.TarInfo]:
    """Each member by its name, which is given `top` if the archive is of the working folder alone.

    Each must be new, and lie in a folder of the archive's own, so nothing is written through a link.
    """
    members: dict[str, tarfile.TarInfo] = {}
    reader: Any = _Reader(archive)
    for member in tarfile.TarFile(fileobj=reader, encoding="utf-8") if archive else ():
        check_stop()
        path = PurePosixPath(top, member.name)
        parent = members.get(str(path.parent))
        if member.islnk():
            member.linkname = str(PurePosixPath(top, member.linkname))
        is_top = str(path.parent) in (WORK, HOME, TEMPORARY, SYSTEM_TEMPORARY)
        is_file = member.isfile() and not member.issparse() and member.offset_data + member.size <= len(archive)
        is_link = member.issym() or (
            member.islnk() and member.linkname in members and members[member.linkname].isfile()
        )
        is_placed = (is_top or (parent and parent.isdir())) and path.name != ".." and str(path) not in members
        if not (is_placed and (is_file or is_link or member.isdir())):
            raise tarfile.TarError(f"{member.name!r} is not allowed in it")
        members[str(path)] = member
    return members


class Unpacker:
    """Does all that can fail or take long in `prepared`, which changes nothing, and the rest in `replace`."""

    def __init__(
        self, archive: memoryview, members: dict[str, tarfile.TarInfo], folders: Mapping[str, Folder], moves: Moves
    ) -> None:
        self.missing: dict[str, str] = {}  # by the member's name
        self._folders, self._moves = folders, moves
        self._entries: dict[str, _Entry] = {}  # by the path that each is to have
        self._drafts: dict[Path, str] = {}
        paths: dict[str, str] = {}
        for name, member in members.items():
            parent, _, last = name.rpartition("/")
            top = name.partition("/")[0]
            folder = folders.get(top) or (folders.get(TEMPORARY) if top == SYSTEM_TEMPORARY else None)
            if parent == top and (reason := self._find_obstacle(top, folder, last)):
                if name != f"{HOME}/.cache":
                    self.missing[name] = reason
            elif folder and (parent == top or parent in paths):
                paths[name] = f"{paths.get(parent, folder.path)}/{last}"
                source = members[member.linkname] if member.islnk() and member.linkname not in paths else member
                self._entries[paths[name]] = _Entry(source, folder, self._contents(name, source, archive, paths))
            elif member.isfile() and name.startswith(f"{WORK}/") and folder:
                self.missing[name] = self.missing["/".join(name.split("/")[:2])]
        self._drop_stale_bytecode()

    def _find_obstacle(self, top: str, folder: Folder | None, name: str) -> str | None:
        if folder is None and top == WORK:
            return "the snapshot's files were not restored, since the working folder is a workdir"
        if folder is None:
            return "the folder that it was in is not this sandbox's own"
        if name in folder.excluded or f"{folder.path}/{name}" in self._entries:
            return f"this sandbox has a mount or something else of its own at {name}"
        return None

    def _contents(self, name: str, member: tarfile.TarInfo, archive: memoryview, paths: dict[str, str]) -> Buffer:
        if member.issym():
            return self._moves.in_text(os.fsencode(member.linkname))
        if member.islnk():
            return os.fsencode(paths[member.linkname])
        data = archive[member.offset_data : member.offset_data + member.size]
        if name.endswith(".pyc") or not self._moves.are_in(data):
            return data
        text = bytes(data)
        if (moved := self._moves.in_text(text)) == text:
            return data
        if b"\0" in text or text.startswith(b"%PDF"):
            self.missing[name] = "it is restored, but it is not text, and paths in it lead to the saved sandbox"
            return data
        return moved

    def _drop_stale_bytecode(self) -> None:
        """Python would not notice that a source has changed, since it keeps its time and may keep its size."""
        for path in [path for path in self._entries if path.endswith(".pyc")]:
            folder, name = os.path.split(path)
            source = self._entries.get(f"{os.path.dirname(folder)}/{name.partition('.')[0]}.py")
            if source and source.member.isfile() and isinstance(source.data, bytes):
                del self._entries[path]

    @contextmanager
    def prepared(self, check_stop: Callable[[], None]) -> Iterator[None]:
        """Write each file that differs as a draft, on the disk where it belongs."""
        with ExitStack() as cleanup:
            for folder in self._folders.values():
                if folder.path.is_symlink() or not folder.path.is_dir():  # The code has replaced it.
                    remove_tree(folder.path)
                    folder.path.mkdir()
                _make_writable(str(folder.path))
                self._drafts[folder.path] = tempfile.mkdtemp(prefix=".restore-", dir=folder.path)
                cleanup.callback(remove_tree, Path(self._drafts[folder.path]))
            for number, (path, entry) in enumerate(self._entries.items()):
                check_stop()
                if entry.member.isfile() and not _has_contents(path, entry.data):
                    entry.draft = f"{self._drafts[entry.folder.path]}/{number}"
                    Path(entry.draft).write_bytes(entry.data)
            yield

    def replace(self) -> None:
        """None of the code may be running any more. It was until now, so the files are compared again."""
        for folder in self._folders.values():
            self._remove_others(folder)
        for path, entry in self._entries.items():
            if entry.member.isdir():
                with suppress(FileExistsError):
                    os.mkdir(path)
            elif entry.draft:
                os.replace(entry.draft, path)
            elif not entry.member.isfile():
                (os.symlink if entry.member.issym() else os.link)(bytes(entry.data), path)
            elif not _has_contents(path, entry.data):
                remove_tree(Path(path))
                Path(path).write_bytes(entry.data)
        for path, entry in reversed(self._entries.items()):
            member = entry.member
            if not member.islnk():
                time = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
                os.utime(path, ns=(time, time), follow_symlinks=False)
            if member.isfile() or member.isdir():
                os.chmod(path, member.mode & 0o1777)

    def _remove_others(self, folder: Folder) -> None:
        """Leave only the regular files and the folders that are wanted as such."""
        tops = [(name, f"{folder.path}/{name}") for name in folder.names()]
        pending = [path for name, path in tops if name not in folder.first or path in self._entries]
        for path in pending:
            entry, mode = self._entries.get(path), os.lstat(path).st_mode
            if entry and entry.member.isdir() and stat.S_ISDIR(mode):
                _make_writable(path)
                pending += [f"{path}/{name}" for name in os.listdir(path)]
            elif not (entry and entry.member.isfile() and stat.S_ISREG(mode)) and path != self._drafts[folder.path]:
                remove_tree(Path(path))


def _make_writable(folder: str) -> None:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(folder, stat.S_IRWXU)


def _has_contents(path: str, data: Buffer) -> bool:
    """Whether a file of the sandbox's own is there, with no other name and with those bytes."""
    with suppress(OSError):
        status = os.lstat(path)
        is_only_ours = status.st_nlink == 1 and status.st_uid == os.getuid()
        if stat.S_ISREG(status.st_mode) and is_only_ours and status.st_size == len(data):
            with open(path, "rb") as file:
                return all(file.read(_PIECE) == bytes(data[at : at + _PIECE]) for at in range(0, len(data), _PIECE))
    return False
