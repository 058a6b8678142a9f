"""What the backends share whose sandboxes cannot see this machine's files."""

from __future__ import annotations

import functools

import smolagents

from .._limits import Limits
from .protocol import GUEST_FOLDERS, KERNEL_REQUIREMENTS, PACKAGE, Needs, Record
from .usage import Usage


class RemoteSandbox:
    """The base of a `Sandbox` that has its own network and installs its own packages."""

    requirements: tuple[str, ...] = (
        f"smolagents=={smolagents.__version__}",
        "numpy>=1.26,<3",
        *KERNEL_REQUIREMENTS,
    )

    async def serve(self, record: Record) -> None:
        pass

    async def provide(self, needs: Needs, limits: Limits) -> Needs:
        return needs

    def take_notice(self) -> str:
        return ""

    def measure(self, usage: Usage) -> Usage:
        return usage


@functools.cache
def guest_files() -> dict[str, str]:
    """The guest's source, by each file's path in the package. It reads the disk."""
    paths = [path for folder in GUEST_FOLDERS for path in (PACKAGE / folder).rglob("*.py")]
    return {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in paths}
