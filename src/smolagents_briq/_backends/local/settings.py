"""A local backend's arguments, once they have been checked."""

from __future__ import annotations

from dataclasses import dataclass, field

from .proxy.allowlist import Allowlist


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `LocalBackend` hands to each of its sandboxes. `variables` holds both `env` and `secret_env`."""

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
    secrets: list[str] = field(repr=False)
