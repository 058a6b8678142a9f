"""What an isolation is asked for, and what it answers with."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..interpreter import Interpreter

PROXY_PORT = 3128
OR_UNISOLATED = "For code that you trust, LocalBackend(isolation='none') runs without isolation."
_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A module of the guest to run, and what it may reach besides the system's programs and its interpreter.

    It starts in a private, empty folder. `readable` and `writable` are host paths, which keep their names.
    With `proxy`, 127.0.0.1:PROXY_PORT leads to a listening socket, whose descriptor is sent over `proxy`.
    """

    interpreter: Interpreter
    arguments: Sequence[str]
    memory_mb: int
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    network: bool = False
    proxy: socket.socket | None = None

    def environment(self, root: Path) -> dict[str, str]:
        """All of the guest's variables, given the path at which it sees its private folder."""
        variables = {
            "PATH": f"{os.path.dirname(self.interpreter.executable)}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(root / "home"),
            "USER": "sandbox",
            "LANG": "C.UTF-8",
            # Each arena and each BLAS thread reserves address space, which memory_mb counts.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": str(min(os.cpu_count() or 1, 4)),
        }
        if self.interpreter.user_site:
            variables["PYTHONPATH"] = self.interpreter.user_site
        if not (self.network or self.proxy):
            variables["PIP_NO_INDEX"] = "1"  # pip then fails at once, and not after five retries.
        elif bundle := next(filter(os.path.exists, _CA_BUNDLES), None):
            variables["PIP_CERT"] = bundle
        return {**variables, **self.variables}


@dataclass(frozen=True)
class Command:
    """A process to start on the host. `folder` is one that was made for it, to be removed after it."""

    argv: list[str]
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    descriptors: Sequence[int] = ()
    folder: Path | None = None


class Isolation(Protocol):
    """One kind of isolation. Creating it blocks, and raises `SetupError` if this machine cannot provide it."""

    name: str

    def command(self, plan: Plan, files: ExitStack) -> Command:
        """Blocks. `files` is closed once the process has started."""

    def advice(self, stderr: str) -> str:
        """What to do about a start that failed with this text, if the isolation is to blame."""


def descriptor_with(data: bytes, files: ExitStack) -> int:
    """A nameless file to hand to a child. Unlike its arguments, other users cannot read that."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    file.write(data)
    file.seek(0)
    return file.fileno()
