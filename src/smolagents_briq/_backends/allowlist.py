"""Which hosts and addresses a sandbox may reach. This module does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

import idna

Address = IPv4Address | IPv6Address

_DEFAULT_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_NAME_CHARS = 253
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# From IANA's registries of special-purpose addresses, but for the last.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"),  # this machine and its link
        *("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"),  # private and shared
        *("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16"),  # protocols, such as Teredo and 6to4
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20"),  # documentation
        *("198.18.0.0/15", "224.0.0.0/4", "240.0.0.0/4"),  # benchmarks, multicast and reserved
        "168.63.129.16/32",  # Azure's services for the virtual machine that asks
    )
]


@dataclass(frozen=True)
class Destination:
    """A port on a host. A name is in lower-case ASCII with no final dot, so that equal hosts compare equal."""

    host: str | Address
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if isinstance(self.host, IPv6Address) else f"{self.host}:{self.port}"


class Allowlist:
    """The entries of `network` or of a secret's `hosts`. Raises `TypeError` or `ValueError` for a bad one."""

    def __init__(self, entries: Iterable[str], argument: str = "network") -> None:
        self.entries = list(entries)
        self.public_ports: set[int | None] = set()  # Those of "*:port", and None for "*", which has them all.
        self._hosts: set[Destination] = set()
        self._domains: set[Destination] = set()
        for entry in self.entries:
            if not isinstance(entry, str):
                raise TypeError(f"A host in {argument} is named by a str, not {entry!r}")
            try:
                self._add(entry)
            except ValueError as error:
                shown = entry.rpartition("@")[2]  # A pasted URL may hold a password.
                raise ValueError(
                    f"{argument} cannot take {shown!r}: {error}. Write 'host', '*.domain' or 'host:port', with no "
                    "scheme or path, and an IPv6 address in brackets. network=['*'] allows every public host."
                ) from None

    def __repr__(self) -> str:
        return repr(self.entries)

    def allows(self, destination: Destination) -> bool:
        """Whether it is listed, or "*" may stand for it. A name must still lead to an address that is allowed."""
        if self.lists(destination):
            return True
        may_be_public = isinstance(destination.host, str) or is_public(destination.host)
        return may_be_public and not self.public_ports.isdisjoint((None, destination.port))

    def lists(self, destination: Destination) -> bool:
        """Whether an entry other than "*" stands for it."""
        if destination in self._hosts:
            return True
        host, port = destination.host, destination.port
        return isinstance(host, str) and any(
            host.endswith(f".{domain.host}") and port == domain.port for domain in self._domains
        )

    def allows_resolved(self, address: Address, port: int) -> bool:
        """Whether an allowed name may lead to this address. Whoever runs the name's DNS can point it anywhere."""
        return is_public(address) or Destination(unmapped(address), port) in self._hosts

    def allows_https_to(self, entry: str) -> bool:
        """Whether all the hosts that a valid entry of another list stands for are allowed."""
        host, port = parse_authority(entry.removeprefix("*."))
        return self.allows(Destination(f"*.{host}" if entry.startswith("*.") else host, port or 443))

    def names(self, host: str) -> bool:
        """Whether this very host is listed, with any port."""
        return any(str(listed.host) == host for listed in self._hosts)

    def _add(self, entry: str) -> None:
        if entry.partition(":")[0] == "*":
            self.public_ports.add(parse_authority(entry.replace("*", "any", 1))[1])
            return
        is_wildcard = entry.startswith("*.")
        host, port = parse_authority(entry.removeprefix("*."))
        if is_wildcard and not isinstance(host, str):
            raise ValueError("an address has no subdomains")
        listed = self._domains if is_wildcard else self._hosts
        listed.update(Destination(host, each) for each in ([port] if port else _DEFAULT_PORTS))


def parse_authority(text: str) -> tuple[str | Address, int | None]:
    """Split `host` or `host:port`, or raise `ValueError`. The list and the requests are both read by this."""
    if text.count(":") > 1 and "%" not in text:
        with suppress(ValueError):
            return unmapped(IPv6Address(text)), None
    match = _AUTHORITY.fullmatch(text)
    if not match:
        raise ValueError("it is not a host with an optional port")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 2**16:
        raise ValueError("its port is not from 1 to 65535")
    if match["ipv6"]:
        try:
            return unmapped(IPv6Address(match["ipv6"])), port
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


def unmapped(address: Address) -> Address:
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def is_public(address: Address) -> bool:
    """`is_global` will not do, since its tables differ between releases of Python."""
    address = unmapped(address)
    if address in _NAT64:  # A gateway passes it on to the IPv4 address in its last four bytes.
        address = IPv4Address(address.packed[-4:])
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return not any(address in network for network in _NOT_PUBLIC)
