"""The loop that answers the calls which the seccomp filter passes to the warden."""

from __future__ import annotations

import errno
import select
from contextlib import suppress

from .attributes import Attributes
from .call import Call, wake_on_the_same_cpu
from .family import Family
from .opening import Opening
from .policy import Policy
from .shared_memory import SharedMemory
from .sockets import Sockets, TryAgain

_RETRY_SECONDS = 0.01


class Broker:
    """Answers one call at a time. No handler waits for the guest, so none can hold up the others."""

    def __init__(self, policy: Policy, listener: int, guest: int) -> None:
        self._listener = listener
        self._is_stopped = False
        self._postponed: list[Call] = []
        family, shared_memory = Family(guest), SharedMemory()
        opening = Opening(policy.made_up_files, family, shared_memory)
        self._handlers = {
            policy.numbers[name]: handler
            for part in (family, shared_memory, opening, Attributes(policy.writable), Sockets(policy))
            for name, handler in part.handlers().items()
            if name in policy.numbers  # An architecture may lack a call.
        }
        wake_on_the_same_cpu(listener)

    def serve(self) -> None:
        """This needs a thread of its own, since it waits for each call inside the kernel.

        Until a call is received a signal can fail it with EINTR, and waiting there makes that moment shortest.
        """
        while True:
            if self._postponed:
                self._retry_until_next_call()
            try:
                call = Call(self._listener)
            except (FileNotFoundError, InterruptedError):  # A signal has taken the caller away.
                call = None
            if self._is_stopped:
                return
            if call:
                self._answer(call)

    def stop(self) -> None:
        """Leave every later call unanswered."""
        self._is_stopped = True

    def _retry_until_next_call(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        while self._postponed:
            has_call = poller.poll(_RETRY_SECONDS * 1000)
            calls, self._postponed = self._postponed, []
            for call in calls:
                self._answer(call)
            if has_call:
                return

    def _answer(self, call: Call) -> None:
        try:
            self._handlers[call.number](call)
        except TryAgain:
            self._postponed.append(call)
        except (OSError, ValueError, OverflowError) as error:
            with suppress(OSError):  # The caller has been killed.
                call.fail(getattr(error, "errno", None) or errno.EINVAL)
