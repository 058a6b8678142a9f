"""What only the code's text can tell a snapshot. A false clue costs little, so patterns are enough to find them."""

from __future__ import annotations

import re

_ASSIGNS = r"[ \t]*[-+*/|]?=(?!=)"
_MUTATES = r"\.(?:append|extend|insert|add|update|setdefault|pop|remove|discard|clear)\("
_PATTERNS = {
    "assigned": rf"(?<![\w.])(\w+(?:\.\w+)+){_ASSIGNS}",  # math.pi = 3
    "set": r"""(?:setattr|patch\.object)\([ \t]*([\w.]+),[ \t]*["'](\w+)["']""",  # setattr(math, "pi", 3)
    "patched": r"""\bpatch\([ \t]*["'](\w+(?:\.\w+)+)["']""",  # mock.patch("math.pi", 3)
    "mutated": rf"(?<![\w.])(\w+(?:\.\w+)+)(?:\[[^\]\n]{{1,200}}\]{_ASSIGNS}|{_MUTATES})",  # codes.table[1] = 2
    "descriptors": r"(?m)(?:^|;)[ \t]*([\w, ]{1,80})=[\w. ]{0,80}?\b(?:os\.(?:open|pipe|dup)|mkstemp|fileno)\(",
    "temporary": r"""["' ](/tmp/[\w.-]+)(?![\w./-])""",
    "error_handlers": r"""register_error\(\s*["']?([\w.:-]+)""",  # its name, or a variable that holds that
    "imported": r"(?:\bimport|\bfrom)[ \t]+(\w+)",
    "seeded": r"(seed)\w{0,20}\(|random\.(set_?state)\(",
}
# A source that has none of these texts is not searched for that kind.
_HINTS = {
    "set": ("setattr", "patch"),
    "patched": ("patch",),
    "descriptors": ("os.", "mkstemp", "fileno"),
    "temporary": ("/tmp/",),
    "error_handlers": ("register_error",),
    "seeded": ("seed", "state"),
}

Clues = dict[str, set[str]]


def find_clues(source: str) -> Clues:
    """What the source shows, by kind."""
    clues: Clues = {kind: set() for kind in _PATTERNS}
    for kind, pattern in _PATTERNS.items():
        if any(hint in source for hint in _HINTS.get(kind, (".", "import"))):
            clues[kind].update(".".join(filter(None, match.groups())) for match in re.finditer(pattern, source))
    return clues
