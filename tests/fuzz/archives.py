"""Coverage-guided fuzzing of the folder archive: `nox -s fuzz`.

Each input must be refused and leave the destination as it was, or be unpacked with nothing outside it.
Keep what this finds in tests/operations/test_folders.py.
"""

import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._wire"]):
    from smolagents_briq._wire.archive.format import ArchiveReader
    from smolagents_briq._wire.archive.unpacking import CannotUnpack, Unpacker
    from smolagents_briq._wire.parsing import Malformed

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.trees import archive, describe, file, folder, link, links_stay_inside

LIMIT = 1000
SEEDS = [
    archive(root=file("", 2), contents=b"ab"),
    archive(folder("d"), file("d/f", 1), ("x", "executable", 2, "", 10**18), contents=b"abc"),
    archive(folder("d"), folder("d/e"), link("d/e/l", "../../old"), link("m", "d/e/../l"), link("old", ".")),
]


def with_length(data):
    """An input is a manifest, a newline and the contents, so that a mutation need not also mend the length."""
    manifest, newline, contents = data.partition(b"\n")
    return len(manifest).to_bytes(8, "big") + manifest + contents if newline else data


def unpack(data):
    data = with_length(data)
    reader = ArchiveReader(LIMIT)
    try:
        reader.feed(data)
    except Malformed:
        return
    # This is checked before any write, so that a fault in the rules cannot harm the machine that finds it.
    assert not any(entry.path.startswith("/") or ".." in entry.path.split("/") for entry in reader.entries)
    assert not any(entry.target.startswith("/") for entry in reader.entries)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        (root / "to/d").mkdir(parents=True)
        (root / "to/old").write_text("old")
        before = describe(root)
        with suppress(CannotUnpack, OSError), closing(Unpacker(root / "to", LIMIT)) as unpacker:
            unpacker.feed(data)
        assert unpacker.is_done or describe(root) == before
        assert [path.name for path in root.iterdir()] == ["to"] and links_stay_inside(root / "to")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed[8:].replace(b"]]", b"]]\n"))
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], unpack)
        atheris.Fuzz()
