"""What was uploaded, as the host remembers it. Neither the code, a restore nor a new kernel can alter that."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator

from ..._telemetry import logger
from ..._wire.archive.comparing import Expectation, Version, start_digest
from ..._wire.archive.format import ArchiveReader, Entry
from ..._wire.archive.packing import entry_at, read
from ..._wire.parsing import Buffer, Malformed, expect, parse_json
from .applying import Change
from .changes import Changes
from .patches import MAX_TEXT_BYTES, format_patch, is_text
from .selection import Selection

_MEMORY_BYTES = 4 * 2**20
_MAX_NAME_CHARS = 255
_MAX_TARGET_CHARS = 4096


class Baselines:
    """An executor's uploaded folders, by their paths in the sandbox."""

    def __init__(self) -> None:
        self.by_path: dict[str, Baseline] = {}
        self.texts = OldTexts()
        self.close = self.texts.close


class OldTexts:
    """The texts that diffs start from, in a temporary file. The host's folder may have been edited since."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, buffering=0)  # noqa: SIM115 (`close` closes it)
        self._spans: dict[str, tuple[int, int]] = {}  # by digest
        self._has_room = True
        self._lock = threading.Lock()  # The thread of an upload that was given up may still be at work.
        self.close = weakref.finalize(self, self._file.close)

    def keep(self, version: Version, data: bytes) -> None:
        with self._lock:
            if self._has_room and version.digest not in self._spans and is_text(data):
                try:
                    start = self._file.seek(0, os.SEEK_END)
                    if self._file.write(data) == len(data):
                        self._spans[version.digest] = start, len(data)
                except OSError as error:  # Most uploads are never compared, so this must not fail one.
                    self._has_room = False
                    logger.warning(
                        "No temporary file can hold what is uploaded, so its diffs will be binary: %s", error
                    )

    def get(self, version: Version) -> bytes | None:
        with self._lock:
            if version.digest not in self._spans:
                return None
            start, size = self._spans[version.digest]
            self._file.seek(start)
            return self._file.read(size)


class Baseline:
    """One uploaded folder, as it was at its upload or after the last `apply`."""

    def __init__(self, selection: Selection, texts: OldTexts, earlier: Baseline | None) -> None:
        self._root = selection.root
        self._rules = selection.rules
        self._texts = texts
        # These two differ where an absolute link has travelled as a relative one, and by the leftovers below.
        self._on_host: dict[str, Version] = {}
        # An upload is merged, so what an earlier one has left in the sandbox is no change of the code's.
        self._in_sandbox = earlier.leftovers(selection) if earlier else {}
        self._applied: list[Change] = []  # `Changes.apply` adds to it, from any thread
        for entry in selection.entries:
            if entry.kind != "folder" and not entry.size and not self._rules.is_gits_own(entry.path):
                self._note_whole(entry.path, entry.kind, os.fsencode(entry.target))
                if entry.kind == "link":
                    target = os.fsencode(entry_at(self._root, entry.path).target)
                    self._on_host[entry.path] = Version.of("link", target)
                    texts.keep(self._on_host[entry.path], target)

    def read_and_note(self, selection: Selection, entry: Entry) -> Iterator[bytes]:
        """A file's contents, for the upload. It is the bytes that were sent that count."""
        pieces = read(entry, selection.open(entry.path))
        if self._rules.is_gits_own(entry.path):
            yield from pieces
        elif entry.size <= MAX_TEXT_BYTES:
            yield self._note_whole(entry.path, entry.kind, b"".join(pieces))
        else:
            digest = start_digest(entry.size)
            for piece in pieces:
                digest.update(piece)
                yield piece
            version = Version(entry.kind, entry.size, digest.hexdigest())
            self._on_host[entry.path] = self._in_sandbox[entry.path] = version

    def leftovers(self, later: Selection) -> dict[str, Version]:
        self._catch_up()
        sent, rules = {entry.path for entry in later.entries}, later.rules
        return {
            path: version
            for path, version in self._in_sandbox.copy().items()
            if path not in sent and not rules.is_gits_own(path) and not rules.ignores(path, is_folder=False)
        }

    def compare(self, max_bytes: int) -> Comparison:
        self._catch_up()
        return Comparison(Expectation(self._in_sandbox.copy(), self._rules.without_private()), max_bytes)

    def review(self, comparison: Comparison) -> Changes:
        """Raises `Malformed`."""
        patches: dict[Change, str] = {}
        for path, new, data in comparison.findings():
            old = self._on_host.get(path)
            # The sandbox is not told the private rules, so it also reports the new files that those ignore.
            if old != new and (old or not self._rules.ignores(path, is_folder=False)):
                change = Change(path, old, new, data)
                patches[change] = format_patch(change, self._texts.get(old) if old else b"")
        changes = tuple(sorted(patches, key=lambda change: change.path))
        return Changes("".join(patches[change] for change in changes), self._root, changes, self._applied)

    def _catch_up(self) -> None:
        while self._applied:
            change = self._applied.pop(0)
            if change.new:
                self._note_whole(change.path, change.new.kind, change.data)
            else:
                self._on_host.pop(change.path, None)
                self._in_sandbox.pop(change.path, None)

    def _note_whole(self, path: str, kind: str, data: bytes) -> bytes:
        version = self._on_host[path] = self._in_sandbox[path] = Version.of(kind, data)
        self._texts.keep(version, data)
        return data


