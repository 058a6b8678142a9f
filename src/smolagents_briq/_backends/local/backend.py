"""Sandboxes on this machine."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from ..._errors import SetupError
from ..._limits import check_count
from ..protocol import check_variables
from .settings import Settings

if TYPE_CHECKING:
    from ..protocol import Sandbox


class LocalBackend:
    """Describes sandboxes on this machine. It holds none, so one can serve any number of executors.

    `python` is the interpreter for the code (by default this one); it needs ipykernel and jupyter-client.
    `network` lets the code reach whatever this machine can. `env` and `secret_env` are all of the
    environment that goes in. `memory_mb` bounds each process's address space, and the working folder.
    `isolation="none"` does without bubblewrap: the code can then do whatever you can, network included.

    Raises `TypeError` or `ValueError` for a bad argument.
    """

    def __init__(
        self,
        *,
        python: str | os.PathLike[str] | None = None,
        network: bool = False,
        env: Mapping[str, str] | None = None,
        secret_env: Mapping[str, str] | None = None,
        isolation: Literal["bubblewrap", "none"] = "bubblewrap",
        memory_mb: int = 2048,
    ) -> None:
        if isolation not in ("bubblewrap", "none"):
            raise ValueError(f"isolation must be 'bubblewrap' or 'none', not {isolation!r}")
        if not isinstance(network, bool):
            raise TypeError(f"network must be True or False, not {network!r}")
        plain, self._secret_env = check_variables(env, secret_env)
        self._settings = Settings(
            python=sys.executable if python is None else os.fspath(python),
            isolation=isolation,
            network=network,
            memory_mb=check_count("memory_mb", memory_mb),
            variables=plain | self._secret_env,
        )

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"LocalBackend(python={settings.python!r}, network={settings.network}, "
            f"isolation={settings.isolation!r}, memory_mb={settings.memory_mb})"
        )

    def _new_sandbox(self) -> Sandbox:
        if os.name != "posix":
            raise SetupError("LocalBackend needs Linux or macOS. On Windows, use briq or WSL 2.")
        from .sandbox import LocalSandbox  # POSIX only

        return LocalSandbox(self._settings)
