"""The few C functions for which Python has no binding, or has one only in some builds.

The warden starts with every sandbox, so it does without seccompy and landlockpy, which would double its start.
"""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import suppress

_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
_SECCOMP_SET_MODE_FILTER = 1
_INSTRUCTION_BYTES = 8
_PAGE_BYTES = 4096  # No page is smaller.

_libc = ctypes.CDLL(None, use_errno=True)
_ZERO, _ONE = ctypes.c_ulong(0), ctypes.c_ulong(1)
_IOVEC = struct.Struct("PN")
_page = ctypes.create_string_buffer(_PAGE_BYTES)
_page_iovec = _IOVEC.pack(ctypes.addressof(_page), _PAGE_BYTES)


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def call(name: str, *arguments: object) -> int:
    result: int = getattr(_libc, name)(*arguments)
    if result == -1:
        raise error(ctypes.get_errno())
    return result


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Up to `size` bytes of a process's memory. It stops at the end of the page, as the next may be missing."""
    theirs = _IOVEC.pack(address, min(size, _PAGE_BYTES - address % _PAGE_BYTES))
    count = _libc.process_vm_readv(thread, _page_iovec, _ONE, theirs, _ONE, _ZERO)
    if count == -1:
        raise error(ctypes.get_errno())
    return _page[:count]  # type: ignore[return-value]


def memory_file(name: str) -> int:
    return call("memfd_create", os.fsencode(name), 0)


def drop_privileges() -> None:
    """Give up every capability for good. No program regains one, even as root."""
    with suppress(OSError):  # This ends after the last capability, or at once for a user who has none.
        for capability in range(64):
            call("prctl", _PR_CAPBSET_DROP, ctypes.c_ulong(capability), _ZERO, _ZERO, _ZERO)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), bytes(24))
    forbid_new_privileges()


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, _ONE, _ZERO, _ZERO, _ZERO)


def enforce_ruleset(ruleset: int, numbers: dict[str, int]) -> None:
    """Hold this thread and its future children to a Landlock ruleset, and close that."""
    call("syscall", numbers["landlock_restrict_self"], ruleset, 0)
    os.close(ruleset)


def load_filter(program: bytes, flags: int, numbers: dict[str, int]) -> int:
    """Hold this thread and its future children to a seccomp filter, and return its listener."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(instructions))
    return call("syscall", numbers["seccomp"], _SECCOMP_SET_MODE_FILTER, flags, header)
