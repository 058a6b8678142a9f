"""Destroying a sandbox when every connection of a borrowed client is taken by a running action.

The SDK shows neither a client's pool nor its key. So the only way round is a second client, for the key in the
environment, and that helps only if this key can see the sandbox.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent import futures
from contextlib import closing, suppress
from typing import TypeVar

from ..._concurrency.threads import start_thread
from .sdk import Client, SdkSandbox, destroy_sandbox, make_client

T = TypeVar("T")

_QUEUE_SECONDS = 1.0  # a destroy that takes longer may be waiting for a connection

_open_requests: set[object] = set()


def hold_connection(request: Callable[[], T]) -> T:
    """Make an SDK call that may keep its connection for long, even after its caller has given up."""
    token = object()
    _open_requests.add(token)
    try:
        return request()
    finally:
        _open_requests.remove(token)


def destroy_without_queueing(client: Client, sandbox_id: str, name: str, handle: SdkSandbox | None) -> None:
    """Make one attempt with the borrowed client, and another with the environment's if that one is held up."""
    if not (_open_requests and os.environ.get("BRIQ_API_KEY")):
        return destroy_sandbox(client, sandbox_id, handle)
    try:
        attempt = start_thread(destroy_sandbox, client, sandbox_id, handle)
    except RuntimeError:  # Python 3.12 starts no thread from an atexit handler, and the destroy must happen.
        return destroy_sandbox(client, sandbox_id, handle)
    if futures.wait([attempt], _QUEUE_SECONDS).not_done:
        # Any failure here proves nothing. To another team's key, even a live sandbox is "not found".
        with suppress(Exception), closing(make_client()) as spare:
            found = spare.sandbox(sandbox_id)
            if found.info.name == name and found.info.state != "destroying":
                found.destroy()
                return None
    return attempt.result()
