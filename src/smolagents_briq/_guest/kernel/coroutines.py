"""Running coroutines for code that does not know whether a loop is running."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_asyncio_run = asyncio.run


def run(main: Coroutine[Any, Any, Any], **options: Any) -> Any:
    """`asyncio.run`, in another thread if this one's loop is running."""
    if asyncio._get_running_loop() is None:
        return _asyncio_run(main, **options)
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(lambda: _asyncio_run(main, **options)).result()
    finally:
        pool.shutdown(wait=False)


def run_top_level(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, Any]) -> Any:
    """Run an action that has a top-level `await`, and may call `asyncio.run` as well."""
    asyncio.run = run
    try:
        return loop.run_until_complete(main)
    finally:
        asyncio.run = _asyncio_run
