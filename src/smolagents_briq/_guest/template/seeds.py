"""Giving each kernel its own random numbers, as an import of its own would have."""

from __future__ import annotations

import gc
import os
import random
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LARGEST_CHOSEN_SEED = 2**64  # NumPy takes 128 bits from the system, and a seed that a person chose is shorter.


class Generators:
    """The random generators that the system seeded during the imports, and not those with a chosen seed."""

    def __init__(self) -> None:
        self._pythons: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._numpys: list[Any] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        plain_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._pythons.add if a is None else self._pythons.discard)(generator)
            plain_seed(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            random.Random.seed = plain_seed  # type: ignore[method-assign]
        if numpy := sys.modules.get("numpy.random"):
            found = [each for each in gc.get_objects() if issubclass(type(each), numpy.BitGenerator)]
            self._numpys = list(filter(_is_seeded_by_system, found))

    def reseed(self) -> None:
        """`random`'s own generator does this by itself in every fork."""
        for python in self._pythons:
            python.seed()
        for numpy in self._numpys:
            numpy.__init__()  # This renews the seed sequence too, from which `spawn` makes further generators.
        if torch := sys.modules.get("torch"):
            torch.seed()
        if multiprocessing := sys.modules.get("multiprocessing"):
            multiprocessing.current_process().authkey = os.urandom(32)


def _is_seeded_by_system(generator: Any) -> bool:
    entropy = getattr(generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy > _LARGEST_CHOSEN_SEED
