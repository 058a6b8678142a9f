"""The tunnel to a secret's host on both event loops, with requests and responses written by hand."""

import base64
import contextlib
import gzip
import html
import json
import re
import ssl
import threading
import zlib
from urllib.parse import quote

import anyio
import h11
import pytest
import trustme
from anyio.streams.tls import TLSStream
from hypothesis import given
from hypothesis import strategies as st

from smolagents_briq import Secret
from smolagents_briq._backends.local.proxy.masking import Mask, MaskedBody, echoes
from smolagents_briq._backends.local.proxy.streams import Peer
from smolagents_briq._backends.variables import placeholder
from support.helpers import PATIENCE
from support.proxy import client_hello, everything, head, proxy_for
from support.web import Site, raw_site, substituted_resolver

pytestmark = pytest.mark.anyio

VALUE, KEY = 'sk-Real/Value+"é<0123456789', placeholder("KEY")
RAW = VALUE.encode()
AUTHORITY = trustme.CA()
CERTIFICATE = AUTHORITY.issue_cert("api.ok.test", "127.0.0.1")


@pytest.fixture(scope="module", autouse=True)
def trusting_host():
    with substituted_resolver(), AUTHORITY.cert_pem.tempfile() as path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", path)
        yield


@pytest.fixture
def site(tmp_path):
    (tmp_path / "page").write_text("hello")
    with Site(tmp_path, CERTIFICATE) as site:
        yield site


@contextlib.asynccontextmanager
async def tunnel_to(site, host="api.ok.test", name="api.ok.test"):
    """Gives a client inside TLS, whose `proxy` is what `proxy_for` gave."""
    secrets = {
        "KEY": Secret(VALUE, hosts=[f"{host}:{site.port}"]),
        "OTHER": Secret("for-another-host", hosts=["b.ok.test"]),
    }
    async with proxy_for(site, secrets=secrets) as send:
        stream = await send(head(f"CONNECT {host}:PORT"))
        assert b" 200 " in await stream.receive()
        context = ssl.create_default_context(cadata=send.proxy.authority.certificate.decode())
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = name == host
        try:
            tls = await TLSStream.wrap(stream, server_side=False, hostname=name, ssl_context=context)
        except ssl.SSLError as error:
            yield error
        else:
            client = Peer(tls, h11.CLIENT)
            client.proxy, client.host = send, f"{host}:{site.port}"
            yield client


async def ask(client, target="/page", method="GET", **headers):
    """The response's head. Its body is still to be read."""
    if client.http.our_state is h11.DONE:
        client.http.start_next_cycle()
    client.write(h11.Request(method=method, target=target, headers=list({"Host": client.host, **headers}.items())))
    await client.send(h11.EndOfMessage())
    return await client.receive()


async def body_of(client):
    body = b""
    while isinstance(event := await client.receive(), h11.Data):
        body += event.data
    return body


def answering(*parts):
    """A site that sends each part by itself, and waits at each that is an event."""

    def handle(peer):
        peer.recv(2**16)
        for part in parts:
            part.wait(PATIENCE) if isinstance(part, threading.Event) else peer.sendall(part)

    return raw_site(handle, CERTIFICATE)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def basic(credentials):
    return "Basic " + base64.b64encode(credentials.encode()).decode()


@pytest.mark.parametrize("host", ["api.ok.test", "127.0.0.1"])
async def test_the_value_goes_into_headers_and_into_no_url(site, host):
    sent = {
        "X-Key": f"a {KEY} b",
        "Authorization": basic(f"me:{KEY}"),
        "Referer": KEY,
        "Other": placeholder("OTHER"),
    }
    async with tunnel_to(site, host, host) as client:
        assert (await ask(client, f"/page?{KEY}", **sent)).status_code == 200
    ((path, headers),) = site.requests
    assert path == f"/page?{KEY}"
    filled = {"X-Key": f"a {RAW.decode('latin-1')} b", "Authorization": basic(f"me:{VALUE}")}
    assert {name: headers[name] for name in sent} == sent | filled


