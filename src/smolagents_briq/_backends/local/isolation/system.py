"""What isolated code sees of this machine's system, whichever isolation is in use."""

from __future__ import annotations

from .plan import Plan

# Not all of /usr, because applications live in /usr/src and /usr/local.
_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr/local/bin", "/usr/local/lib"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/etc/ssl/certs", "/etc/pki/tls/certs"),
    "/etc/pki/ca-trust",
)
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")


def readable_paths(plan: Plan) -> list[str]:
    """Some of them may not exist."""
    paths = [*_SYSTEM, *plan.interpreter.paths(), *plan.readable]
    if plan.network:
        paths += _NETWORK
    return list(dict.fromkeys(paths))


def made_up_files(plan: Plan) -> dict[str, str]:
    """The text of the files that programs look up, where the host's own would tell something private."""
    files = {}
    if not plan.network:
        files["/etc/hosts"] = "127.0.0.1 localhost sandbox\n"
    return files
