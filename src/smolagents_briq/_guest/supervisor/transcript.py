"""What the code prints, kept in bounded memory however much it is."""

from __future__ import annotations

import codecs
import os
import re
import select
import threading
from contextlib import suppress

from ..._wire.messages import STREAM_BYTES
from ..._wire.text import join_ends

_PIPE_BYTES = 2**20  # the most that a pipe can hold
_REDRAW = re.compile(r"\r[^\r\n]*(?=\r\r?[^\r\n])")  # text that the next carriage return draws over
_REDRAW_BELOW = re.compile(r"\n{1,4}\r[^\r\n]*\x1b\[A")  # a nested bar, after which the cursor goes back up
_REDRAW_CHARS = 4096  # the longest redraw that is recognised when it comes in pieces


class Ends:
    """The beginning and the end of a text, in UTF-8, and its length."""

    def __init__(self, head_bytes: int, tail_bytes: int) -> None:
        self.chars = 0
        self.size = 0
        self.tail = bytearray()
        self._head = bytearray()
        self._head_bytes = head_bytes
        self._tail_bytes = tail_bytes

    def write(self, text: str) -> None:
        data = text.encode()
        self.chars += len(text)
        self.size += len(data)
        self._head += data[: self._head_bytes - len(self._head)]
        self.tail += data
        del self.tail[: -self._tail_bytes]

    def within(self, budget: int) -> str:
        head, tail = (end.decode(errors="ignore") for end in (self._head, self.tail))
        return join_ends(head, tail, self.chars, budget)


class Transcript:
    """One action's text. It is kept twice: as it was written, and without the redraws of progress bars."""

    def __init__(self, budget: int) -> None:
        self._whole = Ends(4 * budget, max(4 * budget, STREAM_BYTES))
        self._without_redraws = Ends(4 * budget, 4 * budget)
        self._latest = ""  # not yet in `_without_redraws`, since the next write may draw over it
        self._lock = threading.Lock()

    @property
    def chars(self) -> int:
        return self._whole.chars

    def write(self, text: str) -> None:
        with self._lock:
            self._whole.write(text)
            self._latest += text
            if len(self._latest) > 2 * _REDRAW_CHARS:
                self._settle(keep=_REDRAW_CHARS)

    def since(self, cursor: int) -> tuple[str, int]:
        """The text after a byte offset, and the offset of its end."""
        with self._lock:
            size, tail = self._whole.size, self._whole.tail
            wanted = size - cursor
            kept = min(wanted, STREAM_BYTES)
            mark = f"\n[... {wanted - kept:,} bytes skipped ...]\n" if kept < wanted else ""
            return mark + tail[len(tail) - kept :].decode(errors="ignore"), size

    def within(self, budget: int) -> str:
        """The text, once it has ended. If it is too long, redraws give way first, and then its middle."""
        if self.chars <= budget:
            return self._whole.within(budget)
        self._settle(keep=0)
        redrawn = self.chars - self._without_redraws.chars
        if not redrawn:
            return self._whole.within(budget)
        mark = f"\n[... {redrawn:,} characters of redrawn lines cut ...]\n"
        return (self._without_redraws.within(max(0, budget - len(mark))) + mark)[:budget]

    def _settle(self, keep: int) -> None:
        text = self._latest
        if "\r" in text:
            text = _REDRAW.sub("", _REDRAW_BELOW.sub("", text))
        settled = max(0, len(text) - keep)
        self._without_redraws.write(text[:settled])
        self._latest = text[settled:]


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
