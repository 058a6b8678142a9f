"""The way from the proxy to a server: the checks, the lookup, and the host's own proxy if it has one."""

from __future__ import annotations

import base64
import socket
import ssl
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import anyio
import h11
import psutil
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from ...._concurrency.event_loop import EventLoop
from ...._concurrency.threads import start_thread, wait
from ...allowlist import Address, Allowlist, Destination, parse_authority, unmapped
from .messages import Headers, ProxyError, Refusal
from .streams import CONNECTION_ERRORS, Peer

MAX_LOOKUPS = 8
LOOKUP_TIMEOUT = 30.0
CONNECT_TIMEOUT = 10.0
_OPTIONAL_LOOKUP_TIMEOUT = 2.0


@dataclass(frozen=True)
class _Upstream:
    """The proxy that the host's variables name."""

    address: Destination
    uses_tls: bool
    login: Headers = field(repr=False)


class Outbound:
    """Connects to what the list allows. Creating it blocks, and reads the host's settings for proxies and TLS."""

    def __init__(self, allowlist: Allowlist, *, needs_tls: bool) -> None:
        self._allowlist = allowlist
        self._lookups = anyio.Semaphore(MAX_LOOKUPS)
        self._upstream_lookups = anyio.Semaphore(MAX_LOOKUPS)  # Behind a proxy, all the others may hang.
        self._proxies = urllib.request.getproxies_environment()
        if self._proxies.get("all", "").startswith(("http://", "https://")):
            self._proxies = dict.fromkeys(("http", "https"), self._proxies["all"]) | self._proxies
        self.has_upstream = not self._proxies.keys().isdisjoint(("http", "https"))
        if needs_tls or any(url.lower().startswith("https:") for url in self._proxies.values()):
            self._tls = ssl.create_default_context()
            self._tls.set_alpn_protocols(["http/1.1"])

    async def connect(
        self, destination: Destination, request: h11.Request | None
    ) -> tuple[ByteStream, h11.Request | None]:
        """A stream, and the request as it must be sent there. Raises `Refusal` or `ProxyError`."""
        # The list is checked first, because even a lookup would carry the name out.
        if not self._allowlist.allows(destination):
            raise Refusal(destination, "it is not on the sandbox's list of hosts")
        upstream = self._upstream_for(destination, "http" if request else "https")
        if upstream is None:
            addresses = await self._allowed_addresses(destination, LOOKUP_TIMEOUT)
            return await _dial(addresses, destination.port, f"{destination} is allowed, but"), request
        if not self._allowlist.lists(destination):
            # The code chose this name, and a second lookup by the host's proxy could give a private address.
            addresses = await self._allowed_addresses(destination, LOOKUP_TIMEOUT)
            address = min(addresses, key=lambda each: each.version)
            return await self._tunnel_through(upstream, Destination(address, destination.port)), request
        with suppress(ProxyError):  # Behind a proxy, a machine often cannot look up names outside.
            await self._allowed_addresses(destination, _OPTIONAL_LOOKUP_TIMEOUT)
        if request is None:
            return await self._tunnel_through(upstream, destination), None
        url = b"http://" + dict(request.headers)[b"host"] + request.target
        headers = request.headers.raw_items() + upstream.login
        return await self._connect_to(upstream), h11.Request(method=request.method, target=url, headers=headers)

    async def start_tls(self, stream: ByteStream, destination: Destination, subject: str) -> ByteStream:
        """Verify the server as the host's own Python would. Raises `ProxyError`, which starts with `subject`."""
        try:
            with anyio.fail_after(CONNECT_TIMEOUT):
                # As in the standard library, a server may hang up without ending TLS first.
                return await TLSStream.wrap(
                    stream, hostname=str(destination.host), ssl_context=self._tls, standard_compatible=False
                )
        except ssl.SSLCertVerificationError as error:
            raise ProxyError(
                502,
                f"{subject} has a certificate that the host does not trust ({error.verify_message}). If it comes "
                "from a private authority, set SSL_CERT_FILE on the host.",
            ) from None
        except CONNECTION_ERRORS:
            raise ProxyError(502, f"{subject} did not complete a TLS handshake.") from None

    async def _allowed_addresses(self, destination: Destination, timeout: float) -> list[Address]:
        port = destination.port
        resolved = await _resolve(destination, self._lookups, timeout, f"{destination.host} is allowed, but")
        allowed = [each for each in resolved if self._allowlist.allows_resolved(each, port)]
        first, reason = Destination(resolved[0], port), "which is not public and is not listed itself"
        if self._allowlist.lists(destination):
            refusal = Refusal(destination, f"it leads to {first}, {reason}")
        else:
            allowed = [
                each for each in allowed if self._allowlist.lists(Destination(each, port)) or not _is_nearby(each)
            ]
            # The code may ask for any name, and must not learn from us what is where on a private network.
            refusal = Refusal(destination, f"it leads to an address {reason}", private=f" That is {first}.")
        if not allowed:
            raise refusal
        return allowed

    def _upstream_for(self, destination: Destination, scheme: str) -> _Upstream | None:
        if scheme not in self._proxies or self._is_direct(destination):
            return None
        text = self._proxies[scheme].strip()
        with suppress(ValueError):
            url = urlsplit(text if "://" in text else f"http://{text}")
            if url.scheme in ("http", "https"):
                login, _, authority = url.netloc.rpartition("@")
                host, port = parse_authority(authority)
                token = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:"))
                headers = [(b"Proxy-Authorization", b"Basic " + token)] if login else []
                uses_tls = url.scheme == "https"
                return _Upstream(Destination(host, port or (443 if uses_tls else 80)), uses_tls, headers)
        raise ProxyError(
            502,
            f"The host's {scheme}_proxy is not an http:// or https:// URL, and the sandbox's proxy can use "
            f"no other. Change it there, or add {destination.host} to the host's no_proxy.",
        )

    def _is_direct(self, destination: Destination) -> bool:
        """Another machine's loopback is not ours. `no_proxy` may hold networks, as it may for curl and requests."""
        host = destination.host
        is_loopback = host == "localhost" if isinstance(host, str) else host.is_loopback
        if is_loopback:
            return True
        for entry in self._proxies.get("no", "").split(","):
            with suppress(ValueError):
                if not isinstance(host, str) and host in ip_network(entry.strip(), strict=False):
                    return True
        return bool(urllib.request.proxy_bypass_environment(str(destination), self._proxies))  # type: ignore[attr-defined]

    async def _connect_to(self, upstream: _Upstream) -> ByteStream:
        subject = "The host has a proxy of its own, but"
        addresses = await _resolve(upstream.address, self._upstream_lookups, LOOKUP_TIMEOUT, subject)
        stream = await _dial(addresses, upstream.address.port, f"{subject} it")
        if not upstream.uses_tls:
            return stream
        try:
            return await self.start_tls(stream, upstream.address, "The host's own proxy")
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise

    async def _tunnel_through(self, upstream: _Upstream, destination: Destination) -> ByteStream:
        proxy, target = Peer(await self._connect_to(upstream), h11.CLIENT), str(destination).encode()
        answer = "it did not answer"
        try:
            with anyio.move_on_after(LOOKUP_TIMEOUT + CONNECT_TIMEOUT), suppress(*CONNECTION_ERRORS):
                proxy.write(
                    h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *upstream.login])
                )
                await proxy.send(h11.EndOfMessage())
                while isinstance(response := await proxy.receive(), h11.InformationalResponse):
                    pass
                if proxy.http.our_state is h11.SWITCHED_PROTOCOL:
                    return proxy.detach()
                if isinstance(response, h11.Response):
                    answer = f"its status was {response.status_code}"
                    if response.status_code == 407:
                        answer += ", so the host's https_proxy needs the right user:password@ in its URL"
            raise ProxyError(502, f"{destination} is allowed, but the host's own proxy opened no tunnel: {answer}.")
        except BaseException:
            await anyio.aclose_forcefully(proxy.stream)
            raise


