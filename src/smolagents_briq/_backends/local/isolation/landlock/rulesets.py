"""The Landlock rules, for the guest and for the warden itself."""

from __future__ import annotations

import os
from contextlib import suppress

from landlockpy import AccessFS, AccessNet, Ruleset, Scope
from landlockpy.flags import fs_for_abi, net_for_abi, scope_for_abi

_READ_FILE = AccessFS.READ_FILE | AccessFS.EXECUTE
_USE_DEVICE = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx")


def for_guest(abi: int, readable: list[str], writable: list[str], network: bool) -> Ruleset:
    everything = fs_for_abi(abi)
    scopes, ports = scope_for_abi(abi), net_for_abi(abi)
    if network:
        scopes, ports = scopes & Scope.SIGNAL, AccessNet.NONE
    rules = Ruleset(handled_fs=everything, handled_net=ports, scoped=scopes, best_effort=False)
    for path in readable:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            rules.allow_path(path, _READ_FILE | AccessFS.READ_DIR if os.path.isdir(path) else _READ_FILE)
    for path in writable:
        rules.allow_path(path, everything & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.IOCTL_DEV))
    for path in filter(os.path.exists, _DEVICES):
        rules.allow_path(path, _USE_DEVICE)
    rules.allow_path("/proc", AccessFS.READ_DIR)  # The broker opens the files there that the guest may read.
    return rules


def for_warden(abi: int, writable: list[str], folder: str) -> Ruleset:
    """The warden binds sockets and sends signals for the guest, so it is held to the guest's bounds in those."""
    # Any ruleset forbids moving a file between folders, for the guest as well, unless it grants REFER.
    handled = AccessFS.MAKE_SOCK | AccessFS.REFER
    scopes = scope_for_abi(abi) & Scope.SIGNAL
    rules = Ruleset(handled_fs=handled, handled_net=AccessNet.NONE, scoped=scopes, best_effort=False)
    for path in writable:
        rules.allow_path(path, handled)
    rules.allow_path(folder, AccessFS.REFER)  # Removing a deep tree moves its folders.
    return rules