async def test_a_kept_connection_is_recorded_once_and_again_when_a_secret_first_goes_over_it(site):
    async with tunnel_to(site) as client:
        for method, headers in [("GET", {}), ("HEAD", {"A": "Basic A"}), ("GET", {"A": KEY}), ("GET", {"A": KEY})]:
            assert (b"content-length", b"5") in (await ask(client, method=method, **headers)).headers
            assert await body_of(client) == (b"hello" if method == "GET" else b"")
    assert site.connections == 1
    assert [event["secrets"] for event in client.proxy.events] == [[], ["KEY"]]


async def test_a_secret_in_a_header_that_is_replaced_is_not_recorded_as_sent(site):
    async with tunnel_to(site) as client:
        assert (await ask(client, **{"Accept-Encoding": KEY})).status_code == 200
    assert site.requests[0][1]["Accept-Encoding"] == "identity"
    assert [event["secrets"] for event in client.proxy.events] == [[]]


async def test_pipelined_requests_are_each_checked(site):
    async with tunnel_to(site) as client:
        requests = head("GET /page?é", host=client.host) * 2 + head("GET /page", f"X: {KEY}", host="b.ok.test")
        await client.stream.send(requests.encode())
        answers = await everything(client.stream)
    assert answers.count("hello") == 2 and "403 The connection to b.ok.test" in answers
    assert [path for path, _ in site.requests] == ["/page?%C3%A9"] * 2


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"Host": "b.ok.test"}, 403),
        ({"Host": "api.ok.test:1"}, 403),
        ({"Host": "api.ok.test@b.ok.test"}, 400),
        ({"target": "https://b.ok.test/"}, 400),
        ({"method": "CONNECT", "target": "/"}, 400),
        ({"Upgrade": "websocket", "Connection": "Upgrade"}, 501),
        ({"Many": KEY * 1000}, 431),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_request_that_could_lead_elsewhere_is_not_sent(site, options, status):
    async with tunnel_to(site) as client:
        assert (await ask(client, X=KEY, **options)).status_code == status
    assert site.requests == [] and not any(event["secrets"] for event in client.proxy.events)


@pytest.mark.parametrize("name", ["b.ok.test", None])
async def test_the_tls_name_must_be_the_tunnels(site, name):
    async with tunnel_to(site, name=name) as error:
        assert error.reason == "TLSV1_ALERT_ACCESS_DENIED"


@pytest.mark.parametrize("certificate", [AUTHORITY.issue_cert("b.ok.test"), trustme.CA().issue_cert("api.ok.test")])
async def test_a_server_that_cannot_prove_its_name_gets_nothing(tmp_path, certificate):
    with Site(tmp_path, certificate) as site:
        async with tunnel_to(site) as client:
            response = await ask(client, X=KEY)
    assert response.status_code == 502 and b"set SSL_CERT_FILE on the host" in response.reason
    assert site.requests == []


async def test_plain_http_in_a_tunnel_or_outside_one_keeps_the_placeholder(tmp_path):
    with Site(tmp_path) as site:
        async with proxy_for(site, secrets={"KEY": Secret(VALUE, hosts=[f"api.ok.test:{site.port}"])}) as send:
            await everything(await send(head("GET http://api.ok.test:PORT/", f"X: {KEY}")))
            await everything(
                await send(head("CONNECT api.ok.test:PORT") + head("GET /", f"X: {KEY}", "Connection: close"))
            )
    assert [headers["X"] for _, headers in site.requests] == [KEY, KEY]


