"""What the core needs of a backend and of its sandboxes."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from .._concurrency.timer import Timer
from .._limits import Limits
from .conditions import Conditions
from .usage import Usage

PACKAGE = Path(__file__).parent.parent
GUEST_FOLDERS = ("_guest", "_wire")
KERNEL_REQUIREMENTS = ("ipykernel>=6.29,<8", "jupyter-client>=8.6,<9")  # as in pyproject.toml
ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")  # pip takes these for files.

Needs = list[list[str]]  # Each is `[module, requirement]`, and is met by the presence of either.


class Record(Protocol):
    """Takes one event for `on_event` and the spans. It does not block, and hides the secrets in the details."""

    def __call__(self, kind: str, **details: Any) -> None: ...


class ReplyLost(Exception):
    """The message may or may not have arrived."""


class SupervisorGone(Exception):
    """The sandbox is there and its supervisor is not, so the message did not arrive."""


class TurnedAway(Exception):
    """The message was refused on its way, so it did not arrive. The text says why, and what to do."""


class NoRoom(TurnedAway):
    """The message is too large for the sandbox, or for what is left of its disk."""


class SandboxStopped(TurnedAway):
    """The sandbox takes no message until its owner starts it again, and its kernel may be gone by then."""


class PackagesUnavailable(Exception):
    """The backend's own installer has failed. The text says why."""


class Sandbox(Protocol):
    """One sandbox, from before it is created until it is destroyed."""

    poll_interval: float  # the least time between requests that only ask for news
    requirements: tuple[str, ...]  # what set-up must find or install
    install_hint: str  # added to an installer's failure

    @property
    def handle(self) -> Any:
        """What users see as `executor.sandbox`."""

    @property
    def may_exist(self) -> bool:
        """Whether there may be something to destroy."""

    @property
    def label(self) -> str:
        """Enough for a person to find it by."""

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        """Blocks. If it raises and `may_exist` is still set, `destroy` will look for the sandbox."""

    def destroy(self, timeout: float) -> None:
        """Blocks, after `create` has ended. It can be repeated."""

    async def serve(self, record: Record) -> None:
        """Do whatever the host has to do for the sandbox in the background, from `create` until cancelled."""

    async def provide(self, needs: Needs, limits: Limits) -> Needs:
        """Install from outside what can be, and return what is left to the guest. Raises `PackagesUnavailable`."""

    def take_notice(self) -> str:
        """What the host has refused the code since the last call, in words for the model. It may be empty."""

    def measure(self, usage: Usage) -> Usage:
        """Correct the guest's figures with what the backend knows. It sends nothing, and works at any time."""

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        """Deliver a message and return its reply; with `boot`, start a supervisor first if none runs.

        The wait for the guest's answer, and no other, is the last thing that runs under `timer`.
        Raises `ReplyLost`, `SupervisorGone`, `TransportError`, `ProtocolError`, `TurnedAway`,
        or with `boot`, `SetupError`.
        """


@runtime_checkable
class Backend(Protocol):
    """A reusable description of sandboxes."""

    _secret_env: dict[str, str]

    def _conditions(self) -> Conditions:
        """What the code will meet in each of them."""

    def _new_sandbox(self, limits: Limits) -> Sandbox:
        """Does no I/O."""


def plan_sandbox(backend: Backend, limits: Limits) -> tuple[Sandbox, Conditions, list[str]]:
    """A sandbox that is yet to be created, its conditions, and the secrets that no error may show.

    The protocol's members have underscores because the backends are public, and the protocol is not.
    """
    return backend._new_sandbox(limits), backend._conditions(), list(backend._secret_env.values())  # noqa: SLF001
