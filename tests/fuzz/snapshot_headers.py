"""Coverage-guided fuzzing of a snapshot's header and parts: `nox -s fuzz`.

Each input must be refused, or be what sealing its contents gives in version 1 or 2. Read as the contents, it must be
refused or split with no byte left over.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._wire.snapshot"]):
    from smolagents_briq._wire.parsing import Malformed
    from smolagents_briq._wire.snapshot import HEADER, SIZES, seal, split, unseal

SEEDS = [seal(b""), seal(b"contents"), SIZES.pack(19, 1, 2) + b'{"folders":[1,"a"]}vff']


def open_snapshot(data):
    with contextlib.suppress(Malformed):
        contents = unseal(data)
        magic, _, size, checksum = HEADER.unpack_from(seal(contents))
        assert data in [HEADER.pack(magic, version, size, checksum) + contents for version in (1, 2)]
    with contextlib.suppress(Malformed):
        manifest, variables, files = split(data)
        assert isinstance(manifest, dict)
        assert data[SIZES.size + SIZES.unpack_from(data)[0] :] == bytes(variables) + bytes(files)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], open_snapshot)
        atheris.Fuzz()
