"""The seccomp filter. A system call that it does not name fails with ENOSYS, as it would on an older kernel.

So there is no ptrace, mount, namespace, io_uring, keyring, inotify, message queue or SysV IPC, and a call that
Linux gains later is closed until it is added here.
"""

from __future__ import annotations

import errno
import os
import socket
import termios
from collections.abc import Iterator
from contextlib import suppress

from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag, syscall_nr

from .policy import ABI_TRUNCATE, Policy

# The second keeps a signal from restarting a call that the warden has already carried out.
FILTER_FLAGS = FilterFlag.NEW_LISTENER | FilterFlag.WAIT_KILLABLE_RECV

# These act on the caller and its descriptors, or on paths in ways that Landlock checks.
_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice tee vmsplice
    copy_file_range close close_range dup dup2 dup3 pipe pipe2 flock fsync fdatasync sync syncfs sync_file_range
    ftruncate fallocate fadvise64 readahead getdents getdents64 memfd_create

    stat fstat lstat fstatat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getcwd chdir fchdir umask creat mkdir mkdirat rmdir mknod mknodat symlink symlinkat rename renameat renameat2

    brk mmap mprotect munmap mremap msync mincore madvise mlock mlock2 munlock mlockall munlockall mseal mbind
    get_mempolicy set_mempolicy membarrier pkey_alloc pkey_free pkey_mprotect map_shadow_stack

    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd
    eventfd2 signalfd signalfd4 futex futex_waitv futex_wait futex_wake futex_requeue io_setup io_destroy
    io_submit io_cancel io_getevents io_pgetevents

    time times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep pause alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete timerfd_create timerfd_settime
    timerfd_gettime rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend
    sigaltstack restart_syscall

    listen accept accept4 recvfrom recvmsg recvmmsg shutdown getsockname getpeername getsockopt setsockopt

    fork vfork execve execveat exit exit_group wait4 waitid pidfd_open prctl arch_prctl personality rseq
    set_tid_address set_robust_list getrlimit setrlimit getrusage getpid getppid gettid getpgrp getpgid getsid
    getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid setgid
    setregid setresgid setfsgid setgroups capget capset getpriority ioprio_get sched_yield sched_getaffinity
    sched_getattr sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min
    sched_rr_get_interval getcpu uname sysinfo getrandom landlock_create_ruleset landlock_add_rule
    landlock_restrict_self
"""
_BROKERED = """
    link linkat unlink unlinkat chmod fchmod fchmodat chown fchown lchown fchownat utimensat
    kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo setpgid setsid
"""
_BROKERED_UNLESS_ON_SELF = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
# Programs expect that a file system may lack extended attributes.
_EXTENDED_ATTRIBUTES = """
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr
    removexattr lremovexattr fremovexattr
