"""Which processes belong to the sandbox, and the calls by which one process acts on another."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from ....._guest import processes
from ....._guest.libc import error
from .call import Call


class Family:
    """The warden's descendants. The first is the guest, which may act on the others while they cannot on it.

    To them, as in a PID namespace, no other process exists. A process is named by a number in a register, which
    the code cannot change while we look, so these calls can go ahead once they are checked.
    """

    def __init__(self, guest: int) -> None:
        self._guest = guest
        self._warden = os.getpid()
        self._started = processes.read_stat(self._warden).started

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        on_first_argument = (
            *("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64"),
            *("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
        )
        return {
            **dict.fromkeys(on_first_argument, lambda call: self._act_on(call, call.integer(0))),
            "setpriority": lambda call: self._act_on(call, call.integer(1) or call.thread),
            "kill": self._kill,
            # These two come here so that no process can leave its group once we have stopped answering.
            "setpgid": self._join_group,
            "setsid": Call.proceed,
        }

    def includes(self, thread: int) -> bool:
        ancestor = thread
        while True:
            try:
                process = processes.read_stat(ancestor)
            except OSError:
                if ancestor == thread:
                    return False
                ancestor = thread  # An ancestor has just exited, so the line of descent has changed.
                continue
            if process.parent == self._warden:
                return True
            if process.parent == 0 or process.started < self._started:
                return False
            ancestor = process.parent

    def is_protected(self, thread: int, call: Call) -> bool:
        """Whether the thread is the guest's own, and the call comes from the code."""
        return self._is_guest(thread) and not self._is_guest(call.thread)

    def _is_guest(self, thread: int) -> bool:
        return os.path.exists(f"/proc/{self._guest}/task/{thread}")

    def _act_on(self, call: Call, thread: int) -> None:
        if not self.includes(thread):
            raise error(errno.ESRCH)
        if self.is_protected(thread, call):
            raise error(errno.EPERM)
        call.proceed()

    def _kill(self, call: Call) -> None:
        target = call.integer(0)
        if target > 0:
            return self._act_on(call, target)
        group = -target or os.getpgid(call.thread)
        if target == -1 or group == self._guest:
            raise error(errno.EPERM)
        if not self._has_group(group):
            raise error(errno.ESRCH)
        call.confirm()
        os.killpg(group, call.integer(1))  # We send it, because the caller's group may have changed by now.
        call.succeed()

    def _has_group(self, group: int) -> bool:
        """A group lies within one session, and ours has no outsider but the warden. So any member will do."""
        for pid in processes.running():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == group:
                    return self.includes(pid)
        return False

    def _join_group(self, call: Call) -> None:
        if call.integer(1) in (self._warden, self._guest):
            raise error(errno.EPERM)
        call.proceed()
