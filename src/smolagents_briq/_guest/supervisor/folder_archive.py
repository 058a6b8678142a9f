"""The working folder as a tar archive, for a snapshot."""

from __future__ import annotations

import io
import json
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ..._wire.parsing import Buffer
from ..trees import remove_tree


class Stopped(Exception):
    """The host has stopped the job."""


class FolderArchive:
    """Saves and replaces what is in the working folder, but for the `excluded` names, our own files and Python's.

    What an image had there before the sandbox started is saved too, but is never deleted for being absent.
    """

    def __init__(self, work: Path, state: Path, excluded: Collection[str]) -> None:
        self._work = work
        ours = [Path(path).resolve() for path in (state, sys.prefix, sys.base_prefix)]
        self._excluded = {*excluded, *(path.relative_to(work).parts[0] for path in ours if work in path.parents)}
        record = state / "first-files.json"  # on disk, since a cold wake starts another supervisor
        if not record.exists():
            record.write_text(json.dumps(self._names()))
        self._first_names = set(json.loads(record.read_text()))

    def pack(self, limit: int, is_stopping: Callable[[], bool]) -> Buffer:
        """Raises `OverflowError` before it reads a file that would take the archive over the limit."""
        archive = io.BytesIO()

        def check(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            if is_stopping():
                raise Stopped
            if archive.tell() + member.size > limit:
                raise OverflowError(f"the file {member.name}")
            member.uname = member.gname = ""
            return None if member.isdev() else member

        if names := self._names():
            with tarfile.open(fileobj=archive, mode="w") as tar:
                for name in names:
                    tar.add(self._work / name, name, filter=check)
        return archive.getbuffer()

    @contextmanager
    def unpacked(self, archive: Buffer, is_stopping: Callable[[], bool]) -> Iterator[Path]:
        """Unpack into a temporary folder, from which `replace_with` needs only to rename."""
        self._work.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".restore-", dir=self._work))
        try:
            if archive:
                with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
                    tar.extraction_filter = lambda member, path: member  # `_checked` is the filter
                    tar.extractall(folder, _checked(tar, len(archive), is_stopping))
            yield folder
        finally:
            remove_tree(folder)

    def replace_with(self, folder: Path) -> None:
        arriving = set(os.listdir(folder)) - self._excluded
        for name in self._names():
            path = self._work / name
            if path == folder or (name in self._first_names and name not in arriving):
                continue
            remove_tree(path)
        for name in arriving:
            _move(folder / name, self._work / name)

    def _names(self) -> list[str]:
        return sorted(set(os.listdir(self._work)) - self._excluded) if self._work.exists() else []


def _checked(tar: tarfile.TarFile, size: int, is_stopping: Callable[[], bool]) -> Iterator[tarfile.TarInfo]:
    """Each member must be new, and lie in a folder of the archive's own, so nothing is written through a link."""
    seen: dict[PurePosixPath, tarfile.TarInfo] = {}
    for member in tar:
        if is_stopping():
            raise Stopped
        path, target = PurePosixPath(member.name), seen.get(PurePosixPath(member.linkname))
        is_placed = len(path.parts) == 1 or (path.parent in seen and seen[path.parent].isdir())
        is_file = member.isfile() and not member.issparse() and member.size <= size
        is_allowed = is_file or member.isdir() or member.issym() or (member.islnk() and target and target.isfile())
        if path in seen or path.name in ("", "..") or not (is_placed and is_allowed):
            raise tarfile.TarError(f"{member.name!r} is not allowed in it")
        seen[path] = member
        member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
        member.mode &= 0o777
        yield member


def _move(source: Path, target: Path) -> None:
    """A folder has to be writable to be moved."""
    if source.is_symlink() or not source.is_dir():
        source.rename(target)
        return
    mode = source.stat().st_mode
    source.chmod(0o700)
    source.rename(target).chmod(mode)
