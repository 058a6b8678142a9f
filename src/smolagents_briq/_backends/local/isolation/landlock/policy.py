"""What the host tells the warden."""

from __future__ import annotations

from typing import NamedTuple


class Policy(NamedTuple):  # Importing dataclasses would add a fifth to the warden's start.
    """The guest's command and all that it may reach. It travels as JSON.

    The guest starts in `root`, and the warden removes `folder` at the end. `writable` holds real paths, and
    `given` the folders that the guest must be able to read. `proxy` is the descriptor that `Plan` describes.
    """

    argv: list[str]
    variables: dict[str, str]
    folder: str
    root: str
    writable: list[str]
    given: list[str]
    made_up_files: dict[str, str]
    network: bool
    proxy: int | None
    proxy_port: int
    uses_placeholders: bool  # Whether Landlock cannot tell where a socket may lead. See `sockets`.
    guest_ruleset: int  # A descriptor, as the next is.
    warden_ruleset: int
    filter_program: str  # In hexadecimal.
    filter_flags: int
    numbers: dict[str, int]  # Of the system calls that the warden makes or answers, on this architecture.

    def __repr__(self) -> str:
        return f"<Policy for {self.folder}>"  # The variables may hold secrets.
