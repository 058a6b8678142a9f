"""The standard streams, which the next action needs whatever this one did to them."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress


class Streams:
    """Points `sys.stdout` and `sys.stderr`, and their descriptors, at the output pipe again after each action."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        self._originals = {name: self._open(name) for name in ("stdin", "stdout", "stderr")}
        self.restore()

    def restore(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os.set_blocking(self._pipe, True)  # a child such as Node.js can clear it, and long writes are then cut
        os.dup2(self._pipe, 1)
        os.dup2(self._pipe, 2)
        for name, original in self._originals.items():
            if not _is_usable(original):
                self._originals[name] = self._open(name)
            setattr(sys, name, self._originals[name])

    def _open(self, name: str) -> io.TextIOWrapper:
        if name == "stdin":
            return open(os.devnull, encoding="utf-8")
        raw = io.FileIO(1 if name == "stdout" else 2, "w", closefd=False)
        return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _is_usable(stream: io.TextIOWrapper) -> bool:
    try:
        return not stream.closed
    except ValueError:  # detached
        return False
