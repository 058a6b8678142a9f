"""The only place, snapshots aside, where the kernel uses private names of CPython's. It works without them."""

from __future__ import annotations

import sys
from contextlib import suppress


def prefer_fork() -> None:
    """Keep `fork` as multiprocessing's default, as it was on Linux before Python 3.14.

    A fork has all of the action's variables, even those that cannot be pickled. The public `set_start_method`
    may be called only once, and that call is the code's to make.
    """
    if sys.version_info >= (3, 14) and sys.platform == "linux":
        import multiprocessing.context

        with suppress(AttributeError):
            multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
