"""A local backend's arguments, once they have been checked."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..allowlist import Allowlist
from ..variables import Secret


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `LocalBackend` hands to each of its sandboxes.

    `variables` holds both `env` and `secret_env`, with a placeholder for each of `secrets`. `hidden` has the real
    values of all of `secret_env`.
    """

    python: str
    isolation: str
    network: bool | Allowlist
    install_network: bool
    memory_mb: int
    total_memory_mb: int | None
    cpu_seconds: float | None
    disk_mb: int | None
    workdir: str | None
    mounts: dict[str, str]
    variables: dict[str, str] = field(repr=False)
    hidden: list[str] = field(repr=False)
    secrets: dict[str, Secret]