OK, TEXT = b"HTTP/1.1 200 OK\r\n", b"one " + RAW + b" two " + RAW + RAW[:5]
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
BODIES = {
    "with a length": [OK + b"Content-Length: %d\r\n\r\n" % len(TEXT), TEXT[:9], TEXT[9:]],
    "until the close": [OK + b"\r\n", TEXT[:9], TEXT[9:]],
    "a byte to a chunk": [OK + CHUNKED, *(chunk(bytes([byte])) for byte in TEXT), b"0\r\nT: " + RAW + b"\r\n\r\n"],
    "gzip": [OK + b"Content-Encoding: GZIP\r\nContent-Length: %d\r\n\r\n" % len(gzip.compress(TEXT)), gzip.compress(TEXT)],
    "two gzip members": [OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:])],
    "deflate": [OK + b"Content-Encoding: identity, deflate\r\n" + CHUNKED, chunk(zlib.compress(TEXT)), chunk(b"")],
}  # fmt: skip


@pytest.mark.parametrize("kind", BODIES)
async def test_an_echo_in_a_body_becomes_the_placeholder(kind):
    with answering(*BODIES[kind]) as site:
        async with tunnel_to(site) as client:
            assert b"content-encoding" not in dict((await ask(client)).headers)
            assert await body_of(client) == TEXT.replace(RAW, KEY.encode())


async def test_an_echo_in_any_head_becomes_the_placeholder():
    token = basic(f"me:{VALUE}").encode()
    lines = b" %b\r\nA: %b\r\nB: %b\r\nfor-another-host: 1\r\n\r\n" % (RAW, RAW, token)
    with answering(b"HTTP/1.1 103" + lines, b"HTTP/1.1 204" + lines) as site:
        async with tunnel_to(site) as client:
            for response in [await ask(client, Authorization=basic(f"me:{KEY}")), await client.receive()]:
                headers = [(name.decode(), value.decode()) for name, value in response.headers]
                assert headers[:3] == [("a", KEY), ("b", basic(f"me:{KEY}")), (placeholder("OTHER"), "1")]
                assert response.reason == KEY.encode()


@pytest.mark.parametrize("encoding", [b"br", b"zstd", b"gzip, gzip"])
async def test_a_body_that_cannot_be_searched_is_not_passed_on(encoding):
    with answering(OK + b"Content-Encoding: %b\r\n\r\n%b" % (encoding, RAW)) as site:
        async with tunnel_to(site) as client:
            assert (await ask(client)).status_code == 502 and b"cannot search" in await body_of(client)


@pytest.mark.parametrize("body", [gzip.compress(TEXT)[:-9], RAW], ids=["cut short", "not gzip"])
async def test_a_damaged_body_never_looks_whole(body):
    with answering(OK + b"Content-Encoding: gzip\r\n\r\n", body) as site:
        async with tunnel_to(site) as client:
            with pytest.raises(h11.RemoteProtocolError):
                await ask(client)
                await body_of(client)


@pytest.mark.parametrize("is_compressed", [False, True])
async def test_an_event_arrives_before_the_next_is_sent(is_compressed):
    packer, go_on = zlib.compressobj(wbits=31), threading.Event()
    first, second = b"data: sk-\n\ndata: " + RAW[:7], RAW[7:] + b"\n\n"
    if is_compressed:
        first, second = (
            packer.compress(first) + packer.flush(zlib.Z_SYNC_FLUSH),
            packer.compress(second) + packer.flush(),
        )
    with answering(OK + b"Content-Encoding: gzip\r\n" * is_compressed + CHUNKED, chunk(first), go_on, chunk(second), chunk(b"")) as site:  # fmt: skip
        async with tunnel_to(site) as client:
            await ask(client)
            assert (await client.receive()).data == b"data: sk-\n\ndata: "
            go_on.set()
            assert await body_of(client) == KEY.encode() + b"\n\n"


async def test_events_are_not_held_back_for_a_length():
    go_on, headers = threading.Event(), b"Content-Type: text/event-stream; a=b\r\nContent-Length: 6\r\n\r\n"
    with answering(OK + headers + b"a\n\n", go_on, b"b\n\n") as site:
        async with tunnel_to(site) as client:
            await ask(client)
            assert (await client.receive()).data == b"a\n\n"
            go_on.set()
            assert await body_of(client) == b"b\n\n"


