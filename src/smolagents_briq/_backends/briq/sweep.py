"""Finding and destroying the sandboxes that killed processes have left on briq, which has no time to live."""

from __future__ import annotations

import math
import numbers
from contextlib import closing

from ..._errors import ExecutorError
from ..._telemetry import logger
from ..backoff import Backoff
from .listing import Account, ListedSandbox
from .markers import check_owner, is_our_name
from .sdk import Client, destroy_sandbox, is_temporary, make_client, retry_after

_RETRY_SECONDS = 5  # for each sandbox; the next sweep takes what this one could not


def sweep(*, idle: float, owner: str | None = None, destroy: bool = False) -> list[str]:
    """Return the ids of this library's briq sandboxes that have been unused for `idle` seconds. It blocks.

    It looks at the whole team of `BRIQ_API_KEY`, or with `owner`, at the sandboxes made by
    `BriqBackend(owner=owner)`. With `destroy` it destroys them, whether or not their executors are still open.

    Raises `TypeError` or `ValueError` for a bad argument, `SetupError` for a missing or refused key, and
    `TransportError` if the listing fails. If some cannot be destroyed, it destroys the rest and then raises an
    `ExecutorError` that names them.
    """
    if not isinstance(destroy, bool):
        raise TypeError(f"destroy must be True or False, not {destroy!r}")
    sandboxes = find_idle(idle, owner)
    if destroy and sandboxes:
        destroy_all(sandboxes)
    return [sandbox.id for sandbox in sandboxes]


def find_idle(idle: float, owner: str | None) -> list[ListedSandbox]:
    if isinstance(idle, bool) or not isinstance(idle, numbers.Real) or not 0 <= idle < math.inf:
        raise ValueError(f"idle must be a finite number of seconds, 0 or more, not {idle!r}")
    check_owner(owner)
    return [
        sandbox
        for sandbox in Account.from_environment().list_sandboxes()
        if is_our_name(sandbox.name)
        and (owner is None or sandbox.owner == owner)
        and (sandbox.idle is not None and sandbox.idle >= idle)
    ]


def destroy_all(sandboxes: list[ListedSandbox]) -> None:
    failures: dict[str, Exception] = {}
    with closing(make_client()) as client:
        for sandbox in sandboxes:
            try:
                _destroy(client, sandbox.id)
            except Exception as error:
                failures[sandbox.id] = error
            else:
                logger.info("Sandbox %s: destroyed by a sweep", sandbox.id)
    if failures:
        reasons = "".join(f"\n{sandbox_id}: {error}" for sandbox_id, error in failures.items())
        raise ExecutorError(
            f"{len(failures)} of {len(sandboxes)} sandboxes could not be destroyed. Sweep again.{reasons}"
        ) from ExceptionGroup("the failed destroys", list(failures.values()))


def _destroy(client: Client, sandbox_id: str) -> None:
    backoff = Backoff(_RETRY_SECONDS)
    while True:
        try:
            return destroy_sandbox(client, sandbox_id)
        except Exception as error:
            if not (is_temporary(error) and backoff.wait(retry_after(error))):
                raise
