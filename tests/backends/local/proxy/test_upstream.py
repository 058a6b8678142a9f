"""The host is behind a company's proxy, which here is a server on loopback."""

import base64
import socket
import ssl
import threading

import pytest
import trustme
from anyio.streams.buffered import BufferedByteReceiveStream

from smolagents_briq import BriqExecutor, Secret
from smolagents_briq._backends.local.proxy import outbound
from support.helpers import PATIENCE, local_backend
from support.proxy import CONNECT, GET, everything, head, proxy_for
from support.web import Handler, Site, raw_site, substituted_resolver

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def resolver():
    with substituted_resolver() as resolver:
        resolver.answers["a.ok.test"] = [[]] * 9  # Only the company's proxy can look up names outside.
        yield resolver


@pytest.fixture
def authority(tmp_path, monkeypatch):
    authority = trustme.CA()
    (tmp_path / "company.pem").write_bytes(authority.cert_pem.bytes() + authority.private_key_pem.bytes())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "company.pem"))
    return authority


def company_proxy(answer=b"HTTP/1.1 200 OK\r\n\r\nthrough", certificate=None):
    """One that gives every request the same answer, and keeps their heads in `requests`."""

    def handle(peer):
        site.requests.append(b"".join(iter(peer.makefile("rb").readline, b"\r\n")).decode())
        peer.sendall(answer)

    site = raw_site(handle, certificate)
    return site


@pytest.mark.parametrize(
    ("variable", "url"),
    [("{}_proxy", "http://me:p%40ss@"), ("{}_PROXY", "me:p%40ss@"), ("all_proxy", "https://me:p%40ss@")],
)
@pytest.mark.parametrize(("scheme", "request_head"), [("http", GET), ("HTTPS", CONNECT)], ids=["plain", "tunnel"])
async def test_a_listed_host_is_reached_through_it(monkeypatch, authority, variable, url, scheme, request_head):
    certificate = authority.issue_cert("proxy.test") if url.startswith("https") else None
    with company_proxy(certificate=certificate) as company:
        monkeypatch.setenv(variable.format(scheme), f"{url}proxy.test:{company.port}/")
        async with proxy_for(company) as send:
            stream = await send(request_head)
            await stream.send_eof()
            assert "through" in await everything(stream)
            assert " 403 " in await everything(await send(head("CONNECT other.test:PORT")))
    (request,) = company.requests
    assert request.startswith(request_head.splitlines()[0].replace("PORT", str(company.port)))
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in request


@pytest.mark.parametrize(
    ("no_proxy", "host"), [("x.test, .ok.test", "b.ok.test"), ("", "127.0.0.1"), ("10.0.0.0/8", "10.0.0.5")]
)
async def test_loopback_and_what_no_proxy_names_are_reached_directly(
    monkeypatch, resolver, tmp_path, no_proxy, host
):
    with company_proxy() as company, Site(tmp_path) as site:
        resolver.ports[site.port] = site.port
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{company.port}")
        monkeypatch.setenv("no_proxy", no_proxy)
        async with proxy_for(site, f"{host}:{site.port}", f"127.0.0.1:{site.port}") as send:
            assert " 200 " in await everything(await send(head(f"GET http://{host}:PORT/")))
    assert (company.connections, site.connections) == (0, 1)


async def test_lookups_that_hang_do_not_keep_the_proxy_from_being_found(monkeypatch, resolver):
    may_end = threading.Event()

    def hanging(host, *arguments, **options):
        if host == "a.ok.test":
            may_end.wait(PATIENCE)
        return resolver(host, *arguments, **options)

    with company_proxy() as company, monkeypatch.context() as patch:
        patch.setenv("http_proxy", f"proxy.test:{company.port}")
        patch.setattr(socket, "getaddrinfo", hanging)
        patch.setattr(outbound, "MAX_LOOKUPS", 1)
        patch.setattr(outbound, "_OPTIONAL_LOOKUP_TIMEOUT", 0.01)
        async with proxy_for(company) as send:
            for _ in range(3):
                assert "through" in await everything(await send(GET))
    may_end.set()


async def test_it_is_no_way_to_a_private_address(monkeypatch, resolver):
    resolver.answers |= {"far.test": [["11.0.0.1"]], "near.test": [["10.0.0.1"]], "listed.test": [["10.0.0.1"]]}
    with company_proxy() as company:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{company.port}")
        async with proxy_for(company, "*", "listed.test") as send:
            for host, status in [("near", b"403"), ("listed", b"403"), ("a.ok", b"502"), ("far", b"200")]:
                stream = BufferedByteReceiveStream(await send(head(f"CONNECT {host}.test:443")))
                assert (await stream.receive_exactly(12)).endswith(status)
    assert company.requests == ["CONNECT 11.0.0.1:443 HTTP/1.1\r\nHost: 11.0.0.1:443\r\n"]


@pytest.mark.parametrize(
    ("url", "answer", "words"),
    [
        ("http://me:hunter2@127.0.0.1:PORT", b"HTTP/1.1 407 Who\r\n\r\n", "407, so the host's https_proxy needs"),
        ("http://127.0.0.1:PORT", b"HTTP/1.1 100 Wait\r\n\r\nHTTP/1.1 403 No\r\n\r\n", "its status was 403."),
        ("http://127.0.0.1:PORT", b"", "it did not answer"),
        ("https://127.0.0.1:PORT", None, "The host's own proxy did not complete a TLS handshake"),
        ("http://me:hunter2@nowhere.example", b"", "a proxy of its own, but its name was not resolved"),
        ("socks5://me:hunter2@127.0.0.1:PORT", b"", "is not an http:// or https:// URL"),
    ],
)
async def test_a_failure_names_the_hosts_proxy_and_not_its_password(monkeypatch, url, answer, words):
    with raw_site(socket.socket.close) if answer is None else company_proxy(answer) as company:
        monkeypatch.setenv("https_proxy", url.replace("PORT", str(company.port)))
        async with proxy_for(company) as send:
            response = await everything(await send(CONNECT))
    assert response.startswith("HTTP/1.1 502") and words in response and "hunter2" not in response


def test_the_codes_clients_trust_the_companys_authority_and_a_secret_works_through_it(
    monkeypatch, authority, tmp_path
):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("a.ok.test", "api.example").configure_cert(context)

    def inspect(peer):
        b"".join(iter(peer.makefile("rb").readline, b"\r\n"))
        peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with context.wrap_socket(peer, server_side=True) as decrypted:
            Handler(decrypted, ("127.0.0.1", 0), company)

    with raw_site(inspect) as company:
        company.folder = tmp_path
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{company.port}")
        secret_env = {"KEY": Secret("the-value", hosts=["api.example"])}
        with BriqExecutor(
            backend=local_backend(network=["a.ok.test", "api.example"], secret_env=secret_env)
        ) as executor:
            executor("import os, requests, urllib.request")
            assert executor("urllib.request.urlopen('https://a.ok.test').status").output == "200"
            for host in ("a.ok.test", "api.example"):
                assert executor(f"requests.get('https://{host}', headers={{'Key': os.environ['KEY']}}).ok").output == "True"  # fmt: skip
            assert executor("'PRIVATE' in open(os.environ['SSL_CERT_FILE']).read()").output == "False"
    assert [headers["Key"] == "the-value" for _, headers in company.requests] == [False, False, True]
