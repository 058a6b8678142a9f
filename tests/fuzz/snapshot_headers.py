"""Coverage-guided fuzzing of a snapshot's header: `nox -s fuzz`.

Each input must be refused, or be exactly what sealing its contents gives.
"""

import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._wire.snapshot"]):
    from smolagents_briq._wire.parsing import Malformed
    from smolagents_briq._wire.snapshot import seal, unseal


def open_snapshot(data):
    try:
        contents = unseal(data)
    except Malformed:
        return
    assert seal(contents) == data


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, contents in enumerate([b"", b"contents"]):
            Path(corpus, str(number)).write_bytes(seal(contents))
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], open_snapshot)
        atheris.Fuzz()
