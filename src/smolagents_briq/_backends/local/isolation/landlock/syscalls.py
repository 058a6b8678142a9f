"""What Landlock adds to the common system call policy: the calls that the warden answers, and their neighbours.

With no namespace to hold them, ptrace, inotify, message queues and SysV IPC stay closed.
"""

from __future__ import annotations

import errno
import os
import socket

from seccompy import Filter, FilterFlag

from ..syscalls import EXTENDED_ATTRIBUTES, common_rules, equals, has, native
from .policy import ABI_TRUNCATE, Policy

# The second keeps a signal from restarting a call that the warden has already carried out.
FILTER_FLAGS = FilterFlag.NEW_LISTENER | FilterFlag.WAIT_KILLABLE_RECV

_BROKERED = """
    link linkat unlink unlinkat chmod fchmod fchmodat chown fchown lchown fchownat utimensat
    kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo setpgid setsid
"""
_BROKERED_UNLESS_ON_SELF = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"

_ACCESS_MODE, _SOCKET_TYPE = 0x3, 0xF
_IOCTL_GROUP, _TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0xFF00, 0x5400, 0x8900
_FIOSETOWN, _SIOCSPGRP, _F_SETOWN, _F_SETOWN_EX = 0x8901, 0x8902, 8, 15
_IOPRIO_WHO_PROCESS = 1


def build_filter(policy: Policy) -> Filter:
    """For each call the first rule that matches applies."""
    rules = common_rules(FILTER_FLAGS)
    for name in native(_BROKERED):
        rules.notify(name)
    _add_file_rules(rules, policy)
    _add_descriptor_rules(rules, policy)
    _add_process_rules(rules)
    _add_socket_rules(rules, policy)
    return rules


def _add_file_rules(rules: Filter, policy: Policy) -> None:
    for name in native("open openat"):
        flags = 1 if name == "open" else 2
        # This mode asks for neither reading nor writing, so Landlock would let it open any file or device.
        rules.errno(name, errno.EACCES, args=[has(flags, _ACCESS_MODE)])
        if policy.abi < ABI_TRUNCATE:  # Linux empties a file even if it is opened only for reading.
            truncates = equals(flags, os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | _ACCESS_MODE)
            rules.errno(name, errno.EACCES, args=[truncates])
        rules.allow(name, args=[has(flags, os.O_DIRECTORY)])
        rules.allow(name, args=[has(flags, os.O_PATH)])
        rules.notify(name)
    if policy.abi < ABI_TRUNCATE:
        rules.notify("truncate")
    else:
        rules.allow("truncate")
    for name in native(EXTENDED_ATTRIBUTES):  # Programs expect that a file system may lack these.
        rules.errno(name, errno.ENOTSUP)


def _add_descriptor_rules(rules: Filter, policy: Policy) -> None:
    # A descriptor's owner is sent signals, and file systems have ioctls that change a file's attributes.
    for command in (_F_SETOWN, _F_SETOWN_EX):
        rules.errno("fcntl", errno.EPERM, args=[equals(1, command)])
    rules.allow("fcntl")
    for request in (_FIOSETOWN, _SIOCSPGRP):
        rules.errno("ioctl", errno.EPERM, args=[equals(1, request)])
    rules.allow("ioctl", args=[equals(1, _TERMINAL_IOCTLS, _IOCTL_GROUP)])
    if policy.network:
        rules.allow("ioctl", args=[equals(1, _SOCKET_IOCTLS, _IOCTL_GROUP)])
    rules.errno("ioctl", errno.ENOTTY)


def _add_process_rules(rules: Filter) -> None:
    rules.allow("prctl")
    # With a listener of its own, the code could answer for itself if the warden were killed.
    rules.errno("seccomp", errno.EPERM, args=[has(1, FilterFlag.NEW_LISTENER)])
    rules.allow("seccomp")
    for name in native(_BROKERED_UNLESS_ON_SELF):
        rules.allow(name, args=[equals(0, 0)])
        rules.notify(name)
    rules.notify("setpriority", args=[equals(0, os.PRIO_PROCESS)])
    rules.allow("ioprio_set", args=[equals(0, _IOPRIO_WHO_PROCESS), equals(1, 0)])


def _add_socket_rules(rules: Filter, policy: Policy) -> None:
    unix, stream = equals(0, socket.AF_UNIX), equals(1, socket.SOCK_STREAM, _SOCKET_TYPE)
    if policy.brokers_sockets:
        # A datagram socket is left out, because each message that it sends can name a new address.
        rules.notify("socket", args=[unix, stream])
        rules.allow("socketpair", args=[unix, stream])
        rules.allow("socketpair", args=[unix, equals(1, socket.SOCK_SEQPACKET, _SOCKET_TYPE)])
        rules.notify("bind")
        rules.notify("connect")
    else:
        rules.allow("socket", args=[unix])
        rules.allow("socketpair", args=[unix])
        rules.allow("bind")
        rules.allow("connect")
    if policy.network:
        rules.allow("socket", args=[equals(0, socket.AF_INET)])
        rules.allow("socket", args=[equals(0, socket.AF_INET6)])
        rules.allow("socket", args=[equals(0, socket.AF_NETLINK), equals(2, socket.NETLINK_ROUTE)])
    elif policy.proxy is not None:
        rules.notify("socket", args=[equals(0, socket.AF_INET), stream])
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        if not policy.network:  # With this flag, sending also connects.
            rules.errno(name, errno.EACCES, args=[has(flags, socket.MSG_FASTOPEN)])
        rules.allow(name)
    rules.errno("socket", errno.EACCES)
    rules.errno("socketpair", errno.EACCES)
