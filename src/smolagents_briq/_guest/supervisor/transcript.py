"""What the code prints, kept in bounded memory however much it is."""

from __future__ import annotations

import codecs
import os
import select
import threading
from contextlib import suppress

from ..._wire.messages import STREAM_BYTES
from ..._wire.text import join_ends

_PIPE_BYTES = 2**20  # the most that a pipe can hold


class Transcript:
    """The beginning and the end of a text, in UTF-8, and its length."""

    def __init__(self, budget: int) -> None:
        self.chars = 0
        self._head_bytes = 4 * budget
        self._tail_bytes = max(4 * budget, STREAM_BYTES)
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        data = text.encode()
        with self._lock:
            self.chars += len(text)
            self._size += len(data)
            self._head += data[: self._head_bytes - len(self._head)]
            self._tail += data
            del self._tail[: -self._tail_bytes]

    def since(self, cursor: int) -> tuple[str, int]:
        """The text after a byte offset, and the offset of its end."""
        with self._lock:
            wanted = self._size - cursor
            kept = min(wanted, STREAM_BYTES)
            mark = f"\n[... {wanted - kept:,} bytes skipped ...]\n" if kept < wanted else ""
            return mark + self._tail[len(self._tail) - kept :].decode(errors="ignore"), self._size

    def within(self, budget: int) -> str:
        head, tail = (end.decode(errors="ignore") for end in (self._head, self._tail))
        return join_ends(head, tail, self.chars, budget)


class OutputPipe:
    """One pipe for descriptors 1 and 2 of the kernel and its children, so their text stays in order."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.transcript = Transcript(budget)
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._lock = threading.RLock()
        threading.Thread(target=self._follow, daemon=True).start()

    def drain(self, final: bool = False) -> None:
        """Catch up with all that was written before this call."""
        with self._lock:
            data = b""
            with suppress(BlockingIOError):
                data = os.read(self._reader, _PIPE_BYTES)
            self.transcript.write(self._decoder.decode(data, final))

    def take(self) -> Transcript:
        """End the transcript. Later text goes to the next one."""
        with self._lock:
            self.drain(final=True)
            taken, self.transcript = self.transcript, Transcript(self.budget)
        return taken

    def _follow(self) -> None:
        while select.select([self._reader], [], []):
            self.drain()