async def _resolve(
    destination: Destination, lookups: anyio.Semaphore, timeout: float, subject: str
) -> list[Address]:
    host, port = destination.host, destination.port
    if not isinstance(host, str):
        return [host]
    try:
        with anyio.fail_after(timeout):
            await lookups.acquire()
            try:
                lookup = start_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            except RuntimeError:
                lookups.release()
                raise
            # A lookup cannot be cancelled, so one that is abandoned counts until its thread ends.
            loop = EventLoop()
            lookup.add_done_callback(lambda _: loop.call(lookups.release))
            await wait(lookup)
        found = lookup.result()
    except OSError as error:
        reason = error.strerror or "the lookup timed out"
        raise ProxyError(502, f"{subject} its name was not resolved: {reason}.") from None
    return list(dict.fromkeys(unmapped(ip_address(address[0])) for *_, address in found))


async def _dial(addresses: list[Address], port: int, subject: str) -> ByteStream:
    """By address, since a second lookup of the name could give one that was not checked."""
    reason = f"there was no answer in {CONNECT_TIMEOUT:g} s"
    for address in addresses:
        try:
            with anyio.move_on_after(CONNECT_TIMEOUT):
                return await anyio.connect_tcp(address, port)
        except OSError as error:
            reason = str(error.__cause__ or error)
    raise ProxyError(502, f"{subject} could not be reached: {reason}.")


def _is_nearby(address: Address) -> bool:
    """Whether it is on one of this machine's own networks, where addresses can be public, above all in IPv6."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    for interface in psutil.net_if_addrs().values():
        for own in interface:
            if own.family == family:
                differing_bits = int(address) ^ int(ip_address(own.address))
                if not differing_bits & (int(ip_address(own.netmask)) if own.netmask else -1):
                    return True
    return False
