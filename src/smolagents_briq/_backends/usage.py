"""What a sandbox has cost."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a sandbox has used, from its start until now or until it was destroyed.

    Attributes:
        cpu_seconds: The CPU time of all its processes, those that have exited and its own set-up included.
        peak_memory_mb: The most memory that they have held together, in MiB.
        actions: How many actions have been started.
        seconds: How long it has existed.
        cost_cents: What briq last said that it has cost. None on the other backends.
    """

    cpu_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    actions: int = 0
    seconds: float = 0.0
    cost_cents: float | None = None
