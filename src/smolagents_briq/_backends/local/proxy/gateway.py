"""How a sandbox finds the proxy, and how the proxy gets its listening socket out of the sandbox."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Mapping
from dataclasses import replace

import anyio

from ...allowlist import Allowlist
from ...protocol import Record
from ...variables import Secret
from ..isolation.plan import PROXY_PORT, Plan
from . import trust
from .server import Proxy

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Gateway:
    """One sandbox's way out. The isolation is given `guest_end`, and sends the proxy's listener over it.

    Creating it blocks, and may raise `SetupError`.
    """

    def __init__(self, allowlist: Allowlist, label: str, hidden: list[str], secrets: Mapping[str, Secret]) -> None:
        self.proxy = Proxy(allowlist, label, hidden, secrets)
        self._allowlist = allowlist
        self._host_end, self.guest_end = socket.socketpair()
        self._claim = threading.Lock()  # Whichever of `serve` and `close` comes first closes both ends.

    def add_to(self, plan: Plan) -> Plan:
        """The plan, with what HTTP clients read. The code's own servers are reached directly, unless listed."""
        url = f"http://127.0.0.1:{PROXY_PORT}"
        direct = ",".join(name for name in _LOOPBACK_NAMES if not self._allowlist.names(name))
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        variables |= {name.upper(): value for name, value in variables.items()} | {"NODE_USE_ENV_PROXY": "1"}
        authority, certificates = self.proxy.authority, ""
        if authority or self.proxy.outbound.has_upstream or trust.host_has_own_authorities():
            certificates = trust.bundle(authority.certificate if authority else b"")
        variables |= plan.variables
        return replace(plan, proxy=self.guest_end, certificates=certificates, variables=variables)

    async def serve(self, record: Record) -> None:
        """Run the proxy until cancelled. The sandbox's process has been started."""
        if not self._claim.acquire(blocking=False):
            return
        self.guest_end.close()
        with self._host_end:
            await anyio.wait_readable(self._host_end)
            _, descriptors, _, _ = socket.recv_fds(self._host_end, 1, 1)
        if descriptors:  # There are none if the sandbox did not start.
            os.set_inheritable(descriptors[0], False)
            with socket.socket(fileno=descriptors[0]) as listener:
                await self.proxy.serve(listener, record)

    def close(self) -> None:
        """Release what `serve` has not taken over. Any thread may call this."""
        if self._claim.acquire(blocking=False):
            self.guest_end.close()
            self._host_end.close()
