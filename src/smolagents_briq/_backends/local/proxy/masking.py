"""Putting placeholders back where a response echoes a secret. This module does no I/O."""

from __future__ import annotations

import base64
import html
import json
import zlib
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from .messages import ProxyError

_PIECE_BYTES = 2**16
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_GO_ESCAPES = {ord(each): rf"\u{ord(each):04x}" for each in "<>&"}
_SHORTEST_BASE64 = 8  # A shorter run would turn up by chance.


def echoes(value: str, placeholder: str) -> dict[bytes, bytes]:
    """The ways in which servers write a header's value back, each with what the code sees in its place."""
    forms = set()
    for text in (value, value.encode().decode("latin-1")):  # Many servers read headers as Latin-1.
        forms |= {text, html.escape(text), quote(text), quote(text, safe=""), quote_plus(text)}
        for in_json in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
            forms |= {in_json, in_json.replace("/", r"\/"), in_json.translate(_GO_ESCAPES)}  # PHP's way, and Go's
    swaps = {form.encode(): placeholder.encode() for form in forms}
    for offset in range(3):
        if len(run := _in_base64(value, offset)) >= _SHORTEST_BASE64:
            for form in (run, run.replace(b"/", rb"\/"), run.translate(bytes.maketrans(b"+/", b"-_"))):
                swaps[form] = _in_base64(placeholder, offset)
    return swaps


def _in_base64(text: str, offset: int) -> bytes:
    """The characters that depend on this text alone, when it starts that far into a group of three bytes."""
    data = bytes(offset) + text.encode()
    return base64.b64encode(data)[(offset * 8 + 5) // 6 : len(data) * 8 // 6]


class Mask:
    """Replaces each key of `swaps` in one response, however that is split up.

    Only an end that could be the start of a key is held back. No key has a line break, so a stream's events and
    lines leave as they come.
    """

    def __init__(self, swaps: dict[bytes, bytes]) -> None:
        self._swaps = swaps
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        """Mask a text that is complete, and no part of the stream."""
        return self._replace(data, is_last=True)[0] if any(form in data for form in self._swaps) else data

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        masked, self._held = self._replace(self._held + data, is_last=is_last)
        return masked

    def _replace(self, data: bytes, *, is_last: bool) -> tuple[bytes, bytes]:
        """What is settled, with the earliest and then the longest keys replaced, and what is not."""
        parts, done = [], 0
        settled = len(data) if is_last else self._start_of_unfinished(data, 0)
        found = [(start, form) for form in self._swaps for start in _places(form, data)]
        for start, form in sorted(found, key=lambda match: (match[0], -len(match[1]))):
            if done <= start < settled:
                parts += [data[done:start], self._swaps[form]]
                done = start + len(form)
                if done > settled:
                    settled = self._start_of_unfinished(data, done)
        return b"".join([*parts, data[done:settled]]), data[settled:]

    def _start_of_unfinished(self, data: bytes, earliest: int) -> int:
        view = memoryview(data)
        starts = (
            start
            for form in self._swaps
            for start in _places(form[:1], data, max(earliest, len(data) - len(form) + 1))
            if form.startswith(view[start:])
        )
        return min(starts, default=len(data))


class MaskedBody:
    """A body as the code gets it: decompressed, and then masked. Raises `ProxyError` if it cannot be read."""

    def __init__(self, mask: Mask, encodings: list[bytes]) -> None:
        encodings = [each for each in encodings if each != b"identity"]
        if encodings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise ProxyError(
                502,
                "The server was asked not to compress its response, and did so in a way that the sandbox's proxy "
                "cannot search for secrets. Only gzip and deflate can be read.",
            )
        self.is_compressed = bool(encodings)
        self._mask = mask
        self._member: zlib._Decompress | None = None  # A gzip stream may have several.

    def feed(self, data: bytes) -> Iterator[bytes]:
        return map(self._mask.feed, self._decompress(data) if self.is_compressed else [data])

    def finish(self) -> bytes:
        if self._member:
            raise ProxyError(502, "The server's compressed response is cut short.")
        return self._mask.feed(b"", is_last=True)

    def _decompress(self, data: bytes) -> Iterator[bytes]:
        has_more = False
        while data or has_more:
            member = self._member = self._member or zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = member.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise ProxyError(502, "The server's compressed response is damaged.") from None
            if member.eof:
                data, has_more, self._member = member.unused_data, False, None
            else:
                data, has_more = member.unconsumed_tail, len(piece) == _PIECE_BYTES
            yield piece


def _places(form: bytes, data: bytes, start: int = 0) -> Iterator[int]:
    while (start := data.find(form, start)) >= 0:
        yield start
        start += 1
