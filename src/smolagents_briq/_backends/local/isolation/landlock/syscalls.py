"""What Landlock adds to the common system call policy: the calls that the warden answers, and their neighbours.

With no namespace to hold them, ptrace, inotify, message queues and SysV IPC stay closed.
"""

from __future__ import annotations

import errno
import functools
import os
import socket

from seccompy import Filter, FilterFlag, syscall_nr

from ..syscalls import EXTENDED_ATTRIBUTES, common_rules, equals, has, native

_ABI_TRUNCATE = 3  # The first under which Landlock checks truncation.

# The second keeps a signal from restarting a call that the warden has already carried out.
FILTER_FLAGS = FilterFlag.NEW_LISTENER | FilterFlag.WAIT_KILLABLE_RECV

_BROKERED = """
    link linkat unlink chmod fchmod fchmodat chown fchown lchown fchownat utimensat
    kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo setpgid setsid
"""
_BROKERED_UNLESS_ON_SELF = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
_ALSO_THE_WARDENS = "open openat unlinkat truncate setpriority socket bind connect seccomp landlock_restrict_self"

_ACCESS_MODE, _SOCKET_TYPE, _NEGATIVE = 0x3, 0xF, 0x8000_0000
_IOCTL_GROUP, _TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0xFF00, 0x5400, 0x8900
_FIOSETOWN, _SIOCSPGRP, _F_SETOWN, _F_SETOWN_EX = 0x8901, 0x8902, 8, 15
_IOPRIO_WHO_PROCESS = 1
_PR_SET_DUMPABLE = 4
_SO_PASSPIDFD = 76


def numbers() -> dict[str, int]:
    names = f"{_BROKERED} {_BROKERED_UNLESS_ON_SELF} {_ALSO_THE_WARDENS}"
    return {name: syscall_nr(name) for name in native(names)}


@functools.cache
def compile_filter(abi: int, *, network: bool, proxy: bool, placeholders: bool) -> bytes:
    rules = common_rules(FILTER_FLAGS)
    for name in native(_BROKERED):
        rules.notify(name)
    _add_file_rules(rules, abi)
    _add_descriptor_rules(rules, network)
    _add_process_rules(rules)
    _add_socket_rules(rules, network, proxy, placeholders)
    return rules.program


def _add_file_rules(rules: Filter, abi: int) -> None:
    for name in native("open openat"):
        flags = 1 if name == "open" else 2
        # This mode asks for neither reading nor writing, so Landlock would let it open any file or device.
        rules.errno(name, errno.EACCES, args=[has(flags, _ACCESS_MODE)])
        if abi < _ABI_TRUNCATE:  # Linux empties a file even if it is opened only for reading.
            truncates = equals(flags, os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | _ACCESS_MODE)
            rules.errno(name, errno.EACCES, args=[truncates])
        rules.allow(name, args=[has(flags, os.O_DIRECTORY)])
        rules.allow(name, args=[has(flags, os.O_PATH)])
    # A program that walks a tree names each file from its folder, and follows no link. Landlock alone judges that.
    rules.allow("openat", args=[equals(0, 0, _NEGATIVE), has(2, os.O_NOFOLLOW)])
    rules.allow("unlinkat", args=[equals(0, 0, _NEGATIVE)])
    for name in native("open openat unlinkat"):
        rules.notify(name)
    if abi < _ABI_TRUNCATE:
        rules.notify("truncate")
    else:
        rules.allow("truncate")
    for name in native(EXTENDED_ATTRIBUTES):  # Programs expect that a file system may lack these.
        rules.errno(name, errno.ENOTSUP)


def _add_descriptor_rules(rules: Filter, network: bool) -> None:
    # A descriptor's owner is sent signals, and file systems have ioctls that change a file's attributes.
    for command in (_F_SETOWN, _F_SETOWN_EX):
        rules.errno("fcntl", errno.EPERM, args=[equals(1, command)])
    rules.allow("fcntl")
    for request in (_FIOSETOWN, _SIOCSPGRP):
        rules.errno("ioctl", errno.EPERM, args=[equals(1, request)])
    rules.allow("ioctl", args=[equals(1, _TERMINAL_IOCTLS, _IOCTL_GROUP)])
    if network:
        rules.allow("ioctl", args=[equals(1, _SOCKET_IOCTLS, _IOCTL_GROUP)])
    rules.errno("ioctl", errno.ENOTTY)


def _add_process_rules(rules: Filter) -> None:
    # The warden could not read such a process's calls, so this succeeds and does nothing. There is no core dump
    # in any case, and no other process of the guest's can read its memory.
    rules.errno("prctl", 0, args=[equals(0, _PR_SET_DUMPABLE), equals(1, 0)])
    rules.allow("prctl")
    # With a listener of its own, the code could answer for itself if the warden were killed.
    rules.errno("seccomp", errno.EPERM, args=[has(1, FilterFlag.NEW_LISTENER)])
    rules.allow("seccomp")
    for name in native(_BROKERED_UNLESS_ON_SELF):
        rules.allow(name, args=[equals(0, 0)])
        rules.notify(name)
    rules.notify("setpriority", args=[equals(0, os.PRIO_PROCESS)])
    rules.allow("ioprio_set", args=[equals(0, _IOPRIO_WHO_PROCESS), equals(1, 0)])


def _add_socket_rules(rules: Filter, network: bool, proxy: bool, placeholders: bool) -> None:
    unix, stream = equals(0, socket.AF_UNIX), equals(1, socket.SOCK_STREAM, _SOCKET_TYPE)
    if placeholders:
        # A datagram socket is left out, because each message that it sends can name a new address.
        rules.notify("socket", args=[unix, stream])
        rules.allow("socketpair", args=[unix, stream])
        rules.allow("socketpair", args=[unix, equals(1, socket.SOCK_SEQPACKET, _SOCKET_TYPE)])
    else:
        rules.allow("socket", args=[unix])
        rules.allow("socketpair", args=[unix])
    for name in ("bind", "connect"):
        if network and not placeholders:
            rules.allow(name)
        else:  # Landlock has no rule for binding an abstract name.
            rules.notify(name)
    if not (network or placeholders):
        for option in (socket.SO_PASSCRED, _SO_PASSPIDFD):  # With these, Linux binds an abstract name by itself.
            rules.errno("setsockopt", errno.EACCES, args=[equals(1, socket.SOL_SOCKET), equals(2, option)])
    rules.allow("setsockopt")
    if network:
        rules.allow("socket", args=[equals(0, socket.AF_INET)])
        rules.allow("socket", args=[equals(0, socket.AF_INET6)])
        rules.allow("socket", args=[equals(0, socket.AF_NETLINK), equals(2, socket.NETLINK_ROUTE)])
    elif proxy:
        rules.notify("socket", args=[equals(0, socket.AF_INET), stream])
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        if not network:  # With this flag, sending also connects.
            rules.errno(name, errno.EACCES, args=[has(flags, socket.MSG_FASTOPEN)])
        rules.allow(name)
    rules.errno("socket", errno.EACCES)
    rules.errno("socketpair", errno.EACCES)
