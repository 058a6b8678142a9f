"""What an isolation is asked for, and what it answers with."""

from __future__ import annotations

import os
import re
import socket
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ...._guest.install.environment import BASE_SITES
from ..interpreter import Interpreter

PROXY_PORT = 3128
# A socket's path has at most 107 bytes. Our folders take 38 of them, and multiprocessing's names another 32.
_PLAIN_SHORT_PATH = re.compile(r"[\w/.-]{1,37}", re.ASCII)
_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS"),
)
_CERTIFICATES, _WGETRC = "certificates.pem", "wgetrc"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A module of the guest to run, and what it may reach besides the system's programs and its interpreter.

    It starts in a private, empty folder. `readable` and `writable` are host paths, which keep their names.
    `mounts` puts host folders, read-only, at paths below the private folder, if the isolation `can_mount`.
    With `proxy`, 127.0.0.1:PROXY_PORT leads to a listening socket, whose descriptor is sent over `proxy`.
    `certificates` are the authorities that its clients are to trust, if not their usual ones.
    """

    interpreter: Interpreter
    arguments: Sequence[str]
    memory_mb: int
    disk_mb: int | None = None  # the size of the private folder, if not `memory_mb`
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    mounts: Mapping[str, str] = field(default_factory=dict)
    network: bool = False
    proxy: socket.socket | None = None
    certificates: str = field(default="", repr=False)

    def trust_files(self, ours: Path) -> dict[str, str]:
        """The text of the files that `environment` names in `ours`. wget reads none of the usual variables."""
        files = {_CERTIFICATES: self.certificates, _WGETRC: f"ca_certificate = {ours / _CERTIFICATES}\n"}
        return {str(ours / name): text for name, text in files.items() if self.certificates}

    def environment(self, root: Path, loose_packages: Iterable[str], ours: Path = Path()) -> dict[str, str]:
        """All of the guest's variables, given where it sees its private folder, the loose packages and ours."""
        variables = {
            "PATH": f"{os.path.dirname(self.interpreter.executable)}:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),  # Beside the working folder, so that a file can be renamed into that.
            "USER": "sandbox",
            "EMAIL": "sandbox@localhost",  # Git makes no commit without one.
            "LANG": "C.UTF-8",
            BASE_SITES: os.pathsep.join([*loose_packages, *self.interpreter.sites]),
            # Arrow's own allocator and each BLAS thread take far more than they use, and memory_mb counts that.
            "ARROW_DEFAULT_MEMORY_POOL": "system",
            "OPENBLAS_NUM_THREADS": str(min(os.cpu_count() or 1, 4)),
        }
        if not (self.network or self.proxy):
            variables["PIP_NO_INDEX"] = "1"  # pip then fails at once, and not after five retries.
        elif self.certificates:
            variables |= dict.fromkeys(_CA_VARIABLES, str(ours / _CERTIFICATES))
            variables["SYSTEM_WGETRC"] = str(ours / _WGETRC)
        elif bundle := next(filter(os.path.exists, _CA_BUNDLES), None):
            variables["PIP_CERT"] = bundle
        return {**variables, **self.variables}

    def make_folder(self) -> Path:
        """A new private folder on the host: in its temporary folder, unless programs would trip over that one."""
        parents = [os.path.realpath(parent) for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp")]
        return Path(
            tempfile.mkdtemp(prefix="smolagents-local-", dir=next(filter(self._suits, parents), parents[0]))
        )

    def _suits(self, parent: str) -> bool:
        return bool(
            _PLAIN_SHORT_PATH.fullmatch(parent)
            and os.access(parent, os.W_OK)
            and not os.statvfs(parent).f_flag & getattr(os, "ST_NOEXEC", 0)
            and not any(Path(parent).is_relative_to(folder) for folder in (*self.readable, *self.writable))
        )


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
    can_mount: bool
    max_processes: int  # The guest's RLIMIT_NPROC, or zero to leave it as it is.

    def command(self, plan: Plan, files: ExitStack) -> Command:
        """Blocks. `files` is closed once the process has started."""


def descriptor_with(data: bytes, files: ExitStack) -> int:
    """A nameless file to hand to a child. Unlike its arguments, other users cannot read that."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    file.write(data)
    file.seek(0)
    return file.fileno()
