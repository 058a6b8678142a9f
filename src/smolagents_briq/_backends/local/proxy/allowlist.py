"""Which hosts and addresses a sandbox may reach. This module does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import idna

Address = IPv4Address | IPv6Address

_DEFAULT_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_NAME_CHARS = 253
_NAT64 = IPv6Network("64:ff9b::/96")


@dataclass(frozen=True)
class Destination:
    """A port on a host. A name is in lower-case ASCII with no final dot, so that equal hosts compare equal."""

    host: str | Address
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if isinstance(self.host, IPv6Address) else f"{self.host}:{self.port}"


class Allowlist:
    """The entries of `LocalBackend(network=[...])`. Raises `TypeError` or `ValueError` for a bad one."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(entries)
        self._hosts: set[Destination] = set()
        self._domains: set[Destination] = set()
        for entry in self.entries:
            self._add(entry)

    def __repr__(self) -> str:
        return repr(self.entries)

    def allows(self, destination: Destination) -> bool:
        if destination in self._hosts:
            return True
        host, port = destination.host, destination.port
        return isinstance(host, str) and any(
            host.endswith(f".{domain.host}") and port == domain.port for domain in self._domains
        )

    def allows_resolved(self, address: Address, port: int) -> bool:
        """Whether an allowed name may lead to this address. Whoever runs the name's DNS can point it anywhere."""
        address = _unmapped(address)
        return _is_public(address) or Destination(address, port) in self._hosts

    def names(self, host: str) -> bool:
        """Whether this very host is listed, with any port."""
        return any(str(listed.host) == host for listed in self._hosts)

    def _add(self, entry: str) -> None:
        if not isinstance(entry, str):
            raise TypeError(f"A host in network is named by a str, not {entry!r}")
        is_wildcard = entry.startswith("*.")
        try:
            host, port = parse_authority(entry.removeprefix("*."))
            if is_wildcard and not isinstance(host, str):
                raise ValueError("an address has no subdomains")
        except ValueError as error:
            shown = entry.rpartition("@")[2]  # A pasted URL may hold a password.
            raise ValueError(
                f"network cannot take {shown!r}: {error}. Write 'host', '*.domain' or 'host:port', with no "
                "scheme or path, and an IPv6 address in brackets. network=True allows every host."
            ) from None
        listed = self._domains if is_wildcard else self._hosts
        listed.update(Destination(host, each) for each in ([port] if port else _DEFAULT_PORTS))


def parse_authority(text: str) -> tuple[str | Address, int | None]:
    """Split `host` or `host:port`, or raise `ValueError`. The list and the requests are both read by this."""
    if text.count(":") > 1 and "%" not in text:
        with suppress(ValueError):
            return _unmapped(IPv6Address(text)), None
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise ValueError("it is not a host with an optional port")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 2**16:
        raise ValueError("its port is not from 1 to 65535")
    if match["ipv6"]:
        try:
            return _unmapped(IPv6Address(match["ipv6"])), port
        except ValueError:
            raise ValueError("its brackets do not hold an IPv6 address") from None
    return _parse_host(match["host"]), port


def _parse_host(text: str) -> str | Address:
    if not text.isascii():
        text = idna.encode(text, uts46=True).decode()
    name = text.lower().removesuffix(".")
    if len(name) > _MAX_NAME_CHARS or not _NAME.fullmatch(name):
        raise ValueError("it is not a host name")
    if not _NUMBER.fullmatch(name.rpartition(".")[2]):
        return name
    # The resolver would also take 127.1 or 0x7f000001 for an address, so these must not pass as names.
    try:
        return ip_address(name)
    except ValueError:
        raise ValueError("it is not an IPv4 address of four decimal numbers") from None


def _unmapped(address: Address) -> Address:
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:  # A gateway passes it on to the IPv4 address in its last four bytes.
            return _is_public(IPv4Address(address.packed[-4:]))
        if address.is_site_local or address.sixtofour:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
