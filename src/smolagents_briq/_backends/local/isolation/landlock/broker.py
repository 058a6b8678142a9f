"""The loop that answers the calls which the seccomp filter passes to the warden."""

from __future__ import annotations

import errno
import select
from contextlib import suppress

from seccompy import syscall_nr
from seccompy.notify import FdFlag, Listener, pidfd_open

from .attributes import Attributes
from .call import Call
from .family import Family
from .opening import Opening
from .policy import Policy
from .shared_memory import SharedMemory
from .sockets import Sockets, TryAgain

_RETRY_MILLISECONDS = 10


class Broker:
    """Answers one call at a time. No handler waits for the guest, so none can hold up the others."""

    def __init__(self, policy: Policy, listener: Listener, guest: int) -> None:
        self._listener = listener
        self._guest = guest
        self._postponed: list[Call] = []
        family, shared_memory = Family(guest), SharedMemory()
        opening = Opening(policy.made_up_files, family, shared_memory)
        self._handlers = {}
        for part in (family, shared_memory, opening, Attributes(policy.writable), Sockets(policy)):
            for name, handler in part.handlers().items():
                with suppress(ValueError):  # This architecture does not have the call.
                    self._handlers[syscall_nr(name)] = handler
        with suppress(OSError):  # From Linux 6.6, this spares each call two trips through the scheduler.
            listener.set_flags(FdFlag.SYNC_WAKE_UP)

    def serve(self) -> None:
        """Return when the guest has exited."""
        poller, guest_exited = select.poll(), pidfd_open(self._guest)
        poller.register(self._listener, select.POLLIN)
        poller.register(guest_exited, select.POLLIN)
        while True:
            events = dict(poller.poll(_RETRY_MILLISECONDS if self._postponed else None))
            if guest_exited in events:
                return
            calls, self._postponed = [call for call in self._postponed if call.is_waiting()], []
            if events.get(self._listener.fileno(), 0) & select.POLLIN:
                with suppress(OSError):  # A signal has taken the caller away.
                    calls.append(Call(self._listener, self._listener.recv()))
            for call in calls:
                self._answer(call)

    def _answer(self, call: Call) -> None:
        try:
            self._handlers[call.number](call)
        except TryAgain:
            self._postponed.append(call)
        except (OSError, ValueError, OverflowError) as error:
            with suppress(OSError):  # The caller has been killed.
                call.fail(getattr(error, "errno", None) or errno.EINVAL)
