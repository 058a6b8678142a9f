"""What an import can leave behind that forks would lose, or share with each other."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from .. import processes

_THREAD_SECONDS = 0.2  # for one that is about to end, as Matplotlib's timer is


class Leftovers:
    """Compares the process with how it was when this was made. Nothing is to be added to `folders`."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._descriptors = processes.open_descriptors()
        self._listings = {folder: set(os.listdir(folder)) for folder in folders}

    def find(self) -> Iterator[str]:
        """Each of them, in a few words."""
        if processes.descendants(os.getpid()):
            yield "another process running"
        if _has_threads():
            yield "a thread running"
        if processes.open_descriptors() - self._descriptors:
            yield "a file or a socket open"
        if any(map(_can_change, Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines())):
            yield "shared memory"
        yield from (
            f"files in {folder}" for folder, names in self._listings.items() if set(os.listdir(folder)) - names
        )
        # The proxy's certificates are each sandbox's own, so the template cannot read them.
        if not os.path.exists(os.environ.get("SSL_CERT_FILE", "/")) and _has_tls_context():
            yield "a TLS context that lacks the sandbox's certificates"


def _has_tls_context() -> bool:
    ssl = sys.modules.get("ssl")
    return ssl is not None and any(issubclass(type(each), ssl.SSLContext) for each in gc.get_objects())


def _has_threads() -> bool:
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            with suppress(AssertionError, RuntimeError):  # It is not Python's own, and cannot be joined.
                thread.join(_THREAD_SECONDS)
    # A library that is made for forking, such as OpenBLAS, stops its threads now and starts them again on demand.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return bool(processes.other_threads())


def _can_change(mapping: str) -> bool:
    """Whether this line of /proc/self/maps is a shared mapping that could be made writable."""
    _, permissions, _, _, _, *path = mapping.split(maxsplit=5)
    if not permissions.endswith("s"):
        return False
    return "w" in permissions or not (path and os.path.isfile(path[0]) and path[0].startswith(("/usr/", "/lib")))
