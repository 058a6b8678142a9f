"""The supervisor's hold on a standby kernel, which has a snapshot loaded, and on that snapshot's bytes."""

from __future__ import annotations

import hashlib
import socket
from contextlib import suppress
from typing import Any

from ..._wire.parsing import Buffer


class Standby:
    """What is kept of the latest restore, so that the same one can be repeated. Either part may be lacking.

    The process exits when its control socket closes. So that socket tells if it lives, and no signal is needed,
    which could reach a later process with its id.
    """

    def __init__(self) -> None:
        self.contents: Buffer | None = None
        self.conditions: object = None  # A load under other conditions might end differently.
        self.outcome: dict[str, Any] = {}
        self._digest = ""
        self._control: socket.socket | None = None
        self._pid = 0

    @property
    def pid(self) -> int:
        """Its process id, or 0 if there is none."""
        if not (control := self._control):
            return 0
        try:
            self._pid = int(control.recv(16, socket.MSG_DONTWAIT))
        except BlockingIOError:  # There is no news.
            pass
        except (OSError, ValueError):  # It has ended.
            self._pid = 0
        return self._pid

    def contents_with(self, digest: str) -> Buffer | None:
        if (contents := self.contents) is not None and not self._digest:
            self._digest = hashlib.sha256(contents).hexdigest()  # Most snapshots are never asked for again.
        return contents if digest == self._digest else None

    def keep(self, contents: Buffer | None) -> None:
        self.give_up()
        self.contents, self._digest = contents, ""

    def expect(self) -> socket.socket:
        """Return the end of a new control socket, for the kernel that is to fork it."""
        self.dismiss()
        self._control, theirs = socket.socketpair()
        return theirs

    def wake(self, calls: socket.socket) -> int:
        """Make it the kernel, and return its process id, or 0 if it is gone."""
        pid, self._pid = self.pid, 0
        if pid and (control := self._control):
            with suppress(OSError):
                socket.send_fds(control, [b"k"], [calls.fileno()])
                return pid
        return 0

    def dismiss(self) -> None:
        control, self._control, self._pid = self._control, None, 0
        if control:
            control.close()

    def give_up(self) -> bool:
        """Free all its memory, and return whether there was any. Any thread may call this."""
        had_any = bool(self._control) or self.contents is not None
        self.contents = None
        self.dismiss()
        return had_any
