"""One briq sandbox: creating and destroying it without losing track of it.

A create whose answer is lost, or is a 5xx, is in doubt: there may be a sandbox whose id we do not know. Two things
settle that. One is briq's replay of the idempotency key. The other is the team's listing, which we can read only
when the environment's key is the one in use. A refusal settles nothing, since briq may refuse a repeat before it
looks up the key.
"""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._concurrency.threads import start_thread
from ..._concurrency.timer import Timer
from ..._errors import ExecutorError, SetupError, TransportError
from ..._limits import Limits
from ..._telemetry import logger
from ..backoff import Backoff
from ..remote import RemoteSandbox
from ..usage import Usage
from .busy_client import destroy_without_queueing
from .listing import Account
from .markers import new_name
from .sdk import (
    Client,
    SdkSandbox,
    code_of,
    destroy_sandbox,
    is_temporary,
    make_client,
    remedy_for,
    retry_after,
    status_of,
    was_lost,
)
from .transport import BriqTransport

_MOST_REPLAYS = 4  # a gateway may fail a few creates in a row by chance
_KEY_SECONDS = 23 * 3600  # briq forgets a key after a day
_PRICE_SECONDS = 60  # how old the cost may get before it is worth a request
_LAST_PRICE_SECONDS = 1.0  # how long a destroy waits for that request


