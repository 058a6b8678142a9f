"""Making text safe to print, and fitting it into a budget."""

from __future__ import annotations

import re
from collections.abc import Iterable

DETAIL_CHARS = 4000  # how much is kept of the output of an installer or of a dying process
TRACEBACK_CHARS = 2**16
FIGURE_SENT = "went to the application. You cannot see it."  # until the host attaches it to a step
_SHORTEST_SECRET = 4  # Hiding a shorter one would garble the text, and give it away too.


def is_printable(text: str) -> bool:
    """Whether the text is free of lone surrogates, which crash whoever writes it out."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def redact(text: str, secrets: Iterable[str], flags: int = 0) -> str:
    """Hide each secret. The longest goes first, since it may contain another."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = re.sub(re.escape(secret), "***", text, flags=flags)
    return text


def clip(text: str, budget: int) -> str:
    return join_ends(text, text, len(text), budget)


def join_ends(head: str, tail: str, total: int, budget: int) -> str:
    """Fit a text of `total` characters into the budget, keeping both ends and marking the cut."""
    if total <= budget:
        return head
    mark = "\n[... {:,} characters cut ...]\n"
    kept = max(0, budget - len(mark.format(total)))
    first = kept // 2
    return (head[:first] + mark.format(total - kept) + tail[len(tail) - (kept - first) :])[:budget]
