"""A system call for which one of the guest's threads is waiting."""

from __future__ import annotations

import ctypes
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from seccompy.notify import AddFdFlag, Listener, Notification, RespFlag

AT_FDCWD = -100
_PATH_MAX = 4096
_OWN_PROC_FOLDER = re.compile(r"^/proc/(self|thread-self)(?=/)|^/dev(?=/fd/)")


def error(number: int) -> OSError:
    """A handler raises this to make the call fail."""
    return OSError(number, os.strerror(number))


class Call:
    """Reads the call's arguments from the thread, and gives it its answer. Every method can raise `OSError`."""

    def __init__(self, listener: Listener, notification: Notification) -> None:
        self.number = notification.nr
        self.thread = notification.pid
        self.arguments = notification.args
        self._listener = listener
        self._id = notification.id

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, index: int, size: int) -> bytes:
        """What that argument points to. It is shorter than `size` if the thread's memory ends there."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[index])
        except (OSError, OverflowError):
            raise error(errno.EFAULT) from None
        finally:
            os.close(memory)

    def path(self, index: int) -> str:
        path, terminator, _ = self.memory(index, _PATH_MAX).partition(b"\0")
        if not terminator:
            raise error(errno.ENAMETOOLONG)
        return os.fsdecode(path)

    def status(self, field: str, file: str = "status") -> str:
        """A field from one of the thread's files in /proc."""
        with open(f"/proc/{self.thread}/{file}", "rb") as lines:
            values = [line.partition(b":")[2] for line in lines if line.startswith(f"{field}:".encode())]
        return values[0].strip().decode() if values else ""

    def link_to(self, descriptor: int) -> str:
        """The path by which we reach one of the thread's descriptors, or its current folder."""
        return f"/proc/{self.thread}/cwd" if descriptor == AT_FDCWD else f"/proc/{self.thread}/fd/{descriptor}"

    @contextmanager
    def file_within(self, folders: Iterable[str], start: int, path: str, follow: bool = True) -> Iterator[str]:
        """Find a file as the thread would, and give a name for it that the thread cannot redirect.

        `start` is the descriptor that a relative path starts from. With an empty path, it is the file itself.
        """
        if path:
            path = os.path.join(self.link_to(start), _OWN_PROC_FOLDER.sub(f"/proc/{self.thread}", path))
            file = os.open(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW)
        else:
            file = os.open(self.link_to(start), os.O_PATH)
        try:
            name = f"/proc/self/fd/{file}"
            real = os.readlink(name)
            if not any(f"{real}/".startswith(f"{folder}/") for folder in folders):
                raise error(errno.EACCES)
            yield name
        finally:
            os.close(file)

    def proceed(self) -> None:
        """Let the kernel carry the call out. Landlock still applies to it."""
        self._listener.respond(self._id, flags=RespFlag.CONTINUE)

    def succeed(self) -> None:
        self._listener.respond(self._id)

    def fail(self, number: int) -> None:
        self._listener.respond(self._id, error=number)

    def return_descriptor(self, descriptor: int, flags: int) -> None:
        """Answer with a copy of our descriptor. Of the call's `flags`, only O_CLOEXEC matters here."""
        self._listener.addfd(self._id, descriptor, flags=AddFdFlag.SEND, newfd_flags=flags & os.O_CLOEXEC)

    def replace_descriptor(self, theirs: int, ours: int, flags: int) -> None:
        self._listener.addfd(self._id, ours, flags=AddFdFlag.SETFD, newfd=theirs, newfd_flags=flags & os.O_CLOEXEC)

    def is_waiting(self) -> bool:
        return self._listener.valid(self._id)
