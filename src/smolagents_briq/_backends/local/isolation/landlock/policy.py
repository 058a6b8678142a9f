"""What the host tells the warden."""

from __future__ import annotations

from dataclasses import dataclass, field

# The Landlock ABI that first has each feature.
ABI_RENAME = 2
ABI_TRUNCATE = 3
ABI_UNIX_SOCKETS = 9


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The guest's command and all that it may reach. It travels as JSON.

    The guest starts in `root`, and the warden removes `folder` at the end. `writable` holds real paths.
    No Landlock feature newer than `abi` is used. `proxy` is the descriptor that `Plan` describes.
    """

    argv: list[str]
    variables: dict[str, str] = field(repr=False)
    folder: str
    root: str
    readable: list[str]
    writable: list[str]
    made_up_files: dict[str, str]
    network: bool
    proxy: int | None
    proxy_port: int
    abi: int

    @property
    def brokers_sockets(self) -> bool:
        """Whether the warden connects the guest's sockets, because Landlock cannot tell where they may lead."""
        return self.abi < ABI_UNIX_SOCKETS or self.proxy is not None
