"""Which action each thread, pool job and task works for.

A task inherits that with its context. A thread and a pool job have no such link to their origin, so
`track_origins` adds one to the two public methods that start them.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any


class Work:
    """The threads and pool jobs that one action has started, directly or through each other."""

    def __init__(self) -> None:
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.jobs: set[Future[Any]] = set()

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.jobs or any(thread in self.threads for thread in threading.enumerate()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True


_of_context: ContextVar[Work | None] = ContextVar("work", default=None)
_of_thread: weakref.WeakKeyDictionary[threading.Thread, Work] = weakref.WeakKeyDictionary()


def begin() -> Work:
    """Count what the calling thread does from now on as a new action's."""
    work = Work()
    _of_context.set(work)
    return work


def current() -> Work | None:
    return _of_context.get() or _of_thread.get(threading.current_thread())


def track_origins() -> None:
    plain_start = threading.Thread.start
    plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(plain_start)
    def start(thread: threading.Thread) -> None:
        if work := current():
            _of_thread.setdefault(thread, work)
            work.threads.add(thread)
        plain_start(thread)

    @functools.wraps(plain_submit)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        work = current()
        if work is None or _runs_elsewhere(pool):
            return plain_submit(pool, function, *args, **kwargs)
        job = plain_submit(pool, _run_for, work, function, *args, **kwargs)
        work.jobs.add(job)
        job.add_done_callback(work.jobs.discard)
        return job

    threading.Thread.start = start  # type: ignore[assignment, method-assign]
    ThreadPoolExecutor.submit = submit  # type: ignore[assignment, method-assign]


def _runs_elsewhere(pool: ThreadPoolExecutor) -> bool:
    """Python 3.14 has a subclass that pickles its jobs for other interpreters."""
    return any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(pool).__mro__)


def _run_for(work: Work, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _of_context.set(work)
    try:
        return function(*args, **kwargs)
    finally:
        _of_context.reset(token)
