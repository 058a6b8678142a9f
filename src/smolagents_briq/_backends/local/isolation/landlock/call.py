"""A system call for which one of the guest's threads is waiting. seccomp_unotify(2) describes the protocol."""

from __future__ import annotations

import errno
import os
import struct
from fcntl import ioctl

from ....._guest.libc import error, read_memory

AT_FDCWD = -100
_PATH_MAX, _USUAL_PATH = 4096, 256
_OWN_PROC_FOLDERS = {"/proc/self/": "", "/proc/thread-self/": "", "/dev/fd/": "fd/"}

# From linux/seccomp.h, the same on x86-64 and arm64. `ioctl` takes a bytearray in half the time of bytes.
_RECEIVE, _SEND, _ID_VALID, _ADD_FD, _SET_FLAGS = 0xC050_2100, 0xC018_2101, 0x4008_2102, 0x4018_2103, 0x4008_2104
_NOTIFICATION, _RESPONSE, _NEW_FD = struct.Struct("8sI4xi12x6Q"), struct.Struct("8sqiI"), struct.Struct("8s4I")
_CONTINUE, _SYNC_WAKE_UP = 1, 1
_AT_THAT_NUMBER, _AS_THE_RESULT = 1, 2


def wake_on_the_same_cpu(listener: int) -> bool:
    """Spare each call two trips through the scheduler. False before Linux 6.6, which cannot."""
    try:
        ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    except OSError as failure:
        if failure.errno != errno.EINVAL:
            raise
        return False
    return True


class HeldFile:
    """As a context manager, it gives a name for the file that the guest cannot redirect."""

    def __init__(self, path: str, follow: bool) -> None:
        self._descriptor = os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)
        self.name = f"/proc/self/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *details: object) -> None:
        self.close()


class Call:
    """Reads the call's arguments from the thread, and gives it its answer. Every method can raise `OSError`.

    If the thread is killed, a stranger may get its number. So whatever is read by that number is handed over only
    once the call is known to be still waiting.
    """

    _id: bytes
    thread: int
    number: int
    arguments: list[int]

    def __init__(self, listener: int) -> None:
        """Wait for the next call."""
        self._listener = listener
        notification = bytearray(_NOTIFICATION.size)
        ioctl(listener, _RECEIVE, notification)
        self._id, self.thread, self.number, *self.arguments = _NOTIFICATION.unpack(notification)

    def confirm(self) -> None:
        """Raise `FileNotFoundError` unless the thread is still waiting."""
        ioctl(self._listener, _ID_VALID, bytearray(self._id))

    def integer(self, index: int) -> int:
        """An argument of C's type `int`."""
        value = self.arguments[index] & 0xFFFF_FFFF
        return value if value < 2**31 else value - 2**32

    def memory(self, index: int, size: int) -> bytes:
        """What that argument points to."""
        data = b""
        while len(data) < size:
            data += read_memory(self.thread, self.arguments[index] + len(data), size - len(data))
        self.confirm()
        return data

    def path(self, index: int) -> str:
        path = self.peek_at_path(index)
        self.confirm()
        return os.fsdecode(path)

    def peek_at_path(self, index: int) -> bytes:
        """It is not confirmed, so it may serve only to decide that the call can go ahead."""
        data = read_memory(self.thread, self.arguments[index], _USUAL_PATH)
        while (end := data.find(0)) == -1:
            if len(data) == _PATH_MAX:
                raise error(errno.ENAMETOOLONG)
            data += read_memory(self.thread, self.arguments[index] + len(data), _PATH_MAX - len(data))
        return data[:end]

    def status(self, field: str, file: str = "status") -> str:
        """A field from one of the thread's files in /proc."""
        with open(f"/proc/{self.thread}/{file}", "rb") as lines:
            values = [line.partition(b":")[2] for line in lines if line.startswith(f"{field}:".encode())]
        self.confirm()
        return values[0].strip().decode() if values else ""

    def link_to(self, descriptor: int) -> str:
        """The path by which we reach one of the thread's descriptors, or its current folder."""
        return f"/proc/{self.thread}/cwd" if descriptor == AT_FDCWD else f"/proc/{self.thread}/fd/{descriptor}"

    def file_within(self, folders: tuple[str, ...], start: int, path: str, follow: bool = True) -> HeldFile:
        """Find a file as the thread would, and refuse it unless it is in one of `folders`, which end in a slash.

        `start` is the descriptor that a relative path starts from. With an empty path, it is the file itself.
        """
        file = HeldFile(self._locate(start, path), follow or not path)
        try:
            self.confirm()
            if not f"{os.readlink(file.name)}/".startswith(folders):
                raise error(errno.EACCES)
        except OSError:
            file.close()
            raise
        return file

    def _locate(self, start: int, path: str) -> str:
        if not path.startswith("/"):
            return f"{self.link_to(start)}/{path}" if path else self.link_to(start)
        for prefix, place in _OWN_PROC_FOLDERS.items():
            if path.startswith(prefix):
                return f"/proc/{self.thread}/{place}{path.removeprefix(prefix)}"
        return path

    def proceed(self) -> None:
        """Let the kernel carry the call out. Landlock still applies to it."""
        ioctl(self._listener, _SEND, bytearray(_RESPONSE.pack(self._id, 0, 0, _CONTINUE)))

    def succeed(self) -> None:
        self.fail(0)

    def fail(self, number: int) -> None:
        ioctl(self._listener, _SEND, bytearray(_RESPONSE.pack(self._id, 0, -number, 0)))

    def return_descriptor(self, ours: int, flags: int) -> None:
        """Answer with a copy of our descriptor. Of the call's `flags`, only O_CLOEXEC matters here."""
        ioctl(self._listener, _ADD_FD, _NEW_FD.pack(self._id, _AS_THE_RESULT, ours, 0, flags & os.O_CLOEXEC))

    def replace_descriptor(self, theirs: int, ours: int, flags: int) -> None:
        ioctl(self._listener, _ADD_FD, _NEW_FD.pack(self._id, _AT_THAT_NUMBER, ours, theirs, flags & os.O_CLOEXEC))