"""

_INT = 0xFFFF_FFFF  # The kernel ignores the upper half of an `int` argument, so a rule must too.
_ACCESS_MODE, _SOCKET_TYPE = 0x3, 0xF
_IOCTL_GROUP, _TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0xFF00, 0x5400, 0x8900
_FIOSETOWN, _SIOCSPGRP, _F_SETOWN, _F_SETOWN_EX = 0x8901, 0x8902, 8, 15
_CLONE_NEWUSER = 0x1000_0000
_IOPRIO_WHO_PROCESS = 1


def build_filter(policy: Policy) -> Filter:
    """For each call the first rule that matches applies."""
    rules = Filter(Action.ERRNO | errno.ENOSYS, flags=FILTER_FLAGS)
    for name in _native(_ALLOWED):
        rules.allow(name)
    for name in _native(_BROKERED):
        rules.notify(name)
    _add_file_rules(rules, policy)
    _add_descriptor_rules(rules, policy)
    _add_process_rules(rules)
    _add_socket_rules(rules, policy)
    return rules


def _add_file_rules(rules: Filter, policy: Policy) -> None:
    for name in _native("open openat"):
        flags = 1 if name == "open" else 2
        # This mode asks for neither reading nor writing, so Landlock would let it open any file or device.
        rules.errno(name, errno.EACCES, args=[_has(flags, _ACCESS_MODE)])
        if policy.abi < ABI_TRUNCATE:  # Linux empties a file even if it is opened only for reading.
            truncates = _equals(flags, os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | _ACCESS_MODE)
            rules.errno(name, errno.EACCES, args=[truncates])
        rules.allow(name, args=[_has(flags, os.O_DIRECTORY)])
        rules.allow(name, args=[_has(flags, os.O_PATH)])
        rules.notify(name)
    if policy.abi < ABI_TRUNCATE:
        rules.notify("truncate")
    else:
        rules.allow("truncate")
    for name in _native(_EXTENDED_ATTRIBUTES):
        rules.errno(name, errno.ENOTSUP)


def _add_descriptor_rules(rules: Filter, policy: Policy) -> None:
    # A descriptor's owner is sent signals, and file systems have ioctls that change a file's attributes.
    for command in (_F_SETOWN, _F_SETOWN_EX):
        rules.errno("fcntl", errno.EPERM, args=[_equals(1, command)])
    rules.allow("fcntl")
    for request in (_FIOSETOWN, _SIOCSPGRP, termios.TIOCSTI, termios.TIOCSETD):
        rules.errno("ioctl", errno.EPERM, args=[_equals(1, request)])
    rules.allow("ioctl", args=[_equals(1, _TERMINAL_IOCTLS, _IOCTL_GROUP)])
    if policy.network:
        rules.allow("ioctl", args=[_equals(1, _SOCKET_IOCTLS, _IOCTL_GROUP)])
    rules.errno("ioctl", errno.ENOTTY)


def _add_process_rules(rules: Filter) -> None:
    rules.errno("clone", errno.EPERM, args=[_has(0, _CLONE_NEWUSER)])
    rules.allow("clone")
    # With a listener of its own, the code could answer for itself if the warden were killed.
    rules.errno("seccomp", errno.EPERM, args=[_has(1, FilterFlag.NEW_LISTENER)])
    rules.allow("seccomp")
    for name in _native(_BROKERED_UNLESS_ON_SELF):
        rules.allow(name, args=[_equals(0, 0)])
        rules.notify(name)
    rules.notify("setpriority", args=[_equals(0, os.PRIO_PROCESS)])
    rules.allow("ioprio_set", args=[_equals(0, _IOPRIO_WHO_PROCESS), _equals(1, 0)])


def _add_socket_rules(rules: Filter, policy: Policy) -> None:
    unix, stream = _equals(0, socket.AF_UNIX), _equals(1, socket.SOCK_STREAM, _SOCKET_TYPE)
    if policy.brokers_sockets:
        # A datagram socket is left out, because each message that it sends can name a new address.
        rules.notify("socket", args=[unix, stream])
        rules.allow("socketpair", args=[unix, stream])
        rules.allow("socketpair", args=[unix, _equals(1, socket.SOCK_SEQPACKET, _SOCKET_TYPE)])
        rules.notify("bind")
        rules.notify("connect")
    else:
        rules.allow("socket", args=[unix])
        rules.allow("socketpair", args=[unix])
        rules.allow("bind")
        rules.allow("connect")
    if policy.network:
        rules.allow("socket", args=[_equals(0, socket.AF_INET)])
        rules.allow("socket", args=[_equals(0, socket.AF_INET6)])
        rules.allow("socket", args=[_equals(0, socket.AF_NETLINK), _equals(2, socket.NETLINK_ROUTE)])
    elif policy.proxy is not None:
        rules.notify("socket", args=[_equals(0, socket.AF_INET), stream])
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        if not policy.network:  # With this flag, sending also connects.
            rules.errno(name, errno.EACCES, args=[_has(flags, socket.MSG_FASTOPEN)])
        rules.allow(name)
    rules.errno("socket", errno.EACCES)
    rules.errno("socketpair", errno.EACCES)


def _native(names: str) -> Iterator[str]:
    """Those of the calls that this architecture has."""
    for name in names.split():
        with suppress(ValueError):
            syscall_nr(name)
            yield name


def _equals(argument: int, value: int, mask: int = _INT) -> ArgCmp:
    return ArgCmp(argument, CmpOp.MASKED_EQ, int(value), int(mask))


def _has(argument: int, flag: int) -> ArgCmp:
    return _equals(argument, flag, flag)
