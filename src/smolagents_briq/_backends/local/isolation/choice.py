"""From the name that the user gave to an isolation that works here."""

from __future__ import annotations

from collections.abc import Callable

from ...._errors import SetupError
from .bubblewrap import Bubblewrap
from .landlock.isolation import Landlock
from .plan import Isolation
from .unisolated import Unisolated

_CANDIDATES: dict[str, list[Callable[[], Isolation]]] = {
    "auto": [Bubblewrap, Landlock],
    "bubblewrap": [Bubblewrap],
    "landlock": [Landlock],
    "none": [Unisolated],
}


def choose_isolation(name: str) -> Isolation:
    """Blocks. Raises `SetupError`, with each candidate's reason, if this machine cannot provide it."""
    lines = []
    for candidate in _CANDIDATES[name]:
        try:
            return candidate()
        except SetupError as error:
            lines.append(str(error))
    if name == "auto":
        lines.append("CommandBackend can run the sandbox in a container or a virtual machine instead.")
    else:
        lines.append("LocalBackend(isolation='auto') takes whichever of bubblewrap and Landlock works here.")
    lines.append("For code that you trust, LocalBackend(isolation='none') runs without isolation.")
    raise SetupError("\n".join(lines))
