"""Coverage-guided fuzzing of a secret's way out and back: `nox -s fuzz`. It opens no socket.

Each input is read as a request, which must be refused or go to the secret's host with no value in its URL. An
echo of that request, in pieces and compressed, must show no value. Keep what this finds in test_decrypted.py.
"""

import base64
import contextlib
import gzip
import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code and h11)

for name in [name for name in sys.modules if name.partition(".")[0] == "h11"]:
    del sys.modules[name]

with atheris.instrument_imports(include=["h11", "smolagents_briq._backends.local.proxy"]):
    import h11

    from smolagents_briq._backends.allowlist import Destination
    from smolagents_briq._backends.local.proxy.masking import Mask, MaskedBody
    from smolagents_briq._backends.local.proxy.messages import ProxyError, Refusal
    from smolagents_briq._backends.local.proxy.substitution import Substitution
    from smolagents_briq._backends.variables import Secret, placeholder

VALUE, KEY = b"sk-sk-0123/456789", placeholder("KEY").encode()
SUBSTITUTION = Substitution({"KEY": Secret(VALUE.decode(), hosts=["a.test"])}, Destination("a.test", 443))
SEEDS = [
    b"GET /%b HTTP/1.1\r\nHost: A.test:443\r\nAuthorization: Bearer %b\r\nReferer: %b\r\n\r\n" % (KEY, KEY, KEY),
    b"PUT / HTTP/1.0\r\nAuthorization: Basic %b\r\nAccept-Encoding: br\r\n\r\n" % base64.b64encode(b"me:" + KEY),
    gzip.compress(b"one") + gzip.compress(b"two"),
]


def unmask(mask, encodings, data, step):
    body = MaskedBody(mask, encodings)
    pieces = [piece for start in range(0, len(data), step) for piece in body.feed(data[start : start + step])]
    return b"".join(pieces) + body.finish()


def check(data):
    step = len(data) % 50 + 1
    with contextlib.suppress(ProxyError):  # Read as a hostile server's body, it may raise nothing else.
        unmask(Mask({VALUE: KEY}), [b"gzip"], data, step)
    connection = h11.Connection(h11.SERVER)
    connection.receive_data(data)
    try:
        request = connection.next_event()
        if not isinstance(request, h11.Request):
            return
        sent, mask, used = SUBSTITUTION.apply(request)
    except (h11.RemoteProtocolError, ProxyError, Refusal):
        return
    assert sent.target == request.target and sent.target.startswith(b"/")
    assert [value for name, value in sent.headers if name == b"host"] == [b"a.test"]
    echo = h11.Connection(h11.CLIENT).send(sent)
    masked = mask.whole(echo)
    assert VALUE not in masked and (masked != echo or not used)
    assert unmask(mask, [], echo, step) == unmask(mask, [b"gzip"], gzip.compress(echo), step) == masked


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], check)
        atheris.Fuzz()
