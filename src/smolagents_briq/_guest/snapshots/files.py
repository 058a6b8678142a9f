"""The files of a snapshot: the code's folders as a tar archive, with one folder at its top for each."""

from __future__ import annotations

import os
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from typing import IO

from .folders import HOME, WORK, Folder

_DOWNLOADS = (f"{HOME}/.cache/pip", f"{HOME}/.cache/uv")  # Installers fetch these again.
_HEADER_BYTES = 3 * tarfile.BLOCKSIZE


def label(folders: Mapping[str, str], member_name: str) -> str:
    """A file as the code would name it, given the path of each folder."""
    top, _, rest = member_name.partition("/")
    return rest if top == WORK else f"{'~' if top == HOME else folders.get(top, top)}/{rest}"


class Packer:
    """Lists the files, and then writes them. Inside `with`, those that their owner may not read can be read."""

    def __init__(self, folders: Mapping[str, Folder], check_stop: Callable[[], None]) -> None:
        self.skipped: dict[str, str] = {}  # by the name that the member would have had
        self._folders, self._check_stop = folders, check_stop
        self._found: list[tuple[str, str, os.stat_result]] = []
        self._modes = ExitStack()

    @contextmanager
    def listing(self, limit: int) -> Iterator[None]:
        """Raises `OverflowError` for the working folder. What does not fit of another folder is skipped."""
        with self._modes:
            for top, folder in self._folders.items():
                for name in folder.names():
                    limit = self._list(f"{top}/{name}", str(folder.path / name), limit)
            yield

    def _list(self, top_name: str, top_path: str, limit: int) -> int:
        """Return what is left of the limit."""
        found, left, seen = [], limit, set()
        pending = [(top_name, top_path)]
        while pending:
            self._check_stop()
            name, path = pending.pop()
            try:
                status = self._open_up(path)
                inside = sorted(os.listdir(path), reverse=True) if stat.S_ISDIR(status.st_mode) else []
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    self.skipped[name] = f"it cannot be read: {error.strerror}"
                continue
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                self.skipped[name] = "it is a pipe, a socket or a device"
                continue
            found.append((name, path, status))
            pending += [
                (f"{name}/{each}", f"{path}/{each}") for each in inside if f"{name}/{each}" not in _DOWNLOADS
            ]
            is_new_file = stat.S_ISREG(status.st_mode) and status.st_ino not in seen
            seen.add(status.st_ino)
            left -= _HEADER_BYTES + (status.st_size + tarfile.BLOCKSIZE if is_new_file else 0)
            if left < 0 and name.startswith(f"{WORK}/"):
                raise OverflowError(f"the file {label({}, name)}")
            if left < 0:
                self.skipped[top_name] = "it would take the snapshot over its limit (snapshot_bytes)"
                return limit
        self._found += found
        return left

    def _open_up(self, path: str) -> os.stat_result:
        status = os.lstat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        if (is_folder or stat.S_ISREG(status.st_mode)) and not os.access(path, os.R_OK | (is_folder and os.X_OK)):
            os.chmod(path, status.st_mode | (0o500 if is_folder else 0o400))
            self._modes.callback(os.chmod, path, stat.S_IMODE(status.st_mode))
        return status

    def write(self, archive: IO[bytes]) -> None:
        """Nothing is written if there are no files."""
        names: dict[tuple[int, int], str] = {}  # the first name of each file
        for name, path, status in self._found:
            self._check_stop()
            member = tarfile.TarInfo(name)
            member.mode = stat.S_IMODE(status.st_mode)
            member.pax_headers = {"mtime": f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"}
            with suppress(FileNotFoundError), ExitStack() as files:  # One of the code's processes has removed it.
                if stat.S_ISDIR(status.st_mode):
                    member.type = tarfile.DIRTYPE
                elif stat.S_ISLNK(status.st_mode):
                    member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                elif (identity := (status.st_dev, status.st_ino)) in names:
                    member.type, member.linkname = tarfile.LNKTYPE, names[identity]
                else:
                    file = files.enter_context(open(path, "rb"))
                    member.size, names[identity] = min(status.st_size, os.fstat(file.fileno()).st_size), name
                archive.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
                for start in range(0, member.size, 2**20):
                    size = min(2**20, member.size - start)
                    archive.write(file.read(size).ljust(size, b"\0"))
                archive.write(bytes(-member.size % tarfile.BLOCKSIZE))
        archive.write(bytes(2 * tarfile.BLOCKSIZE if self._found else 0))
