"""The way in for host tools that would run a model's code in this process, and get a sandbox for it instead.

`_agents/hosting.py` registers them, since nothing here knows an agent or can make an executor.
"""

from __future__ import annotations

import abc
import functools
from typing import Any

from .._backends.protocol import Backend
from .._core.owner import SandboxOwner


class StandIn(abc.ABC):
    """Is called in a tool's place, and has the same attributes."""

    kind: str  # what the tool is, for an error that says why it cannot move into the sandbox

    @abc.abstractmethod
    async def prepare(self) -> None:
        """Start the sandboxes that a call will need."""

    @abc.abstractmethod
    def withdraw(self) -> None:
        """Begin to destroy them."""


@functools.singledispatch
def stand_in_for(tool: Any, host: SandboxOwner, backend: Backend) -> StandIn | None:
    """The tool's stand-in, if it needs one. Its sandboxes come from `backend`, and end with that of `host`."""
    return None