class BriqSandbox(RemoteSandbox):
    """A sandbox whose create and destroy repeat their requests until their deadline.

    `may_exist` is false only when briq has shown that there is no sandbox. Without a `client`, it makes one from
    the environment and closes it after the destroy.
    """

    poll_interval = 1.0
    install_hint = ""

    def __init__(self, client: Client | None, options: Mapping[str, Any], limits: Limits) -> None:
        self.handle: SdkSandbox | None = None
        self.may_exist = False
        self._client = client
        self._owns_client = client is None
        self._account: Account | None = None
        self._name = new_name()
        self._transport = BriqTransport(self._name, limits.transfer_timeout)
        self._options = options
        self._id: str | None = None
        self._key = str(uuid.uuid4())
        self._key_expiry = math.inf
        self._is_repeat = False  # whether the key has been sent before
        self._knows_receipt = False  # whether briq has answered the key with a sandbox that the SDK rejected
        self._cost_cents = 0.0
        self._priced_at = time.monotonic()
        self._replays = 0  # the 5xx answers to the key that no outage explains

    @property
    def label(self) -> str:
        return self._id or f"{self._name} (idempotency key {self._key})"

    @property
    def _advice(self) -> str:
        return f"Look for {self._name} in briq's dashboard, or run `smolagents-briq sweep`."

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        if self._client is None:
            self._client = make_client()
            with suppress(SetupError):  # the SDK found its key somewhere else, so we cannot list
                self._account = Account.from_environment()
        backoff = Backoff(timeout)
        while not abandoned.is_set():
            key = self._key
            try:
                return self._create_once(self._client, timeout)
            except Exception as error:
                can_repeat = self._id is None and (self._key != key or self._may_pass(error))
                if not (can_repeat and backoff.wait(retry_after(error), abandoned)):
                    if remedy := remedy_for(error):
                        error.add_note(remedy)
                    raise

    def destroy(self, timeout: float) -> None:
        backoff = Backoff(timeout)
        with suppress(RuntimeError):  # Python 3.12 starts no thread from an atexit handler.
            futures.wait(self._refresh_cost(), _LAST_PRICE_SECONDS)
        while self.may_exist:
            assert self._client is not None
            try:
                if self._id is None:
                    self._create_once(self._client, timeout)  # to learn the id
                    continue
                if self._owns_client:
                    destroy_sandbox(self._client, self._id, self.handle)
                else:
                    destroy_without_queueing(self._client, self._id, self._name, self.handle)
                self.may_exist = False
            except Exception as error:
                if self.may_exist and not (self._may_pass(error) and backoff.wait(retry_after(error))):
                    raise
        self._cost_cents, self.handle = self._read_cost(), None
        if self._owns_client and self._client is not None:
            client, self._client = self._client, None
            client.close()

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self.handle is not None
        reply = await self._transport.exchange(self.handle, message, timer, max_bytes, boot)
        self._refresh_cost()
        return reply

    def measure(self, usage: Usage) -> Usage:
        return replace(usage, cost_cents=self._read_cost())

    def _read_cost(self) -> float:
        cost = getattr(getattr(self.handle, "info", None), "cost_cents_so_far", None)
        return max(self._cost_cents, cost or 0)

    def _refresh_cost(self) -> list[futures.Future[Any]]:
        """Start fetching the status if it is old. If that fails, the older figure stands."""
        if self.handle is None or time.monotonic() - self._priced_at < _PRICE_SECONDS:
            return []
        self._priced_at = time.monotonic()
        return [start_thread(self.handle.refresh)]

    def _may_pass(self, error: Exception) -> bool:
        """Whether the same request may fare better later."""
        if self._id is None and (_start_failed(error) or self._replays >= _MOST_REPLAYS):
            return False
        return is_temporary(error) or isinstance(error, TransportError)

    def _create_once(self, client: Client, timeout: float) -> None:
        """Get a running sandbox, or raise after recording all that the failure shows."""
        was_in_doubt, is_repeat = self.may_exist, self._is_repeat
        if not is_repeat:
            self._is_repeat, self._key_expiry = True, time.time() + _KEY_SECONDS
        elif time.time() > self._key_expiry:
            raise ExecutorError(
                "briq has forgotten the idempotency key, so repeating the create would only make another sandbox. "
                + self._advice
            )
        options = dict(self._options)
        if self._knows_receipt:  # briq replays the same sandbox, and the SDK checks only what it was given.
            del options["image"]
        try:
            handle = client.create_sandbox(
                name=self._name, idempotency_key=self._key, wait_timeout=timeout, **options
            )
        except Exception as error:
            if _rejects_receipt(error) and not self._knows_receipt:
                self._knows_receipt = self.may_exist = True
                return self._create_once(client, timeout)
            if sandbox_id := getattr(error, "sandbox_id", None):  # the SDK made it, and could not destroy it
                self._id, self.may_exist = sandbox_id, True
            elif is_repeat and _is_gone(error):
                self.may_exist = False
                self._renew_key()
            elif _start_failed(error):
                self.may_exist = False
            elif was_in_doubt and status_of(error) not in (409, 429):  # those two only ask us to wait
                self._settle(client, error, timeout)
            elif was_lost(error):
                self.may_exist = True
            if self.handle is None:
                raise
        else:
            self.handle, self._id, self.may_exist = handle, handle.id, True

    def _settle(self, client: Client, error: Exception, timeout: float) -> None:
        """Learn what we can about a create in doubt, whose repeat has failed with this error."""
        is_server_error = (status_of(error) or 0) >= 500
        if self._account is None:
            if is_server_error:
                self._count_replay(client, error)
            return
        try:
            found = [each for each in self._account.list_sandboxes(timeout) if each.name == self._name]
        except (SetupError, TransportError) as failure:
            logger.info("Sandbox %s: it could not be looked up by name. %s", self.label, failure)
            if isinstance(failure, TransportError) and not is_temporary(error):
                raise failure from error  # the listing is now the only request worth repeating
            return
        if len(found) == 1 and found[0].state == "running":
            self.handle, self._id = client.sandbox(found[0].id), found[0].id
            return
        for sandbox in found:
            destroy_sandbox(client, sandbox.id)
        self.may_exist = False
        if found or is_server_error:
            self._renew_key()

    def _count_replay(self, client: Client, error: Exception) -> None:
        """Tell a 5xx that briq has stored for the key from an outage, by whether other requests are answered."""
        try:
            client.sandbox(f"bq_{uuid.uuid4().hex}")
        except Exception as answer:
            if is_temporary(answer):
                return
        self._replays += 1
        if self._replays >= _MOST_REPLAYS:
            error.add_note(
                "briq replays this error for the idempotency key, so repeating the create cannot tell whether it "
                f"made a sandbox. {self._advice}"
            )

    def _renew_key(self) -> None:
        """briq replays a key's first answer for a day, so a key that has no sandbox will never get one."""
        self._key, self._is_repeat, self._knows_receipt = str(uuid.uuid4()), False, False


def _rejects_receipt(error: Exception) -> bool:
    """Whether briq made the sandbox, and the SDK kept its id back because the reply differs from the request.

    It does if briq spells the image in full. That has the code of a lost answer, so only the text tells them apart.
    """
    return code_of(error) == "outcome_unknown" and "not the one asked for" in str(error)


def _start_failed(error: Exception) -> bool:
    """Whether briq made a sandbox that did not start, which the SDK has destroyed.

    The SDK gives that the code of a failed connection, so only the text tells them apart.
    """
    ended_in_another_state = code_of(error) == "unavailable" and "not running" in str(error)
    return code_of(error) == "timeout" or (ended_in_another_state and status_of(error) is None)


def _is_gone(error: Exception) -> bool:
    """Whether briq replayed a key whose sandbox is destroyed, as the SDK leaves it after one failed poll."""
    return code_of(error) == "not_found" or (_start_failed(error) and "is destroy" in str(error))
