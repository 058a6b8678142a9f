"""From the name that the user gave to an isolation."""

from __future__ import annotations

from .bubblewrap import Bubblewrap
from .plan import Isolation
from .unisolated import Unisolated


def choose_isolation(name: str) -> Isolation:
    """Blocks. Raises `SetupError` if this machine cannot provide it."""
    if name == "none":
        return Unisolated()
    return Bubblewrap()
