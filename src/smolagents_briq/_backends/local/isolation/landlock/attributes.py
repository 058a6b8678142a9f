"""The calls that change a file without opening it. Landlock does not check them, so the warden makes them."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable

from ....._guest import libc
from ....._guest.libc import error
from .call import AT_FDCWD, Call, HeldFile
from .shared_memory import SharedMemory

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_TWO_TIMESPECS = 32


class Attributes:
    """Changes the mode, owner, times or length of a file, if it is in one of the guest's writable folders."""

    def __init__(self, writable: list[str]) -> None:
        self._folders = tuple(f"{folder}/" for folder in (*writable, SharedMemory.REAL_FOLDER))

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {
            "chmod": lambda call: _set_mode(call, self._by_path(call), 1),
            "fchmod": lambda call: _set_mode(call, self._by_descriptor(call), 1),
            "fchmodat": lambda call: _set_mode(call, self._by_both(call, 0), 2),
            "chown": lambda call: _set_owner(call, self._by_path(call), 1),
            "lchown": lambda call: _set_owner(call, self._by_path(call, follow=False), 1),
            "fchown": lambda call: _set_owner(call, self._by_descriptor(call), 1),
            "fchownat": lambda call: _set_owner(call, self._by_both(call, call.integer(4)), 2),
            "utimensat": self._set_times,
            "truncate": self._set_length,
        }

    def _set_times(self, call: Call) -> None:
        times = call.memory(2, _TWO_TIMESPECS) if call.arguments[2] else None
        with self._by_both(call, call.integer(3)) if call.arguments[1] else self._by_descriptor(call) as name:
            libc.call("utimensat", AT_FDCWD, os.fsencode(name), times, 0)  # os.utime cannot omit one time.
        call.succeed()

    def _set_length(self, call: Call) -> None:
        with self._by_path(call) as name:
            os.truncate(name, ctypes.c_int64(call.arguments[1]).value)
        call.succeed()

    def _by_descriptor(self, call: Call) -> HeldFile:
        if call.integer(0) < 0:
            raise error(errno.EBADF)
        try:
            return call.file_within(self._folders, call.integer(0), "")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def _by_path(self, call: Call, follow: bool = True) -> HeldFile:
        if not (path := call.path(0)):
            raise error(errno.ENOENT)
        return call.file_within(self._folders, AT_FDCWD, path, follow)

    def _by_both(self, call: Call, flags: int) -> HeldFile:
        if not (path := call.path(1)) and not flags & _AT_EMPTY_PATH:
            raise error(errno.ENOENT)
        return call.file_within(self._folders, call.integer(0), path, follow=not flags & _AT_SYMLINK_NOFOLLOW)


def _set_mode(call: Call, file: HeldFile, index: int) -> None:
    with file as name:
        os.chmod(name, call.arguments[index] & 0o7777)
    call.succeed()


def _set_owner(call: Call, file: HeldFile, index: int) -> None:
    with file as name:
        try:
            libc.call("chown", os.fsencode(name), call.integer(index), call.integer(index + 1))
        except OSError as failure:
            # As root, programs such as tar and `cp -p` fail if they cannot give a file away. It stays ours.
            if os.getuid() != 0 or failure.errno not in (errno.EPERM, errno.EINVAL):
                raise
    call.succeed()
