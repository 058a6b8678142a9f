"""The few C functions for which Python has no binding, or has one only in some builds."""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import suppress

from seccompy import syscall_nr

from .call import error

_PR_CAPBSET_DROP = 24
_CAPABILITY_VERSION_3 = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        raise error(ctypes.get_errno())
    return result


def memory_file(name: str) -> int:
    return call("syscall", syscall_nr("memfd_create"), os.fsencode(name), 0)


def drop_capabilities() -> None:
    """No program regains them, even as root, once Landlock has set no_new_privs."""
    with suppress(OSError):  # This ends after the last capability, or at once for a user who has none.
        for capability in range(64):
            call("prctl", _PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), bytes(24))
