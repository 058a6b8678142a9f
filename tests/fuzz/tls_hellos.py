"""Coverage-guided fuzzing of how the proxy reads a TLS hello: `nox -s fuzz`. It opens no socket.

The verdict must not depend on how the bytes are split. Of a hello that passes, the proxy must have seen whatever
name OpenSSL finds in it. Keep what this finds in test_proxy_server.py.
"""

import contextlib
import ssl
import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._backends.local.proxy"]):
    from smolagents_briq._backends.local.proxy.hello import Opening

FOUND = []
SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
SERVER.sni_callback = lambda connection, name, context: FOUND.append(name)


def handshake(context, data, **options):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    incoming.write(data)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(incoming, outgoing, **options).do_handshake()
    return outgoing.read()


def verdict(pieces):
    opening = Opening()
    try:
        return opening.names or [] if any(opening.feed(piece) for piece in pieces) else "unfinished"
    except ValueError:
        return "refused"


def check(data):
    if not data:
        return
    names, step = verdict([data]), data[-1] + 1
    assert verdict(data[start : start + step] for start in range(0, len(data), step)) == names
    if isinstance(names, list):
        FOUND.clear()
        handshake(SERVER, data, server_side=True)
        assert all(name is None or name.lower().removesuffix(".") in names for name in FOUND)


if __name__ == "__main__":
    hello = handshake(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), b"", server_hostname="a.test")
    in_two_records = hello[:3] + b"\0\2" + hello[5:7] + hello[:3] + (len(hello) - 7).to_bytes(2) + hello[7:]
    check(in_two_records)
    assert FOUND == ["a.test"]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate([hello, in_two_records]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], check)
        atheris.Fuzz()