class Comparison:
    """The question that the sandbox is asked, and its answer: the paths that are gone, then an archive."""

    def __init__(self, expectation: Expectation, max_bytes: int) -> None:
        self.question = expectation.dump()
        self.reader = ArchiveReader(max_bytes, confines_links=False)  # A link is shown wherever it leads.
        self.is_given_up = False
        self._expectation = expectation
        self._deleted: set[str] = set()
        self._contents: defaultdict[str, io.BytesIO] = defaultdict(io.BytesIO)

    def feed_deleted(self, data: Buffer) -> None:
        self._deleted = {expect(path, str) for path in expect(parse_json(data), list)}
        if not self._deleted <= self._expectation.versions.keys():
            raise Malformed("a file that was never uploaded is said to be deleted")

    def feed(self, chunk: Buffer) -> None:
        for entry, part in self.reader.feed(chunk):
            self._contents[entry.path].write(part)

    def findings(self) -> Iterator[tuple[str, Version | None, bytes]]:
        """Each path that differs, with its version and its contents. One that is gone has no version."""
        root, *entries = self.reader.entries
        if root.kind != "folder":
            raise Malformed("it is not a folder")
        for entry in entries:
            if self.is_given_up:
                return
            self._check(entry)
            if entry.kind != "folder":
                data = os.fsencode(entry.target) or self._contents.pop(entry.path, io.BytesIO()).getvalue()
                yield entry.path, Version.of(entry.kind, data), data
        yield from ((path, None, b"") for path in self._deleted)

    def _check(self, entry: Entry) -> None:
        if len(entry.path.rpartition("/")[2]) > _MAX_NAME_CHARS or not _is_plain(entry.path):
            raise Malformed(f"{entry.path!r:.100} is not a file's name")
        if entry.kind == "link" and not (0 < len(entry.target) <= _MAX_TARGET_CHARS and _is_plain(entry.target)):
            raise Malformed(f"{entry.target!r:.100} is not a link's target")
        if not self._expectation.covers(entry) or (entry.kind != "folder" and entry.path in self._deleted):
            raise Malformed(f"{entry.path!r:.100} was not asked for")


def _is_plain(text: str) -> bool:
    """Whether a disk can hold this, and it is no second spelling of other text, made of escaped bytes."""
    try:
        return "\0" not in text and text.encode(errors="surrogateescape").decode(errors="surrogateescape") == text
    except UnicodeEncodeError:
        return False
