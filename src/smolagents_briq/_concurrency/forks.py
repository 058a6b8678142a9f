"""Descriptors that a forked child of this process must not keep open."""

from __future__ import annotations

import os
import socket
import weakref
from typing import IO

_to_close: weakref.WeakSet[socket.socket | IO[bytes]] = weakref.WeakSet()


def close_in_forked_children(connection: socket.socket | IO[bytes]) -> None:
    """Have each forked child close its copy, so that the other end sees the connection end with this process."""
    _to_close.add(connection)


def _close_all() -> None:
    for connection in _to_close:
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
