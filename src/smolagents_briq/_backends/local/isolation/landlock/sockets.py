"""The guest's sockets, where Landlock cannot check them.

When the code binds or connects a socket, the warden does that to one of its own, and puts that in its place. On
older kernels, and on the way to the proxy, a new socket is also a placeholder that is connected already, so the
kernel will connect it nowhere else.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Callable

from ....._guest.libc import error
from .abstract_names import AbstractNames
from .call import AT_FDCWD, Call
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
        self._writable = tuple(f"{folder}/" for folder in policy.writable)
        self._abstract_names = AbstractNames(policy.root)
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
        name = _unix_name(address)
        with self._new_socket(call) as ours:
            if _is_path(name) or self._policy.network:
                os.chdir(call.link_to(AT_FDCWD))
                os.umask(int(call.status("Umask"), 8))
                ours.bind(name)  # The warden's own ruleset keeps this in the writable folders.
            else:
                self._abstract_names.bind(ours, name)
            if self._policy.uses_placeholders:
                ours.listen()  # Like a placeholder, a listening socket cannot connect.
            _substitute(call, ours)

    def _connect(self, call: Call) -> None:
        family, address = _read_address(call)
        if family == socket.AF_UNIX:
            self._connect_unix(call, _unix_name(address))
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
        if own := self._abstract_names.find(name):
            self._connect_to(call, own)
        elif not self._policy.uses_placeholders:
            call.proceed()
        elif _is_path(name):
            with call.file_within(self._writable, AT_FDCWD, os.fsdecode(name)) as path:
                self._connect_to(call, path)
        elif self._policy.network:
            self._connect_to(call, name)
        else:
            raise error(errno.ECONNREFUSED)

    def _connect_to(self, call: Call, address: str | bytes) -> None:
        with self._new_socket(call) as ours:
            ours.setblocking(False)
            try:
                ours.connect(address)
            except BlockingIOError:
                if _descriptor_flags(call) & os.O_NONBLOCK:
                    raise
                raise TryAgain from None
            _substitute(call, ours)

    def _new_socket(self, call: Call) -> socket.socket:
        """A Unix socket of the same type as the caller's."""
        link, kind = call.link_to(call.integer(0)), socket.SOCK_STREAM
        if not self._policy.uses_placeholders and os.getxattr(link, "system.sockprotoname") != b"UNIX-STREAM\0":
            inode = str(os.stat(link).st_ino).encode()
            with open("/proc/net/unix", "rb") as table:  # Only this long list tells the other two types apart.
                is_packets = any(row[4:5] + row[6:7] == [b"0005", inode] for row in map(bytes.split, table))
            kind = socket.SOCK_SEQPACKET if is_packets else socket.SOCK_DGRAM
        call.confirm()
        return socket.socket(socket.AF_UNIX, kind)

    def _use_network(self, call: Call) -> None:
        if not self._policy.network:
            raise error(errno.EACCES)
        call.proceed()


def _unix_name(address: bytes) -> bytes:
    """A path ends at a null byte, and an abstract name starts with one."""
    return address.partition(b"\0")[0] if _is_path(address) else address


def _is_path(name: bytes) -> bool:
    return name[:1] not in (b"", b"\0")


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
