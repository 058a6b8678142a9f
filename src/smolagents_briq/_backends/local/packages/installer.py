"""Running the installer in a sandbox of its own, which has the network and nothing of the code's."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ...._guest.install.environment import SHARED_PACKAGES
from ...._limits import Limits
from ...protocol import PackagesUnavailable
from ..interpreter import Interpreter
from ..isolation.plan import Isolation, Plan
from ..process import spawn
from .index import IndexSettings, hide_credentials
from .sources import Source

_POLL_INTERVAL = 0.01
_END_TIMEOUT = 6.0


@dataclass(frozen=True)
class Order:
    """What to install: needs, each of which may be met already, and sources, which are always installed."""

    needs: Sequence[tuple[str, str]]
    sources: Sequence[Source]


class IsolatedInstaller:
    """Adds to the packages at `present`, which it can only read."""

    def __init__(
        self, isolation: Isolation, interpreter: Interpreter, memory_mb: int, index: IndexSettings, present: Path
    ) -> None:
        self._isolation = isolation
        self._interpreter = interpreter
        self._memory_mb = memory_mb
        self._index = index
        self._present = present

    def install(self, order: Order, folder: Path, limits: Limits, must_stop: Callable[[], bool]) -> Path | None:
        """Return a new folder, in `folder`, with the present packages and the additions, or None if there are none.

        Blocks, and raises `PackagesUnavailable`. The installer's processes have all ended by then.
        """
        work = folder / "work"
        work.mkdir()
        copies = {each.copy_into(work / f"source-{number}"): each for number, each in enumerate(order.sources)}
        request = {
            "needs": [*order.needs, *(("", f"{copy}{source.extras}") for copy, source in copies.items())],
            "wheels": [str(copy) for copy in copies if copy.suffix == ".whl"],
            "originals": {str(copy): os.path.realpath(source.path) for copy, source in copies.items()},
            "timeout": limits.install_timeout,
        }
        (work / "request.json").write_text(json.dumps(request))
        (work / "netrc").write_text(self._index.netrc(requirement for _, requirement in order.needs))
        self._run(work, must_stop)
        try:
            result = (work / "result").rename(folder / "result")
        except FileNotFoundError:
            return None
        if result.is_symlink() or not result.is_dir():  # A link would bring some other folder of the host's in.
            raise PackagesUnavailable("A package's build has tampered with the installer's result.")
        return result

    def _run(self, work: Path, must_stop: Callable[[], bool]) -> None:
        ours = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "UV_COMPILE_BYTECODE": "1",  # No sandbox can write bytecode later, since the packages are read-only.
            "NETRC": str(work / "netrc"),
            SHARED_PACKAGES: str(self._present),
        }
        plan = Plan(
            interpreter=self._interpreter,
            memory_mb=self._memory_mb,
            arguments=["install.cache_entry", str(work)],
            variables=self._index.variables | ours,
            readable=[str(self._present.parent), *self._index.paths],
            writable=[str(work)],
            network=True,
        )
        host_end, guest_end = socket.socketpair()
        with host_end:
            with guest_end, ExitStack() as files:
                process = spawn(self._isolation.command(plan, files), guest_end)
            while process.wait(_POLL_INTERVAL) is None and not must_stop():
                pass
        try:
            status = process.wait(_END_TIMEOUT / 2)
            stderr = hide_credentials(process.read_stderr())
        finally:
            process.end(_END_TIMEOUT)
        if status != 0:
            raise PackagesUnavailable(stderr or "The installer was killed.")
