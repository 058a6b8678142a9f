"""The kernel's side of `snapshot` and `restore`."""

from __future__ import annotations

import gc
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from ..surroundings import Surroundings
from . import loading, rebuilders, saving
from .pickler import Pickler

_SHORTEST_SECRET = 8  # a shorter one would be found by chance in large data
# The kernel provides these names itself.
_PROVIDED = (
    *("__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtins__", "__file__", "_dh"),
    *("__warningregistry__", "__annotations__", "__annotate__", "__conditional_annotations__", "get_ipython"),
)


def save(
    file: IO[bytes],
    namespace: dict[str, Any],
    tools: Mapping[str, object],
    surroundings: Surroundings,
    limit: float,
    secret_digests: Collection[str],
) -> dict[str, str]:
    """Return why each variable that could not be saved was skipped. Raises `OverflowError` past the limit."""
    variables = {
        name: value
        for name, value in namespace.copy().items()
        if isinstance(name, str) and name not in _PROVIDED and name not in tools
    }
    secrets = [
        value
        for value in surroundings.first_environment.values()
        if len(value) >= _SHORTEST_SECRET and _digest(value) in secret_digests
    ]

    def make_pickler(target: IO[bytes] | None) -> Pickler:
        return Pickler(saving.Sink(target, limit, secrets), tools, surroundings.work)

    with _without_collection():
        return saving.save(variables, surroundings.record(secrets), file, make_pickler)


def load(
    file: IO[bytes], namespace: dict[str, Any], keep: Collection[str], surroundings: Surroundings
) -> dict[str, str]:
    """Return why each variable that is missing was not saved or could not be loaded."""
    rebuilders.work = surroundings.work
    with _without_collection():
        return loading.load(file, namespace, keep, surroundings.apply)


def _digest(value: str) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk a large new heap again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
