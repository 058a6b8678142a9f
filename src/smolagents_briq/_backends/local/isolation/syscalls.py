"""The system call policy of both isolations. A call that no rule names fails with ENOSYS, as on an older kernel.

So there is no keyring, mount, namespace, io_uring, BPF, perf or userfaultfd, and a call that Linux gains later is
closed until it is added here. Docker's default profile and Flatpak's are the references for what to refuse.
"""

from __future__ import annotations

import errno
import functools
import socket
import termios
from collections.abc import Iterator
from contextlib import suppress

from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag, bpf, syscall_nr

# These act on the caller and its descriptors, or on paths in ways that both isolations check.
_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice tee vmsplice
    copy_file_range close close_range dup dup2 dup3 pipe pipe2 flock fsync fdatasync sync syncfs sync_file_range
    ftruncate fallocate fadvise64 readahead getdents getdents64 memfd_create

    stat fstat lstat fstatat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getcwd chdir fchdir umask creat mkdir mkdirat rmdir mknod mknodat symlink symlinkat rename renameat renameat2

    brk mmap mprotect munmap mremap msync mincore madvise mlock mlock2 munlock mlockall munlockall mseal
    membarrier pkey_alloc pkey_free pkey_mprotect map_shadow_stack

    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd
    eventfd2 signalfd signalfd4 futex futex_waitv futex_wait futex_wake futex_requeue io_setup io_destroy
    io_submit io_cancel io_getevents io_pgetevents

    time times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep pause alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete timerfd_create timerfd_settime
    timerfd_gettime rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend
    sigaltstack restart_syscall

    listen accept accept4 recvfrom recvmsg recvmmsg shutdown getsockname getpeername getsockopt

    fork vfork execve execveat exit exit_group wait4 waitid pidfd_open arch_prctl rseq
    set_tid_address set_robust_list getrlimit setrlimit getrusage getpid getppid gettid getpgrp getpgid getsid
    getuid geteuid getresuid getgid getegid getresgid getgroups setuid setreuid setresuid setfsuid setgid
    setregid setresgid setfsgid setgroups capget capset getpriority ioprio_get sched_yield sched_getaffinity
    sched_getattr sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min
    sched_rr_get_interval getcpu uname sysinfo getrandom landlock_create_ruleset landlock_add_rule
    landlock_restrict_self
"""
# These can reach other files and processes, unless namespaces hide those. Landlock has its own rules for them.
_ALLOWED_IN_NAMESPACES = """
    open openat openat2 link linkat unlink unlinkat truncate chmod fchmod fchmodat fchmodat2 chown fchown lchown
    fchownat utime utimes futimesat utimensat name_to_handle_at cachestat fcntl ioctl inotify_init inotify_init1
    inotify_add_watch inotify_rm_watch

    kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal setpgid setsid prlimit64 setpriority
    ioprio_set sched_setaffinity sched_setattr sched_setparam sched_setscheduler prctl seccomp ptrace kcmp
    process_vm_readv process_vm_writev pidfd_getfd get_robust_list get_thread_area set_thread_area

    socket socketpair bind connect setsockopt sendto sendmsg sendmmsg

    shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink
    mq_timedsend mq_timedreceive mq_notify mq_getsetattr
"""
EXTENDED_ATTRIBUTES = """
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr
    removexattr lremovexattr fremovexattr
