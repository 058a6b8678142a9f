"""Making text that points into a saved sandbox's folders point into this sandbox's."""

from __future__ import annotations

import os
import pickle
import pickletools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..._wire.parsing import Buffer, Malformed
from .folders import HOME, SYSTEM_TEMPORARY, TEMPORARY

_OPCODES: dict[int, Any] = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8")
# By how pickletools marks it, the size of the count that comes before an argument of any length.
_COUNT_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_BINARY = re.compile(rb"[\x00-\x08]|\A%PDF")  # Such data may hold lengths and offsets, which a move would spoil.


class Moves:
    """Replaces each old path with its new one, where it is not just a part of a longer name."""

    def __init__(self, paths: Mapping[str, str], only_whole: Collection[str] = ()) -> None:
        """A path in `only_whole`, such as /tmp, is too common to be replaced inside a longer text."""
        self._paths = {os.fsencode(old): os.fsencode(new) for old, new in paths.items()}
        moved = [re.escape(old) for old, new in self._paths.items() if old != new]
        self._any = re.compile(b"|".join(moved)) if moved else None
        inside = sorted(self._paths.keys() - set(map(os.fsencode, only_whole)), key=len, reverse=True)
        choices = b"|".join(map(re.escape, inside)) or rb"(?!)"
        # A compiler's option may come straight before a path, as in -I/work/include.
        self._pattern = re.compile(rb"(?:(?<![\w.])|(?<=-[A-Za-z]))(?:%b)(?![\w\x80-\xff-]|\.\w)" % choices)

    @classmethod
    def between(cls, old: Mapping[str, str], new: Mapping[str, str], members: Collection[str]) -> Moves:
        """`old` and `new` have each folder's path by its name, and `members` the names in the archive."""
        new = {SYSTEM_TEMPORARY: new[TEMPORARY], **new} if TEMPORARY in new else new
        paths = {path: new[name] for name, path in old.items() if name in new}
        # What a text says of /tmp or /root need not be about the sandbox. So only the paths of saved files move.
        common = {
            name: old[name] for name in (HOME, TEMPORARY, SYSTEM_TEMPORARY) if old.get(name, "").count("/") == 1
        }
        for top, _, name in (member.partition("/") for member in members if member.count("/") == 1):
            if top in common and top in new:
                paths[f"{old[top]}/{name}"] = f"{new[top]}/{name}"
        return cls(paths, common.values())

    def are_in(self, data: Buffer) -> bool:
        return bool(self._any and self._any.search(data))

    def in_text(self, text: bytes) -> bytes:
        return self._paths.get(text) or self._pattern.sub(lambda match: self._paths[match[0]], text)

    def in_pickles(self, data: memoryview) -> Iterator[Buffer]:
        """The pickles with their texts changed. Nothing is unpickled, and a frame with no path is not read."""
        if not self._any:
            yield data
            return
        for name, whole, argument in _split(data):
            if name == "FRAME" and self.are_in(argument):
                frame = b"".join(self._change(*part) for part in _split(argument))
                yield pickle.FRAME + len(frame).to_bytes(8, "little") + frame
            else:
                yield self._change(name, whole, argument)

    def _change(self, name: str, whole: memoryview, argument: memoryview) -> Buffer:
        is_encoded_text = name in _BYTES and not _BINARY.search(argument)
        if not ((name in _TEXTS or is_encoded_text) and self.are_in(argument)):
            return whole
        text = self.in_text(bytes(argument))
        return (
            (pickle.BINBYTES8 if is_encoded_text else pickle.BINUNICODE8) + len(text).to_bytes(8, "little") + text
        )


def _split(data: memoryview) -> Iterator[tuple[str, memoryview, memoryview]]:
    """Each instruction's name, all its bytes, and its argument. That of a frame is the instructions in it."""
    start = 0
    while start < len(data):
        opcode = _OPCODES.get(data[start])
        size = opcode.arg.n if opcode and opcode.arg else 0
        if opcode is None or size == pickletools.UP_TO_NEWLINE:
            raise Malformed("its variables are not pickles of protocol 5")
        first = start + 1
        if count_size := 8 if opcode.name == "FRAME" else _COUNT_SIZES.get(size):
            size, first = int.from_bytes(data[first : first + count_size], "little"), first + count_size
        yield opcode.name, data[start : first + size], data[first : first + size]
        start = first + size
