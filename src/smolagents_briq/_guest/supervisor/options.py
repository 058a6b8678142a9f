"""What a backend asks of its supervisor."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    """Limits, of which zero means none, and the user's folders. It travels as JSON.

    `mounts` gives, by name, where that folder is. It gets a link in the working folder, unless it is there already.
    """

    memory_mb: int = 0
    total_memory_mb: int = 0
    max_processes: int = 0
    silence_seconds: float = 0  # after so long with no word from the host, the stream counts as ended
    reports_usage: bool = False  # for a host that cannot see the processes itself
    is_workdir: bool = False
    mounts: dict[str, str] = field(default_factory=dict)
