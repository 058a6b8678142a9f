"""A change in git's patch format, as text that cannot mislead whoever reads it.

Names are quoted. Contents that a terminal would act on, or that are not UTF-8, go in a binary patch. So that they
cannot hide there, a comment above it shows their lines with escapes; git skips what stands between two patches.
"""

from __future__ import annotations

import base64
import io
import os
import re
import string
import zlib
from collections.abc import Iterator

from .applying import Change
from .matching import LineMatcher

MAX_TEXT_BYTES = 8 * 2**20

_MODES = {"file": "100644", "executable": "100755", "link": "120000"}
_NO_DIGEST = "0" * 40
_SNIFFED_BYTES = 8000  # git calls a file binary if these hold a NUL
_LINE_BYTES = 52  # of a binary patch, in which a letter gives each line's length
_LENGTHS = " " + string.ascii_uppercase + string.ascii_lowercase
_ESCAPES = {ord(char): f"\\{letter}" for char, letter in zip('\a\b\t\n\v\f\r"\\', 'abtnvfr"\\', strict=True)}
_QUOTING = {byte: f"\\{byte:03o}" for byte in range(256) if not 32 <= byte < 127} | _ESCAPES
# Controls, other breaks of a line than LF and CRLF, marks that reorder text, and bytes that are not UTF-8.
_UNSAFE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]|\r(?!\n)")


def is_text(data: bytes) -> bool:
    return len(data) <= MAX_TEXT_BYTES and b"\0" not in data[:_SNIFFED_BYTES]


def format_patch(change: Change, old_text: bytes | None) -> str:
    """`old_text` is None if the old version is not text."""
    path, old, new, data = change
    if old and new and (old.kind == "link") != (new.kind == "link"):
        return format_patch(Change(path, old, None, b""), old_text) + format_patch(change._replace(old=None), b"")
    before, after = _quote(f"a/{path}"), _quote(f"b/{path}")
    header = f"diff --git {before} {after}\n{_describe_modes(change)}"
    digests = old.digest if old else _NO_DIGEST, new.digest if new else _NO_DIGEST
    if digests[0] == digests[1]:
        return header
    mode = f" {_MODES[old.kind]}" if old and new and old.kind == new.kind else ""
    comment = ""
    # A NUL that is put into a text must not hide the rest of the change.
    if old_text is not None and (is_text(data) or (old_text and len(data) <= MAX_TEXT_BYTES)):
        hunks = b"".join(_hunks(old_text, data)).decode(errors="surrogateescape")
        if not _UNSAFE.search(hunks):
            end = "\t" if " " in path else ""
            names = f"--- {before + end if old else '/dev/null'}\n+++ {after + end if new else '/dev/null'}\n"
            return f"{header}index {digests[0]:.7}..{digests[1]:.7}{mode}\n{names if hunks else ''}{hunks}"
        shown = _UNSAFE.sub(_escape, hunks).removesuffix("\n").replace("\n", "\n# ")
        comment = f"# The binary patch of {after} makes this change, shown with escapes:\n# {shown}\n"
    undoing = "" if old_text is None else _literal(old_text)
    return f"{comment}{header}index {digests[0]}..{digests[1]}{mode}\nGIT binary patch\n{_literal(data)}{undoing}"


def _quote(name: str) -> str:
    quoted = os.fsencode(name).decode("latin-1").translate(_QUOTING)
    return name if quoted == name else f'"{quoted}"'


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code < 0x80 or code >= 0xDC80 else f"\\u{code:04x}"


def _describe_modes(change: Change) -> str:
    old, new = (_MODES[version.kind] if version else "" for version in (change.old, change.new))
    if old and new:
        return "" if old == new else f"old mode {old}\nnew mode {new}\n"
    return f"deleted file mode {old}\n" if old else f"new file mode {new}\n"


def _hunks(old_text: bytes, new_text: bytes) -> Iterator[bytes]:
    old, new = io.BytesIO(old_text).readlines(), io.BytesIO(new_text).readlines()
    for group in LineMatcher(old, new).get_grouped_opcodes():
        yield b"@@ -%b +%b @@\n" % (_range(group[0][1], group[-1][2]), _range(group[0][3], group[-1][4]))
        for tag, old_start, old_end, new_start, new_end in group:
            yield _marked(b" " if tag == "equal" else b"-", old[old_start:old_end])
            if tag != "equal":
                yield _marked(b"+", new[new_start:new_end])


def _range(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    if not lines:
        return b""
    return mark + mark.join(lines) + (b"" if lines[-1].endswith(b"\n") else b"\n\\ No newline at end of file\n")


def _literal(data: bytes) -> str:
    packed, text = zlib.compress(data, 1), io.StringIO()
    for start in range(0, len(packed), _LINE_BYTES):
        line = packed[start : start + _LINE_BYTES]
        text.write(f"{_LENGTHS[len(line)]}{base64.b85encode(line, pad=True).decode()}\n")
    return f"literal {len(data)}\n{text.getvalue()}\n"
