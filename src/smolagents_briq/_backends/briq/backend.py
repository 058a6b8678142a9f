"""Sandboxes in briq's cloud: describing, creating and destroying them."""

from __future__ import annotations

import inspect
import re
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

import smolagents

from ..._concurrency.timer import Timer
from ..protocol import KERNEL_REQUIREMENTS, check_variables
from .sdk import Backoff, Client, code_of, make_client, was_lost, was_refused
from .transport import BriqLink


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
        self._options = {"image": str(image), "sleep": str(sleep)} | ({} if size is None else {"size": size})

    def __repr__(self) -> str:
        return f"BriqBackend({', '.join(f'{name}={value!r}' for name, value in self._options.items())})"

    def _new_sandbox(self) -> BriqSandbox:
        variables = {"env": self._env, "secret_env": self._secret_env}
        return BriqSandbox(self._client, self._options | {name: each for name, each in variables.items() if each})


def _is_sleep_time(sleep: object) -> bool:
    match = re.fullmatch(r"([0-9]+)([mhd])", sleep) if isinstance(sleep, str) else None
    return 5 <= int(match[1]) * _MINUTES[match[2]] <= 7 * _MINUTES["d"] if match else sleep == "never"


class BriqSandbox:
    poll_interval = 1.0
    requirements: tuple[str, ...] = (
        f"smolagents=={smolagents.__version__}",
        "numpy>=1.26,<3",
        *KERNEL_REQUIREMENTS,
    )
    install_hint = ""

    def __init__(self, client: Client | None, options: Mapping[str, Any]) -> None:
        self.handle: Any = None
        self.may_exist = False
        self._client = client
        self._owns_client = client is None
        self._options = options
        self._name = f"smolagents-{uuid.uuid4().hex[:16]}"  # briq cannot list, so this is what people look for
        self._key = str(uuid.uuid4())
        self._id: str | None = None
        self._link = BriqLink(self._name)

    @property
    def label(self) -> str:
        return self._id or f"{self._name} (idempotency key {self._key})"

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        self._client = self._client or make_client()
        backoff = Backoff(timeout)
        while not abandoned.is_set():
            try:
                return self._create_once(timeout)
            except Exception as error:
                can_repeat = (was_refused(error) or was_lost(error)) and self._id is None
                if not can_repeat or (delay := backoff.delay_after(error)) is None:
                    raise
            abandoned.wait(delay)

    def destroy(self, timeout: float) -> None:
        backoff = Backoff(timeout)
        while self.may_exist:
            try:
                self._destroy_once(timeout)
            except Exception as error:
                if not self.may_exist or code_of(error) == "not_found":
                    break
                if not (was_refused(error) or was_lost(error)) or (delay := backoff.delay_after(error)) is None:
                    raise
                time.sleep(delay)
        self.handle, self.may_exist = None, False
        if self._owns_client and self._client is not None:
            client, self._client = self._client, None
            client.close()

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        return await self._link.exchange(self.handle, message, timer, max_bytes, boot)

    def _create_once(self, timeout: float) -> None:
        assert self._client is not None
        try:
            self.handle = self._client.create_sandbox(
                name=self._name, idempotency_key=self._key, wait_timeout=timeout, **self._options
            )
        except Exception as error:
            self._id = getattr(error, "sandbox_id", None) or self._id
            if self._id or was_lost(error):
                self.may_exist = True
            elif code_of(error) not in (None, "auth") and not was_refused(error):
                self.may_exist = False  # briq's verdict on this key, which also settles an earlier doubt
            raise
        self._id, self.may_exist = self.handle.id, True

    def _destroy_once(self, timeout: float) -> None:
        assert self._client is not None
        if self._id is None:
            self._create_once(timeout)  # the same key finds the sandbox whose answer was lost
        assert self._id is not None
        (self.handle or self._client.sandbox(self._id)).destroy()
        self.may_exist = False
