"""What the codec of each kind of value works with: nested values, attached bytes, and the limits on both."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..parsing import Buffer, Malformed, dump_json, dump_json_in_pieces, expect, parse_json
from .format import MAX_COLUMNS, Allowance, TooLarge

_OVERSHOOT = 100_000  # An answer that is over by fewer characters is encoded, so that its exact size can be told.
_LONG_LIST = 100_000
_SAMPLE_STEP = 1000
_MAX_GROWTH = 8  # how many times the size limit the nulls in a value may take in memory


class Writer(abc.ABC):
    """Collects a value's attachments, counts them against the allowance, and knows its place in the value."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.modules: set[str] = set()  # what the other end needs to decode the value
        self._attachments: list[Buffer] = []
        self._size = 0
        self._pixels = 0
        self._chars = 0  # the least that the JSON being built can take
        self._max_chars = allowance.chars
        self._path: list[object] = []

    @abc.abstractmethod
    def node(self, value: Any) -> Any:
        """The JSON node for any value."""

    def child(self, step: object, value: object) -> Any:
        self._path.append(step)
        node = self.node(value)
        self._path.pop()
        return node

    def items(self, values: Any) -> list[Any]:
        self.count_chars(2 * len(values))  # Each item takes a character and a comma.
        if type(values) is list and len(values) > _LONG_LIST:
            self._check_numbers(values)
        return [self.child(index, value) for index, value in enumerate(values)]

    def _check_numbers(self, values: list[Any]) -> None:
        """Measuring a long list of numbers is costly, so it is done only if a sample says that it will not fit."""
        if _SAMPLE_STEP * _chars_of_numbers(values[::_SAMPLE_STEP]) > self.allowance.size - self._size:
            chars = 0
            for start in range(0, len(values), _LONG_LIST):
                chars += _chars_of_numbers(values[start : start + _LONG_LIST])
                self.check_size(chars)

    def attach(self, data: Buffer) -> int:
        self.reserve(len(data))
        self._attachments.append(data)
        return len(data)

    def attach_json(self, build: Callable[[], Any]) -> int:
        """Attach a part of the document, which then counts in bytes and not in characters."""
        position = len(self._attachments)
        outer, self._chars, self._max_chars = (self._chars, self._max_chars), 0, None
        document = dump_json_in_pieces(build())
        self._chars, self._max_chars = outer
        self.reserve(len(document))
        self._attachments.insert(position, document)  # it is read before the attachments that it mentions
        return len(document)

    def attach_items(self, values: list[Any]) -> int:
        return self.attach_json(lambda: self.items(values))

    @contextmanager
    def inside(self, step: object) -> Iterator[None]:
        self._path.append(step)
        yield
        self._path.pop()  # not after an error, whose place it gives

    def count_chars(self, count: int) -> None:
        """Count JSON while it is being built, so that a value far over its limit is refused at once."""
        self.check_chars(count)
        self._chars += count

    def check_chars(self, count: int) -> None:
        """Raise `TooLarge` if this much more JSON would be far too much."""
        chars = self._chars + count
        if self._max_chars is None:
            self.check_size(chars)
        elif chars > self._max_chars + _OVERSHOOT:
            self._refuse_chars(f"at least {chars:,}")

    def _refuse_chars(self, count: str) -> NoReturn:
        self._path.clear()  # The fault is with the whole value, and not with the part that came last.
        raise TooLarge(
            f"is {count} characters of JSON, over the limit of {self._max_chars:,} (answer_chars). "
            "Return less, or write it to a file."
        )

    def reserve(self, size: int) -> None:
        self.check_size(size)
        self._size += size

    def check_size(self, size: int) -> None:
        """Raise `TooLarge` if this many more bytes would be too many."""
        if self._size + size > self.allowance.size:
            limit = "transfer_bytes" if self.allowance.trusted else "value_bytes"
            raise TooLarge(
                f"takes at least {self._size + size:,} bytes, over the limit of {self.allowance.size:,} ({limit}). "
                "Use less of it, or a file."
            )

    def reserve_pixels(self, count: int) -> None:
        self._pixels += count
        if self._pixels > self.allowance.pixels:
            raise TooLarge(
                f"makes {self._pixels:,} pixels, over the limit of {self.allowance.pixels:,} "
                "(image_pixels). Use a smaller image."
            )


def _chars_of_numbers(values: list[Any]) -> int:
    numbers = [each for each in values if type(each) is float or (type(each) is int and each.bit_length() <= 64)]
    return len(dump_json(numbers)) - len("[]")


class Reader(abc.ABC):
    """Hands out a value's attachments in order, each once, and counts pixels against the allowance."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self._unread = memoryview(b"")
        self._columns = 0
        self._memory = 0
        self._pixels = 0

    @abc.abstractmethod
    def value(self, node: Any) -> Any:
        """The value for any JSON node."""

    def items(self, nodes: object) -> list[Any]:
        return [self.value(node) for node in expect(nodes, list)]

    def take(self, size: object) -> memoryview:
        count = expect(size, int)
        if not 0 <= count <= len(self._unread):
            raise Malformed("an attachment is missing")
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def take_json(self, size: object) -> Any:
        return parse_json(self.take(size), self.allowance.trusted)

    def take_items(self, size: object) -> list[Any]:
        return self.items(self.take_json(size))

    def reserve_column(self) -> None:
        self._columns += 1
        if self._columns > MAX_COLUMNS and not self.allowance.trusted:
            raise Malformed(f"the tables have more than {MAX_COLUMNS:,} columns")

    def reserve_memory(self, size: int) -> None:
        """Count memory that no bytes have paid for: a null travels as one byte, however wide its column is."""
        self._memory += size
        if self._memory > _MAX_GROWTH * self.allowance.size:
            raise Malformed("the nulls and repeated values in the tables would take too much memory")

    def check_printable(self, table: Any) -> Any:
        """CodeAgent prints an answer, and a table can hold what it cannot print, such as a zoned year 200,000."""
        if self.allowance.chars:
            try:
                repr(table)
            except Exception as error:
                raise Malformed(f"the table cannot be printed ({error!r:.200})") from None
        return table

    def reserve_pixels(self, count: int) -> None:
        self._pixels += count
        if self._pixels > self.allowance.pixels:
            raise Malformed("the images are over their limit of pixels")
