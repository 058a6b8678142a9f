"""The guest's sockets, where Landlock cannot check them: on older kernels, and on the way to the proxy.

A new socket is a placeholder that is connected already, so the kernel will connect it nowhere else. When the
code binds or connects it, the warden does that to a socket of its own, and puts that in the placeholder's place.
"""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import struct
from collections.abc import Callable

from .call import AT_FDCWD, Call, error
from .policy import Policy

_LOOPBACK = "127.0.0.1"
_MAX_ADDRESS_BYTES = 110
_PROXY_TIMEOUT = 1.0


class TryAgain(Exception):
    """The call would block. The caller keeps waiting, while the warden answers others."""


class Sockets:
    """Lets the guest reach its own Unix sockets, and the proxy or the network if the policy has one."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._abstract_prefix = b"\0" + os.urandom(16).hex().encode()
        self._proxy_address: tuple[str, int] | None = None
        if policy.proxy is not None:
            with socket.socket(fileno=policy.proxy) as host, socket.create_server((_LOOPBACK, 0)) as listener:
                self._proxy_address = listener.getsockname()
                socket.send_fds(host, [b"!"], [listener.fileno()])

    def handlers(self) -> dict[str, Callable[[Call], None]]:
        return {"socket": _create_placeholder, "bind": self._bind, "connect": self._connect}

    def _bind(self, call: Call) -> None:
        family, address = _read_address(call)
        if family != socket.AF_UNIX:
            return self._use_network(call)
        with socket.socket(socket.AF_UNIX) as ours:
            os.chdir(call.link_to(AT_FDCWD))
            ours.bind(self._unix_name(address))  # The warden's own ruleset keeps this in the writable folders.
            ours.listen()  # Like a placeholder, a listening socket cannot connect.
            _substitute(call, ours)

    def _connect(self, call: Call) -> None:
        family, address = _read_address(call)
        if family == socket.AF_UNIX:
            self._connect_unix(call, self._unix_name(address))
        elif family == socket.AF_INET and self._proxy_address:
            if address[:6] != struct.pack("!H", self._policy.proxy_port) + socket.inet_aton(_LOOPBACK):
                raise error(errno.ECONNREFUSED)
            with socket.create_connection(self._proxy_address, _PROXY_TIMEOUT) as ours:
                ours.connect_ex(self._proxy_address)  # Until it is asked again, Linux holds the connect unfinished.
                ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _substitute(call, ours)
        else:
            self._use_network(call)

    def _connect_unix(self, call: Call, name: bytes) -> None:
        with socket.socket(socket.AF_UNIX) as ours:
            ours.setblocking(False)
            try:
                if name.startswith(b"\0"):
                    ours.connect(name)
                else:
                    with call.file_within(self._policy.writable, AT_FDCWD, os.fsdecode(name)) as path:
                        ours.connect(path)
            except BlockingIOError:
                if _descriptor_flags(call) & os.O_NONBLOCK:
                    raise
                raise TryAgain from None
            _substitute(call, ours)

    def _use_network(self, call: Call) -> None:
        if not self._policy.network:
            raise error(errno.EACCES)
        call.proceed()

    def _unix_name(self, address: bytes) -> bytes:
        """A path as it is. An abstract name gets a prefix that only this sandbox has, unless it has the network."""
        if address and not address.startswith(b"\0"):
            return address.partition(b"\0")[0]
        name = address or b"\0" + os.urandom(8)  # An empty address asks for any free name.
        if self._policy.network or name.startswith(self._abstract_prefix):
            return name
        return self._abstract_prefix + hashlib.sha256(name).hexdigest().encode()


def _create_placeholder(call: Call) -> None:
    if call.integer(0) == socket.AF_UNIX:
        placeholder, peer = socket.socketpair()
        peer.close()
    else:
        placeholder = socket.socket()
    with placeholder:
        if placeholder.family == socket.AF_INET:
            placeholder.bind((_LOOPBACK, 0))
            placeholder.connect(placeholder.getsockname())
        flags = call.integer(1)  # SOCK_NONBLOCK and SOCK_CLOEXEC have the values of their O_ namesakes.
        placeholder.setblocking(not flags & os.O_NONBLOCK)
        call.return_descriptor(placeholder.fileno(), flags)


def _read_address(call: Call) -> tuple[int, bytes]:
    data = call.memory(1, max(0, min(call.integer(2), _MAX_ADDRESS_BYTES)))
    if len(data) < 2:
        raise error(errno.EINVAL)
    return struct.unpack_from("H", data)[0], data[2:]


def _descriptor_flags(call: Call) -> int:
    return int(call.status("flags", f"fdinfo/{call.integer(0)}"), 8)


def _substitute(call: Call, ours: socket.socket) -> None:
    flags = _descriptor_flags(call)
    ours.setblocking(not flags & os.O_NONBLOCK)
    call.replace_descriptor(call.integer(0), ours.fileno(), flags)
    call.succeed()
