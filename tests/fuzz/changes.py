"""Coverage-guided fuzzing of the sandbox's answer to `changes`, its diff and `apply`: `nox -s fuzz`.

Each answer must be refused, or give a diff that is safe to print. Applying it must change only the paths that it
names, or nothing. Keep what this finds in tests/operations/review/test_changes.py.
"""

import re
import sys
import tempfile
from pathlib import Path

import atheris
import smolagents  # noqa: F401 (before the instrumenting, which is only for our code)

with atheris.instrument_imports(include=["smolagents_briq._wire.archive", "smolagents_briq._operations.review"]):
    from smolagents_briq import Limits
    from smolagents_briq._operations.review.baselines import Baseline, OldTexts
    from smolagents_briq._operations.review.selection import select_all
    from smolagents_briq._wire.parsing import Malformed

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.repositories import write
from support.trees import archive, describe, file, folder, link

LIMITS = Limits(transfer_bytes=1000)
FILES = {"f": "a\nb\nc\n", "d/f": "a", "l": ("d",), ".git/config": ""}
SEEDS = [
    (b'["d/f"]', archive(file("f", 6), ("d", "executable", 2, "", None), contents=b"a\nx\nc\n\x1b\n")),
    (b'["l","f"]', archive(folder("l"), file("l/f"), folder("e"), link("e/l", "../d/f"), folder(".gi"))),
]


def review(data):
    """An input is the deleted paths, a manifest and the contents, with a newline after the first two."""
    deleted, manifest, contents, *_ = [*data.split(b"\n", 2), b"", b""]
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        selection = select_all(write(top / "root", FILES), LIMITS)
        baseline = Baseline(selection, OldTexts(), None)
        for entry in selection.entries:
            if entry.size:
                list(baseline.read_and_note(selection, entry))
        comparison = baseline.compare(LIMITS.transfer_bytes)
        try:
            comparison.feed_deleted(deleted)
            comparison.feed(len(manifest).to_bytes(8, "big") + manifest + contents)
            if not comparison.reader.is_complete:
                return
            changes = baseline.review(comparison)
        except Malformed:
            return
        assert changes.diff.splitlines() == re.split(r"\r?\n", changes.diff)[:-1]
        assert b"\x1b" not in changes.diff.encode()
        paths = changes.added + changes.modified + changes.deleted
        # This is checked before any write, so that a fault in the rules cannot harm the machine that finds it.
        assert not any({"", "..", ".git"} & set(path.lower().split("/")) for path in paths)
        before = describe(top)
        try:
            changes.apply()
        except ValueError:
            assert describe(top) == before
            return
        after = describe(top)
        assert {path for path in before | after if before.get(path) != after.get(path)} == {
            f"root/{path}" for path in paths
        }
        changes.apply()
        assert describe(top) == after


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, (deleted, seed) in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(deleted + b"\n" + seed[8:].replace(b"]]", b"]]\n"))
        atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=200", corpus], review)
        atheris.Fuzz()
