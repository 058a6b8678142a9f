"""Coverage-guided fuzzing of how the proxy reads a request: `nox -s fuzz`. It opens no socket.

Each input must be refused with a response that can be sent, or name one destination. What is passed on must
then be one request for that destination. Keep what this finds in test_allowlist.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code and h11)

for name in [name for name in sys.modules if name.partition(".")[0] == "h11"]:
    del sys.modules[name]

with atheris.instrument_imports(
    include=["h11", "smolagents_briq._backends.allowlist", "smolagents_briq._backends.local.proxy"]
):
    import h11

    from smolagents_briq._backends.allowlist import Allowlist, Destination, parse_authority
    from smolagents_briq._backends.local.proxy import messages

ALLOWLIST = Allowlist(["a.test", "*.b.test:8080", "[::1]:81"])
SEEDS = [
    b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\nContent-Length: 0\r\n\r\n",
    b"CONNECT [::1]:81 HTTP/1.0\r\n\r\n",
    b"GET http://x.b.test:8080/path?q#f HTTP/1.1\r\nHost: c.test\r\nProxy-Connection: close\r\n\r\n",
    b"GET ws://a.test/?\xc3\xa9 HTTP/1.1\r\nHost: a\r\nConnection: upgrade, x, host\r\nUpgrade: websocket\r\nX: 1\r\n\r\n",
    b"POST http://127.0.0.1 HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n",
]


def read(data):
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(data)
    return connection, connection.next_event()


def check(data):
    try:
        connection, request = read(messages.escape_request_line(data))
    except h11.RemoteProtocolError:
        return
    if not isinstance(request, h11.Request):
        return
    try:
        destination, forwarded = messages.route(request)
    except messages.ProxyError as error:
        connection.send(messages.error_response(error)[0])
        return
    assert Destination(*parse_authority(str(destination))) == destination
    if ALLOWLIST.allows(destination):
        assert str(destination) in ("a.test:80", "a.test:443", "[::1]:81") or str(destination).endswith(".b.test:8080")  # fmt: skip
    if forwarded:
        reader, passed_on = read(h11.Connection(h11.CLIENT).send(forwarded))
        headers = dict(passed_on.headers)
        host, port = parse_authority(headers[b"host"].decode())
        assert Destination(host, port or 80) == destination and passed_on.target.startswith(b"/")
        assert not (b"content-length" in headers and b"transfer-encoding" in headers)
        assert headers.get(b"upgrade", b"websocket") == b"websocket" and b"via" in headers
        assert reader.trailing_data[0] == b""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], check)
        atheris.Fuzz()
