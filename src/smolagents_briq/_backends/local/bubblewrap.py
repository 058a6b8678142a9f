"""The bubblewrap command for a local sandbox: an empty root, and only what Python needs mounted in it."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._errors import SetupError
from ..protocol import GUEST_FOLDERS, PACKAGE

HOME = "/sandbox"
GUEST = "/smolagents-briq"
OR_UNISOLATED = "For code that you trust, LocalBackend(isolation='none') runs without it."

# Not all of /usr: applications live in /usr/src and /usr/local.
_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr/local/bin", "/usr/local/lib"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/etc/ssl/certs", "/etc/pki/tls/certs"),
    "/etc/pki/ca-trust",
)
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")


@dataclass(frozen=True)
class Interpreter:
    version: list[int]
    executable: str
    prefix: str
    base_prefix: str
    sites: list[str]
    user_site: str


@functools.cache
def inspect_interpreter(python: str) -> Interpreter:
    try:
        script = str(Path(__file__).with_name("layout.py"))
        output = subprocess.run([python, "-E", script], capture_output=True, check=True, timeout=30).stdout
        interpreter = Interpreter(**json.loads(output.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        words = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-2000:]
        raise SetupError(
            f"{python} does not run as Python: {words or error}. Check LocalBackend's python=."
        ) from None
    if interpreter.version < [3, 10]:
        raise SetupError(f"{python} is older than Python 3.10. Give LocalBackend a newer python=.")
    return interpreter


def command(interpreter: Interpreter, network: bool, memory_mb: int, hosts: int) -> list[str]:
    """All of it up to the program. `hosts` is a descriptor from which to read an offline /etc/hosts."""
    program = shutil.which("bwrap") if sys.platform == "linux" else None
    if program is None:
        raise SetupError(
            "The local sandbox needs bubblewrap, on Linux: `apt install bubblewrap`, or your system's "
            f"equivalent. {OR_UNISOLATED}"
        )
    words = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session"]
    # As process 1 the supervisor cannot be stopped or killed by the code, and its exit ends everything.
    words += ["--as-pid-1", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    words += ["--disable-userns"] * _can_disable_userns(program)  # in one, the code could mount its own tmpfs
    for path, megabytes in ((HOME, memory_mb), ("/tmp", memory_mb / 4), ("/dev/shm", memory_mb / 4)):
        words += ["--size", str(int(megabytes * 2**20)), "--tmpfs", path]
    words += ["--share-net"] if network else ["--ro-bind-data", str(hosts), "/etc/hosts"]
    mounted = [*_SYSTEM, *(_NETWORK if network else ()), *_interpreter_paths(interpreter)]
    for path in dict.fromkeys(mounted):
        words += ["--ro-bind-try", path, path]
    for link, target in _links(interpreter.executable):
        if not any(Path(link).is_relative_to(path) for path in mounted):
            words += ["--symlink", target, link]
    for folder in GUEST_FOLDERS:
        words += ["--ro-bind", str(PACKAGE / folder), f"{GUEST}/{folder}"]
    for path in ("/proc", "/dev", "/"):
        words += ["--remount-ro", path]
    return [*words, "--chdir", HOME, "--"]


def _interpreter_paths(interpreter: Interpreter) -> Iterator[str]:
    """Parts of the prefixes, never the whole: a virtual environment may be a project's own folder."""
    names = ["bin", "lib", "lib64", "include"]
    if Path(interpreter.base_prefix, "conda-meta").is_dir():
        names += ["share", "ssl", "etc/fonts"]
    for base in (interpreter.base_prefix, os.path.realpath(interpreter.base_prefix)):
        yield from (os.path.join(base, name) for name in names)
    yield from (os.path.join(interpreter.prefix, name) for name in ("bin", "pyvenv.cfg"))
    yield from filter(None, [*interpreter.sites, interpreter.user_site])


def _links(path: str) -> Iterator[tuple[str, str]]:
    """Each step from an executable to the real file, as a link straight to that."""
    real = os.path.realpath(path)
    while path != real:
        yield path, real
        path = os.path.normpath(Path(path).parent / os.readlink(path)) if os.path.islink(path) else real


@functools.cache
def _can_disable_userns(program: str) -> bool:
    """bubblewrap can from 0.8, unless it is installed setuid."""
    usage = subprocess.run([program, "--help"], capture_output=True, timeout=30).stdout
    return b"--disable-userns" in usage and not os.stat(program).st_mode & 0o4000
