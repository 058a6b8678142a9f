"""Coverage-guided fuzzing of the stream's frames: `nox -s fuzz`.

Any bytes must give the same messages, or the same refusal, however they are split on their way. Keep what this
finds in test_stream.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._wire"]):
    from smolagents_briq._wire.framing import HEADER, FrameReader, frames
    from smolagents_briq._wire.parsing import Malformed


def read(stream, piece_bytes):
    reader, found = FrameReader(), []
    try:
        for start in range(0, len(stream), piece_bytes):
            for message in reader.feed(stream[start : start + piece_bytes]):
                found.append(message)
    except Malformed:
        return found, "refused"
    return found, reader.message


def check(data):
    if len(data) < 2:
        return
    piece_bytes, stream = data[0] + 1, data[1:]
    messages, rest = read(stream, piece_bytes)
    assert (messages, rest) == read(stream, len(stream))
    assert sum(len(message) + HEADER.size for _, message in messages) <= len(stream)
    # As the content of a message, the same bytes come through unchanged, even after an exchange was given up.
    given_up = HEADER.pack(1, len(stream)) + stream
    assert read(given_up + b"".join(frames(2, stream)), piece_bytes) == ([(2, stream)], b"")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "two").write_bytes(b"".join([b"\3", *frames(1, b"first"), *frames(2, b"second")]))
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], check)
        atheris.Fuzz()
