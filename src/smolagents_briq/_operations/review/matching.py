"""Which lines two texts share. difflib's own search can take hours on a file that the code has made for that."""

from __future__ import annotations

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator

_MAX_ROUNDS = 4


class LineMatcher(difflib.SequenceMatcher[bytes]):
    """A patience diff: it aligns the lines that are unique in both texts, and then does the same between those."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks = [difflib.Match(0, 0, 0)]
        for old_start, new_start, size in _shared_runs(self._old, self._new, 0, 0, _MAX_ROUNDS):
            last = blocks[-1]
            if (last.a + last.size, last.b + last.size) == (old_start, new_start):
                blocks[-1] = difflib.Match(last.a, last.b, last.size + size)
            elif size:
                blocks.append(difflib.Match(old_start, new_start, size))
        return [*blocks, difflib.Match(len(self._old), len(self._new), 0)]


def _shared_runs(
    old: list[bytes], new: list[bytes], old_start: int, new_start: int, rounds: int
) -> Iterator[tuple[int, int, int]]:
    """Where each run starts in either text, and its length. The lists are parts of the texts, from those starts."""
    head = _count_equal(old, new)
    yield old_start, new_start, head
    old, new, old_start, new_start = old[head:], new[head:], old_start + head, new_start + head
    tail = _count_equal(old[::-1], new[::-1])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    if old and new and rounds and (anchors := _anchors(old, new)):
        i = j = 0
        for next_i, next_j in [*anchors, (len(old), len(new))]:
            yield from _shared_runs(old[i:next_i], new[j:next_j], old_start + i, new_start + j, rounds - 1)
            i, j = next_i, next_j
    yield old_start + len(old), new_start + len(new), tail


def _count_equal(old: list[bytes], new: list[bytes]) -> int:
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest series of lines that occur once in each text, and in the same order in both."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == 1 and in_old[line] == 1}
    ends: list[int] = []  # for each length, the earliest place in `new` at which such a series ends
    pairs = []
    for i, line in enumerate(old):
        if (j := places.get(line)) is not None:
            length = bisect.bisect_left(ends, j)
            ends[length : length + 1] = [j]
            pairs.append((length, i, j))
    series: list[tuple[int, int]] = []
    for length, i, j in reversed(pairs):
        if length == len(ends) - len(series) - 1:
            series.append((i, j))
    return series[::-1]
