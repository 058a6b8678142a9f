"""What isolated code sees of this machine's system, whichever isolation is in use."""

from __future__ import annotations

import glob
import mimetypes
import os
from contextlib import suppress
from pathlib import Path

from ...._errors import SetupError
from . import cgroups
from .plan import Plan

# Not all of /usr, because applications live in /usr/src and /usr/local.
_PROGRAMS = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr/local/bin", "/usr/local/lib"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *("/usr/local/include", "/usr/local/share/fonts"),
)
_HARDWARE = ("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage")
# The parts of /etc that programs cannot do without, and that say nothing about the machine's users or services.
_SETTINGS = """
    ld.so.cache ld-musl-*.path alternatives fonts os-release debian_version protocols services shells timezone
    terminfo magic papersize locale.alias matplotlibrc ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs
    pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust ca-certificates crypto-policies ImageMagick-* R/Renviron
    R/ldpaths java*/*.cfg java*/*.properties java*/security
"""


def readable_paths(plan: Plan) -> list[str]:
    """Some of them may not exist."""
    paths = [*_PROGRAMS, *_HARDWARE, *map(str, mimetypes.knownfiles), *plan.interpreter.paths(), *plan.readable]
    for pattern in _SETTINGS.split():
        paths += glob.glob(f"/etc/{pattern}")
    if plan.network:
        paths.append("/etc/resolv.conf")
    return list(dict.fromkeys(paths))


def check_access(plan: Plan) -> None:
    """The code has none of root's powers, so it may be shut out of a folder that a host which is root can use."""
    if os.getuid() != 0:
        return
    read = os.R_OK | os.X_OK
    needs = dict.fromkeys([*plan.readable, *plan.mounts.values()], read)
    needs |= dict.fromkeys(plan.writable, read | os.W_OK)
    for folder, need in needs.items():
        for path, bits in [*((parent, os.X_OK) for parent in Path(folder).parents), (Path(folder), need)]:
            status = path.stat()
            shift = 3 if status.st_gid in (os.getgid(), *os.getgroups()) else 0
            if status.st_uid != 0 and (status.st_mode >> shift) & bits != bits:
                raise SetupError(
                    f"The code could not {'write in' if need & os.W_OK else 'read'} {folder}. {path} belongs to "
                    f"user {status.st_uid}, and the code runs as root without root's powers. Run your program as "
                    f"that user (in Docker, --user {status.st_uid}), or give the sandbox a copy that root owns."
                )


def made_up_files(plan: Plan, home: Path, hostname: str, user: int, group: int) -> dict[str, str]:
    """The text of the files that programs look up, where the host's own would tell something private."""
    hosts = ""
    if plan.network:
        with suppress(OSError):
            hosts = Path("/etc/hosts").read_text(errors="replace") + "\n"
    return {
        "/etc/hosts": f"{hosts}127.0.0.1 localhost {hostname}\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/passwd": f"sandbox:x:{user}:{group}:Sandbox:{home}:/bin/sh\n",
        "/etc/group": f"sandbox:x:{group}:\n",
        "/etc/gitconfig": "",
        **cgroups.made_up_files(plan.memory_mb),
    }
