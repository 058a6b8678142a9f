"""`BriqBackend`, and the checks of its arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping

from ..._limits import Limits
from ..conditions import Conditions
from ..variables import check_variables
from .markers import OWNER_VARIABLE, check_owner
from .sandbox import BriqSandbox
from .sdk import Client


class _Default(str):
    """A default that `is` can tell from the same text passed by hand."""


DEFAULT_IMAGE = _Default("python:3.12-slim")
DEFAULT_SLEEP = _Default("30m")
_MINUTES = {"m": 1, "h": 60, "d": 24 * 60}


class BriqBackend:
    """Describes briq sandboxes. It holds none, so one can serve any number of executors.

    `client` is a sync `briq_cloud.Briq`, which is left open; without one, each executor makes and closes its
    own from `BRIQ_API_KEY`. `image` needs python3 (3.10 or later) and pip. `size` is one of briq's. `sleep` is
    the idle time before the sandbox sleeps. `env` and `secret_env` are all of the environment that goes in.
    `owner` is a short label that `sweep` can select by.

    Raises `TypeError` or `ValueError` for a bad argument.
    """

    def __init__(
        self,
        *,
        client: Client | None = None,
        image: str = DEFAULT_IMAGE,
        size: str | None = None,
        sleep: str = DEFAULT_SLEEP,
        env: Mapping[str, str] | None = None,
        secret_env: Mapping[str, str] | None = None,
        owner: str | None = None,
    ) -> None:
        create = getattr(client, "create_sandbox", None)
        if client is not None and (create is None or inspect.iscoroutinefunction(create)):
            raise TypeError("client must be a sync briq_cloud.Briq, also in async code, where threads call it")
        if not (isinstance(image, str) and image.strip()):
            raise ValueError(f"image must be the name of a container image, not {image!r}")
        if size is not None and not (isinstance(size, str) and size):
            raise ValueError(f"size must be the name of a briq size, such as 'small', not {size!r}")
        if not _is_sleep_time(sleep):
            raise ValueError(f"sleep must be from '5m' to '7d' (in m, h or d) or 'never', not {sleep!r}")
        self._client = client
        self._env, self._secret_env = check_variables(env, secret_env)
        if OWNER_VARIABLE in self._env | self._secret_env:
            raise ValueError(f"{OWNER_VARIABLE} carries the owner's label. Pass owner= instead.")
        self._owner = check_owner(owner)
        self._options = {"image": str(image), "sleep": str(sleep)}
        if size is not None:
            self._options["size"] = size

    def __repr__(self) -> str:
        shown = {**self._options, "owner": self._owner}
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items() if value is not None)
        return f"BriqBackend({arguments})"

    def _conditions(self) -> Conditions:
        return Conditions(network="open", secrets=dict.fromkeys(self._secret_env, ()))

    def _new_sandbox(self, limits: Limits) -> BriqSandbox:
        env = dict(self._env)
        if self._owner is not None:
            env[OWNER_VARIABLE] = self._owner
        variables = {"env": env, "secret_env": self._secret_env}
        options = self._options | {name: each for name, each in variables.items() if each}
        return BriqSandbox(self._client, options, limits)


def _is_sleep_time(sleep: object) -> bool:
    match = re.fullmatch(r"([0-9]+)([mhd])", sleep) if isinstance(sleep, str) else None
    if match is None:
        return sleep == "never"
    return 5 <= int(match[1]) * _MINUTES[match[2]] <= 7 * _MINUTES["d"]
