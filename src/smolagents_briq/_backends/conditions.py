"""What a backend tells the core about its sandboxes, so that the model can be told in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What the code will meet in a sandbox. A limit of None is one that the backend does not set.

    Attributes:
        network: With "listed", the code reaches only `hosts`. With "unknown", it has what its machine has.
        hosts: The entries as the user wrote them, where "*" is every public host.
        confines_files: Whether the code can write only in its own folders.
        mounts: The names of the read-only folders in the working folder.
        secrets: By each variable's name, the only hosts for which it works, if there is such a list.
        preloaded: The modules that are imported before the code starts.
    """

    network: Literal["closed", "listed", "open", "unknown"]
    hosts: Sequence[str] = ()
    memory_mb: int | None = None
    total_memory_mb: int | None = None
    disk_mb: int | None = None
    cpu_seconds: float | None = None
    confines_files: bool = False
    mounts: Sequence[str] = ()
    secrets: Mapping[str, Sequence[str]] = field(default_factory=dict)
    preloaded: Sequence[str] = ()