async def test_a_large_body_arrives_whole_with_an_echo_at_each_edge_of_a_read():
    text = (bytes(2**14 - 20) + RAW) * 100
    with answering(OK + b"Content-Length: %d\r\n\r\n" % len(text), text) as site:
        async with tunnel_to(site) as client:
            await ask(client)
            assert await body_of(client) == text.replace(RAW, KEY.encode())


async def test_a_server_may_refuse_a_body_before_it_is_sent():
    with answering(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n") as site:
        async with tunnel_to(site) as client:
            await client.stream.send(
                head("PUT /", "Expect: 100-continue", "Content-Length: 9", host=client.host).encode()
            )
            answer = await everything(client.stream)
    assert answer.startswith("HTTP/1.1 401") and "Connection: close" in answer


@pytest.mark.parametrize("unasked", [b"", b"HTTP/1.1 408 " + RAW + b"\r\n\r\n"], ids=["silently", "with a 408"])
async def test_the_client_learns_that_the_server_has_closed_a_kept_connection(unasked):
    go_on = threading.Event()
    with answering(OK + b"Content-Length: 0\r\n\r\n", go_on, unasked) as site:
        async with tunnel_to(site) as client:
            await ask(client)
            go_on.set()
            with pytest.raises(anyio.EndOfStream):
                await client.stream.receive()


async def test_a_client_that_does_not_trust_the_proxy_is_told_why(site):
    async with proxy_for(site, secrets={"KEY": Secret(VALUE, hosts=[f"api.ok.test:{site.port}"])}) as send:
        stream = await send(head("CONNECT api.ok.test:PORT"))
        await stream.receive()
        await stream.send(client_hello("api.ok.test") + b"\x15\x03\x03\x00\x02\x02\x30")  # the alert unknown_ca
        async for _ in stream:
            pass
        assert "trust the certificates that $SSL_CERT_FILE names" in send.proxy.take_notice()


@pytest.mark.parametrize(
    "echo",
    [
        *(json.dumps(VALUE), json.dumps(RAW.decode("latin-1")), json.dumps(VALUE).replace("/", "\\/")),
        *(json.dumps(VALUE, ensure_ascii=False).replace("<", "\\u003c"), html.escape(VALUE), quote(VALUE, safe="")),
    ],
)
def test_an_escaped_echo_becomes_the_placeholder(echo):
    assert Mask(echoes(VALUE, KEY)).whole(echo.encode()).strip(b'"') == KEY.encode()


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_credentials_that_were_sent_earlier_are_masked_in_base64(user, encode):
    masked = Mask(echoes(VALUE, KEY)).whole(encode(f"{user}:{VALUE}".encode()))
    assert KEY[1:-1].encode() in base64.urlsafe_b64decode(masked.rstrip(b"=") + b"AAA==="[(len(masked.rstrip(b"=")) - 1) % 4 :])  # fmt: skip


@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1), st.lists(st.text("ab\n", max_size=6)))
def test_the_result_is_that_of_one_replacement_however_the_text_is_split(keys, pieces):
    swaps = {key.encode(): b"<%d>" % number for number, key in enumerate(keys)}
    mask, pattern = Mask(swaps), b"|".join(sorted(swaps, key=len, reverse=True))
    masked = b"".join(mask.feed(piece.encode()) for piece in pieces) + mask.feed(b"", is_last=True)
    assert masked == re.sub(pattern, lambda match: swaps[match[0]], "".join(pieces).encode())


def test_a_body_that_expands_a_thousandfold_comes_in_small_pieces():
    sizes = [len(piece) for piece in MaskedBody(Mask({RAW: b""}), [b"gzip"]).feed(gzip.compress(bytes(2**22)))]
    assert (sum(sizes), max(sizes)) == (2**22, 2**16)
