"""The proxy's decisions, as data in and data out. Nothing here opens a socket."""

from ipaddress import ip_address

import h11
import pytest

from smolagents_briq._backends.allowlist import Allowlist, Destination
from smolagents_briq._backends.local.proxy.messages import ProxyError, route

LIST = Allowlist(["API.example.", "*.cdn.example", "db.example:5432", "10.0.0.5:8080", "[::1]:81", "fd00::1", "faß.example"])  # fmt: skip


def route_of(line, *headers):
    method, target = line.split()
    return route(h11.Request(method=method, target=target, headers=[("Host", "api.example"), *headers]))


@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("GET http://api.example/", True),
        ("GET HTTP://Api.Example.:80?x", True),
        ("CONNECT api.example:443", True),
        ("CONNECT api.example:22", False),
        ("CONNECT x.api.example:443", False),
        ("CONNECT api.example.other.example:443", False),
        ("GET http://other.example/api.example", False),
        ("GET http://other.example#@api.example/", False),
        ("CONNECT a.cdn.example:443", True),
        ("CONNECT a.b.cdn.example:80", True),
        ("CONNECT cdn.example:443", False),
        ("CONNECT notcdn.example:443", False),
        ("CONNECT a.cdn.example:8443", False),
        ("CONNECT db.example:5432", True),
        ("CONNECT db.example:443", False),
        ("GET http://10.0.0.5:8080/", True),
        ("GET http://[::ffff:10.0.0.5]:8080/", True),
        ("GET http://10.0.0.5/", False),
        ("CONNECT [0:0::1]:81", True),
        ("CONNECT [fd00::1]:443", True),
        ("CONNECT xn--fa-hia.example:443", True),
        ("CONNECT fass.example:443", False),
    ],
)
def test_only_what_is_listed_is_allowed(line, is_allowed):
    assert LIST.allows(route_of(line)[0]) is is_allowed


@pytest.mark.parametrize(
    "line",
    [
        *("GET /", "OPTIONS *", "GET ftp://api.example/", "GET https://api.example/", "GET http:///"),
        *("GET http://api.example@other.example/", "GET http://other.example\\.cdn.example/", "GET http://a%2e.cdn.example/"),
        *("CONNECT .cdn.example:443", "CONNECT api.example:0", "CONNECT api.example:65979", "CONNECT api.example:+443"),
        *("CONNECT 10.5:8080", "CONNECT 0xa000005:8080", "CONNECT 010.0.0.5:8080", "CONNECT [::1%lo]:81", "CONNECT [1.2]:81"),
    ],
)  # fmt: skip
def test_a_request_with_no_clear_destination_is_malformed(line):
    with pytest.raises(ProxyError) as caught:
        route_of(line)
    assert caught.value.status == 400


@pytest.mark.parametrize("header", [("Content-Length", "5"), ("Transfer-Encoding", "chunked")])
def test_a_connect_has_no_body(header):
    with pytest.raises(ProxyError, match="no body"):
        route_of("CONNECT api.example:443", header)


def test_what_is_passed_on_names_the_checked_host_and_has_one_length():
    headers = [("Proxy-Authorization", "x"), ("Content-Length", "3"), ("Transfer-Encoding", "chunked"), ("X-Kept", "1")]  # fmt: skip
    request = route_of("POST http://a.cdn.example:8080?q=1#part", *headers)[1]
    assert request.target == b"/?q=1"
    assert request.headers.raw_items() == [
        (b"Host", b"a.cdn.example:8080"),
        (b"Transfer-Encoding", b"chunked"),
        (b"X-Kept", b"1"),
        (b"Via", b"1.1 smolagents-briq"),
        (b"Connection", b"close"),
    ]


def test_headers_that_connection_names_stay_behind_but_the_length_does_not():
    headers = [
        ("Connection", "X-One , content-length"),
        ("connection", "x-two,Host"),
        ("X-ONE", "1"),
        ("X-Two", "2"),
    ]
    request = route_of("POST http://api.example/", *headers, ("Content-Length", "3"), ("Upgrade", "h2c"))[1]
    assert [name for name, _ in request.headers] == [b"host", b"content-length", b"via", b"connection"]


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.0.0.6", "172.16.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1"),
        *("224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1", "fd00::2", "fec0::1", "ff0e::1"),
        *("::ffff:127.0.0.1", "::ffff:100.64.0.1", "::127.0.0.1", "64:ff9b::10.0.0.6", "2002:a00:6::"),
        *("192.0.0.100", "192.0.0.192", "192.88.99.1", "198.19.0.1", "203.0.113.1", "168.63.129.16", "240.0.0.1"),
        *("64:ff9b:1::1", "100::1", "2001::1", "2001:db8::1", "3fff::1", "5f00::1", "::ffff:192.0.0.100"),
    ],
)  # fmt: skip
def test_a_name_may_not_lead_to_an_address_that_is_not_public(address):
    assert not LIST.allows_resolved(ip_address(address), 443)
    assert not Allowlist(["*"]).allows(Destination(ip_address(address), 443))


def test_a_star_is_every_public_host_on_any_port_or_on_the_one_given():
    for host in ("a.example", ip_address("11.0.0.1"), ip_address("2a00::1")):
        assert Allowlist(["*"]).allows(Destination(host, 8080)) and Allowlist(["*:443"]).allows(
            Destination(host, 443)
        )
        assert not Allowlist(["*:443"]).allows(Destination(host, 80))


def test_a_name_may_lead_to_a_public_or_listed_address():
    for address in ("11.0.0.1", "2a00::1", "64:ff9b::11.0.0.1", "10.0.0.5", "::ffff:10.0.0.5"):
        assert LIST.allows_resolved(ip_address(address), 8080)
    assert not LIST.allows_resolved(ip_address("10.0.0.5"), 8081)


@pytest.mark.parametrize(
    "entry",
    ["", "**", "*:", "*:0", "*:http", "*.", "a.*.example", "*example", "https://a.example", "a.example/x", "a.example:", "a.example:0", "a b",
     "a,b", "10.0.0.0/8", "*.10.0.0.1", "127.1", "a..example", "a.example\n", "x" * 64, "\u2603\u200d.example"],
)  # fmt: skip
def test_a_bad_entry_is_refused_with_the_forms_that_work(entry):
    with pytest.raises(ValueError, match=r"'host', '\*\.domain' or 'host:port'"):
        Allowlist([entry])


def test_a_password_in_an_entry_is_not_repeated():
    with pytest.raises(ValueError, match=r"a\.example") as caught:
        Allowlist(["https://me:hunter2@a.example"])
    assert "hunter2" not in str(caught.value)
