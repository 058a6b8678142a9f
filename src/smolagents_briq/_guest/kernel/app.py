"""The kernel's process, from its start to its first request."""

from __future__ import annotations

import gc
import os
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import processes
from . import background, cpython, import_hooks, patches, preloading, spare


def main(work: str, control: str, memory_mb: str) -> None:
    processes.limit(int(memory_mb))
    serve(prepare(work), work, socket.socket(fileno=int(control)))


def prepare(work: str) -> Any:
    """Do the imports, and make a kernel that has no socket or thread yet, so that the process may still fork."""
    # Nothing that is made while starting is garbage, and a collection would only copy pages after the fork.
    gc.disable()
    with _hidden("debugpy", "jedi"):  # a debugger and a completer: much of the start-up time, and of no use
        from . import jupyter, requests  # noqa: F401 (it is to be shielded below)

        kernel = jupyter.create_kernel(ModuleType("__main__"), os.path.abspath("ipython"))
    _prepare_for_actions(work)
    patches.shield_own_modules()
    gc.freeze()
    gc.enable()
    return kernel


def serve(kernel: Any, work: str, control: socket.socket, on_turn: Callable[[], None] = lambda: None) -> None:
    """`on_turn` is called once in each process that becomes a kernel."""
    from .requests import Requests

    state = Path.cwd()
    calls = spare.wait_for_turn(control)
    on_turn()
    os.setpgid(0, 0)  # signals that the code sends to its group miss the supervisor
    processes.die_with_parent()
    kernel.listen()
    os.chdir(work)
    preloading.import_all()  # The spare is forked first, since a module's threads would be missing in it.
    sys.path.insert(0, work)
    kernel.on_request = Requests(kernel.shell, state, Path(work), calls).handle
    kernel.start()


@contextmanager
def _hidden(*modules: str) -> Iterator[None]:
    """Make these modules fail to import, for a while."""
    sys.modules.update(dict.fromkeys(modules))  # type: ignore[arg-type]
    yield
    for name in modules:
        del sys.modules[name]


def _prepare_for_actions(work: str) -> None:
    sys.argv = [""]
    sys.breakpointhook = lambda *args, **kwargs: None
    background.track_origins()
    cpython.prefer_fork()
    import_hooks.install(work)
    # Python 3.12 says this at a fork, of threads that are ZeroMQ's and not the code's.
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded")
