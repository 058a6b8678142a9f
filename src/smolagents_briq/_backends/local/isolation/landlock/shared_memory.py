"""A private /dev/shm, since `multiprocessing` needs one and the machine's is shared with every process."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable

from ....._guest import libc
from ....._guest.libc import error
from .call import Call

_MAX_NAMES = 512  # Each takes one of the warden's descriptors.


class SharedMemory:
    """Names for files in memory, with just the calls that `sem_open`, `shm_open` and their `unlink`s make.

    Any other path goes on to Landlock, which grants nothing in the real /dev/shm.
    """

    FOLDER = "/dev/shm/"
    REAL_FOLDER = "/memfd:shm"  # Where /proc says that these files are.

    def __init__(self) -> None:
        self._files: dict[str, int] = {}

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {
            "link": lambda call: self._answer(call, self._link, 0, 1),
            "linkat": lambda call: self._answer(call, self._link, 1, 3),
            "unlink": lambda call: self._answer(call, self._unlink, 0),
            "unlinkat": lambda call: self._answer(call, self._unlink, 1),
        }

    def holds(self, path: str) -> bool:
        return path.startswith(self.FOLDER) and "/" not in path.removeprefix(self.FOLDER)

    def open(self, path: str, flags: int) -> int:
        if flags & os.O_CREAT and (flags & os.O_EXCL or path not in self._files):
            self._check_new(path)
            self._files[path] = libc.memory_file("shm/file")
        kept = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND)
        return os.open(f"/proc/self/fd/{self._find(path)}", kept)

    def _answer(self, call: Call, action: Callable[..., None], *indexes: int) -> None:
        try:
            is_ours = call.peek_at_path(indexes[0]).startswith(b"/dev/shm/")
        except OSError:  # The kernel can read what we cannot, or gives the right error.
            is_ours = False
        if not is_ours or not all(map(self.holds, paths := [call.path(index) for index in indexes])):
            return call.proceed()
        action(*paths)
        call.succeed()

    def _link(self, old: str, new: str) -> None:
        self._check_new(new)
        self._files[new] = os.dup(self._find(old))

    def _unlink(self, path: str) -> None:
        os.close(self._find(path))
        del self._files[path]

    def _find(self, path: str) -> int:
        if path not in self._files:
            raise error(errno.ENOENT)
        return self._files[path]

    def _check_new(self, path: str) -> None:
        if path in self._files:
            raise error(errno.EEXIST)
        if len(self._files) >= _MAX_NAMES:
            raise error(errno.ENOSPC)
