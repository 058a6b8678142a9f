"""How our sandboxes are told from the rest of a team's: by their name, and by an owner's label.

The SDK cannot set briq's own labels, so the owner travels as a plain variable, which the listing shows.
"""

from __future__ import annotations

import re
import secrets

OWNER_VARIABLE = "SMOLAGENTS_BRIQ_OWNER"
_NAME = re.compile(r"smolagents-[0-9a-f]{16}")
_OWNER = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def new_name() -> str:
    return f"smolagents-{secrets.token_hex(8)}"


def is_our_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check_owner(owner: object) -> str | None:
    if owner is None:
        return None
    if not isinstance(owner, str):
        raise TypeError(f"owner must be a str, not {owner!r}")
    if not _OWNER.fullmatch(owner):
        raise ValueError(
            "owner must be 1 to 63 ASCII letters, digits, dots, hyphens and underscores, "
            f"starting with a letter or digit, not {owner!r}"
        )
    return owner
