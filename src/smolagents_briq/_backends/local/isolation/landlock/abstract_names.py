"""Abstract socket names that only the sandbox has. Real ones are open to the whole machine."""

from __future__ import annotations

import errno
import os
import socket

from ....._guest.libc import error

_MAX_SOCKETS = 256  # Each takes one of the warden's descriptors.


class AbstractNames:
    """Binds a socket to a file, and removes that at once. The only way to it is then a descriptor that we hold."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[bytes, int] = {}  # By the name that was asked for, and by the one that it reports.

    def bind(self, ours: socket.socket, name: bytes) -> None:
        """An empty name asks for any free one."""
        self._forget_closed()
        if name in self._files:
            raise error(errno.EADDRINUSE)
        if len(set(self._files.values())) >= _MAX_SOCKETS:
            raise error(errno.ENOSPC)
        alias = b"@" + os.urandom(16).hex().encode()
        os.chdir(self._folder)
        ours.bind(alias)
        self._files[alias] = self._files[name or alias] = os.open(alias, os.O_PATH | os.O_NOFOLLOW)
        os.unlink(alias)

    def find(self, name: bytes) -> str | None:
        """The path by which the warden can connect to it."""
        return f"/proc/self/fd/{self._files[name]}" if name in self._files else None

    def _forget_closed(self) -> None:
        closed = set(filter(_is_closed, set(self._files.values())))
        self._files = {name: file for name, file in self._files.items() if file not in closed}
        for file in closed:
            os.close(file)


def _is_closed(file: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:  # A server does not notice this kind.
        return probe.connect_ex(f"/proc/self/fd/{file}") == errno.ECONNREFUSED
