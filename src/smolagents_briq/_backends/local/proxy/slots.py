"""How many connections a sandbox may have, and which one gives way when it asks for more."""

from __future__ import annotations

import math
import resource

import anyio
import psutil

MAX_CONNECTIONS = 512
QUEUE_TIMEOUT = 10.0
MIN_IDLE = 2.0
_ASSURED_CONNECTIONS = 64
_RETRY_DELAY = 0.02


class Slot:
    """One connection's place. It is idle while, as far as the proxy can tell, the client waits for nothing."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.idle_since = math.inf

    @property
    def is_idle(self) -> bool:
        return self.idle_since < math.inf

    @is_idle.setter
    def is_idle(self, is_idle: bool) -> None:
        self.idle_since = anyio.current_time() if is_idle else math.inf


class Slots:
    """A client keeps a connection for as long as it keeps the response, so most of a full set are idle."""

    def __init__(self) -> None:
        self._taken: set[Slot] = set()

    def __len__(self) -> int:
        return len(self._taken)

    async def take(self) -> Slot | None:
        """A place for one more connection, or None if all stay busy for too long."""
        may_grow = len(self) < _ASSURED_CONNECTIONS or _has_descriptors_to_spare()
        limit = MAX_CONNECTIONS if may_grow else len(self)
        with anyio.move_on_after(QUEUE_TIMEOUT):
            while len(self) >= limit:
                idlest = min(self._taken, key=lambda slot: slot.idle_since)
                if idlest.idle_since + MIN_IDLE <= anyio.current_time():
                    idlest.scope.cancel()  # The client takes it for a server's end of a kept connection.
                    self.release(idlest)
                else:
                    await anyio.sleep(_RETRY_DELAY)
            self._taken.add(slot := Slot())
            return slot
        return None

    def release(self, slot: Slot) -> None:
        self._taken.discard(slot)


def _has_descriptors_to_spare() -> bool:
    """Half of them are left to the application."""
    try:
        return bool(psutil.Process().num_fds() < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    except (OSError, psutil.Error):  # Counting takes one too.
        return False
