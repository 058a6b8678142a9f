"""Deadlines and sizes."""

from __future__ import annotations

import dataclasses
import numbers
import sys

_MIB = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Deadlines in seconds, and sizes. Raises `ValueError` for any that is not positive and finite."""

    create_timeout: float = 120
    install_timeout: float = 60
    boot_timeout: float = 30
    transfer_timeout: float = 120
    host_tool_timeout: float = 300
    cleanup_timeout: float = 90
    code_bytes: int = 8 * _MIB
    output_chars: int = 65_536
    answer_chars: int = 65_536
    value_bytes: int = 32 * _MIB
    image_pixels: int = 25_000_000
    transfer_bytes: int = 100 * _MIB
    snapshot_bytes: int = 512 * _MIB
    host_tool_calls: int = 1000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check = check_seconds if name.endswith("_timeout") else check_count
            object.__setattr__(self, name, check(name, value))


def check_seconds(name: str, value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or value <= 0
        or not value <= sys.float_info.max
    ):
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return value if isinstance(value, int) else float(value)


def check_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