"""

_INT = 0xFFFF_FFFF  # The kernel ignores the upper half of an `int` argument, so a rule must too.
_CLONE_NEWUSER = 0x1000_0000  # With no capability, every other new namespace needs this one first.
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_PERSONALITIES = 0x8 | 0x2_0000 | 0x4_0000  # PER_LINUX32, UNAME26, and the ADDR_NO_RANDOMIZE of debuggers

# 32-bit x86 programs number their calls differently, and seccompy has no table for them. See asm/unistd_32.h.
_AUDIT_ARCH_I386 = 0x4000_0003
_I386_LAST = 423  # The list is closed up to here, so naming what to refuse misses nothing that Linux gains later.
_I386_REFUSED = {
    "uselib": 86,
    "syslog": 103,
    "modify_ldt": 123,
    "quotactl": 131,
    "personality": 136,
    "mbind": 274,
    "get_mempolicy": 275,
    "set_mempolicy": 276,
    "add_key": 286,
    "request_key": 287,
    "keyctl": 288,
    "migrate_pages": 294,
    "unshare": 310,
    "move_pages": 317,
    "perf_event_open": 336,
    "fanotify_init": 338,
    "setns": 346,
    "bpf": 357,
    "socket": 359,
    "socketpair": 360,
    "userfaultfd": 374,
    "socketcall": 102,  # Its arguments are in memory, where a filter cannot see the socket's family.
}
_I386_CLONE = 120
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # Offsets in `struct seccomp_data`


def common_rules(flags: FilterFlag = FilterFlag.NONE) -> Filter:
    """What each isolation adds its own rules to. For each call the first rule that matches applies."""
    rules = Filter(Action.ERRNO | errno.ENOSYS, flags=flags)
    for name in native(_ALLOWED):
        rules.allow(name)
    rules.errno("unshare", errno.EPERM)
    rules.errno("clone", errno.EPERM, args=[has(0, _CLONE_NEWUSER)])
    rules.allow("clone")
    rules.allow("personality", args=[equals(0, 0, _INT & ~_PERSONALITIES)])
    rules.allow("personality", args=[equals(0, _INT)])  # This only asks.
    for request in (termios.TIOCSTI, termios.TIOCLINUX, termios.TIOCSETD):
        rules.errno("ioctl", errno.EPERM, args=[equals(1, request)])
    for name in ("socket", "socketpair"):  # A network namespace does not hold AF_VSOCK, for one.
        rules.errno(name, errno.EAFNOSUPPORT, args=[ArgCmp(0, CmpOp.NE, family) for family in _SOCKET_FAMILIES])
    return rules


@functools.cache
def filter_for_namespaces() -> bytes:
    """The compiled filter for a guest that has namespaces of its own, as an array of `struct sock_filter`."""
    rules = common_rules()
    for name in native(_ALLOWED_IN_NAMESPACES + EXTENDED_ATTRIBUTES):
        rules.allow(name)
    return _filter_for_i386() + rules.program


def _filter_for_i386() -> bytes:
    """Decides a 32-bit x86 call, and passes any other to the instructions that follow."""
    checks = [
        bpf.Load(_ARCHITECTURE),
        bpf.Jump(bpf.BPF_JEQ, _AUDIT_ARCH_I386, jf="other"),
        bpf.Load(_NUMBER),
        bpf.Jump(bpf.BPF_JGT, _I386_LAST, jt="refuse"),
        *(bpf.Jump(bpf.BPF_JEQ, number, jt="refuse") for number in _I386_REFUSED.values()),
        bpf.Jump(bpf.BPF_JEQ, _I386_CLONE, jf="allow"),
        bpf.Load(_FIRST_ARGUMENT),
        bpf.Jump(bpf.BPF_JSET, _CLONE_NEWUSER, jt="refuse"),
    ]
    labels = {"allow": len(checks), "refuse": len(checks) + 1, "other": len(checks) + 2}
    return bpf.assemble([*checks, bpf.Ret(Action.ALLOW), bpf.Ret(Action.ERRNO | errno.ENOSYS)], labels)


def native(names: str) -> Iterator[str]:
    """Those of the calls that this architecture has."""
    for name in names.split():
        with suppress(ValueError):
            syscall_nr(name)
            yield name


def equals(argument: int, value: int, mask: int = _INT) -> ArgCmp:
    return ArgCmp(argument, CmpOp.MASKED_EQ, int(value), int(mask))


def has(argument: int, flag: int) -> ArgCmp:
    return equals(argument, flag, flag)
