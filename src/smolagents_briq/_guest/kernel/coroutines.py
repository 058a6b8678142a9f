"""Running coroutines for code that does not know whether a loop is running."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run(main: Coroutine[Any, Any, Any], **options: Any) -> Any:
    """`asyncio.run`, in another thread if this one's loop is running."""
    if not _is_loop_running():
        return asyncio.run(main, **options)
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(lambda: asyncio.run(main, **options)).result()
    finally:
        pool.shutdown(wait=False)


def run_top_level(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, Any]) -> Any:
    """Run an action that has a top-level `await`, and may call `asyncio.run` as well."""
    actions_asyncio = vars(sys.modules["asyncio"])  # ours is a copy
    plain_run, actions_asyncio["run"] = actions_asyncio["run"], run
    try:
        return loop.run_until_complete(main)
    finally:
        actions_asyncio["run"] = plain_run


def _is_loop_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
