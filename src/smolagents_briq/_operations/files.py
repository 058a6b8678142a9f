"""Files and folders in and out of the sandbox's working folder. They travel as an archive, a chunk at a time."""

from __future__ import annotations

import io
import itertools
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, TypeVar

import anyio

from .._backends import workdirs
from .._concurrency.threads import in_thread, in_thread_if_large, start_thread, wait, wait_shielded
from .._core.session import Session
from .._errors import ExecutionTimeout, ProtocolError
from .._wire.archive.format import CHUNK_BYTES, ArchiveReader, Entry
from .._wire.archive.packing import CannotPack, check_size, pack, read, scan
from .._wire.archive.unpacking import CannotUnpack, Unpacker
from .._wire.messages import Op, Request
from .._wire.parsing import Buffer, Malformed, expect, parse_json
from .._wire.text import is_printable, printable
from .review.baselines import Baseline, Baselines
from .review.changes import Changes
from .review.selection import select_all, select_as_git

T = TypeVar("T")
Source = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
SandboxPath = str | os.PathLike[str]
HostPath = str | os.PathLike[str]

_SMALL_BYTES = 2**16
_CLEANUP_GRACE = 0.25  # how long a download that is cancelled or out of time stays to see its draft removed

# Downloads that were given up and are still undoing their work on a slow disk, with the destination of each.
_undoing: dict[Future[None], Path] = {}


async def upload(
    session: Session, baselines: Baselines, source: Source, path: SandboxPath, gitignore: bool
) -> None:
    transfer, limits = _Transfer(session, "upload", path), session.limits

    def prepare() -> tuple[list[Entry], Iterator[Buffer], Baseline | None]:
        root = workdirs.resolve(os.path.expanduser(source)) if isinstance(source, os.PathLike) else None
        if root and stat.S_ISDIR(root.stat().st_mode):
            selection = select_as_git(root, limits) if gitignore else select_all(root, limits)
            baseline = Baseline(selection, baselines.texts, baselines.by_path.get(transfer.path))
            chunks = pack(selection.entries, lambda entry: baseline.read_and_note(selection, entry))
            return selection.entries, chunks, baseline
        if gitignore:
            raise CannotPack("gitignore=True is for a folder, and the source is not the Path of one")
        if transfer.path == "." or os.fspath(path).endswith("/"):
            raise CannotPack("a file needs a name of its own there, and not only that of a folder")
        entry, file = _open_source(root or source, limits.transfer_bytes)
        return [entry], pack([entry], lambda _: read(entry, file())), None

    with transfer.recording("upload") as details:
        entries, chunks, baseline = await transfer.on_host(prepare)
        while chunk := await transfer.on_host(next, chunks, b""):
            await transfer.request(body=chunk)
        if baseline:
            baselines.by_path[transfer.path] = baseline
        details["bytes"] = sum(entry.size for entry in entries)


async def changes(session: Session, baselines: Baselines, path: SandboxPath) -> Changes:
    transfer = _Transfer(session, "download", path, verb="get the changes in")
    if not (baseline := baselines.by_path.get(transfer.path)):
        known = ", ".join(map(repr, itertools.islice(baselines.by_path, 10))) or "none"
        raise ValueError(
            f"No folder was uploaded to {transfer.path!r}, so there is nothing to compare it with. "
            f"Give the path that you gave to upload. This executor has: {known}."
        )
    with transfer.recording("download") as details:
        comparison = await transfer.on_host(baseline.compare, session.limits.transfer_bytes)
        deleted = await transfer.request(len(comparison.question), comparison.question)
        await transfer.on_host(comparison.feed_deleted, deleted)
        await transfer.receive(comparison.reader, comparison.feed)
        details["bytes"] = comparison.reader.size
        try:
            return await transfer.on_host(baseline.review, comparison)
        finally:
            comparison.is_given_up = True  # The sandbox decides how long a review is, so its thread must stop too.


async def download(session: Session, path: SandboxPath) -> bytes:
    transfer = _Transfer(session, "download", path)
    reader, contents = ArchiveReader(session.limits.transfer_bytes), io.BytesIO()

    def keep(chunk: Buffer) -> None:
        contents.writelines(part for _, part in reader.feed(chunk))
        if not reader.entries or reader.entries[0].kind == "folder":
            raise Malformed("it is not one file")

    with transfer.recording("download") as details:
        await transfer.receive(reader, keep, allows_folder=False)
        details["bytes"] = reader.size
    return contents.getvalue()


async def download_to(session: Session, path: SandboxPath, to: HostPath) -> None:
    if not isinstance(to, str | os.PathLike) or not os.fspath(to):
        raise TypeError(f"to must be the path of a file or a folder on the host, not {to!r:.80}")
    transfer = _Transfer(session, "download", path)
    file_name = PurePosixPath(transfer.path).name if os.fspath(to).endswith(("/", os.sep)) else ""
    with transfer.recording("download") as details:
        destination = await transfer.on_host(_find_destination, to)
        in_use = workdirs.in_use()
        if (own := in_use.get(session.sandbox.label)) and destination.is_relative_to(own):
            details["bytes"] = await _unpack_in_sandbox(session, transfer, destination.relative_to(own), file_name)
        elif any(map(destination.is_relative_to, in_use.values())):
            raise CannotUnpack(
                f"{str(destination)!r} is in the workdir of another running sandbox, whose code could redirect "
                "the write. Download it elsewhere, and upload it with that executor"
            )
        else:
            limit = session.limits.transfer_bytes
            unpacker = Unpacker(destination, limit, file_name=file_name, off_limits=in_use.values())
            details["bytes"] = await _unpack_on_host(transfer, unpacker, destination)


async def _unpack_on_host(transfer: _Transfer, unpacker: Unpacker, destination: Path) -> int:
    try:
        await transfer.receive(unpacker.reader, unpacker.feed, allows_folder=True)
    finally:
        closed = start_thread(unpacker.close)
        _undoing[closed] = destination
        closed.add_done_callback(_undoing.pop)
        await wait_shielded(closed, _CLEANUP_GRACE)
        with anyio.CancelScope(deadline=transfer.deadline):
            await wait(closed)
    return unpacker.reader.size


async def _unpack_in_sandbox(session: Session, transfer: _Transfer, place: Path, file_name: str) -> int:
    """Send a download back to a place in the workdir, so that it is written with only the code's rights."""
    reader = ArchiveReader(session.limits.transfer_bytes)
    with await transfer.on_host(lambda: tempfile.TemporaryFile("w+b")) as archive:

        def keep(chunk: Buffer) -> None:
            reader.feed(chunk)
            archive.write(chunk)

        await transfer.receive(reader, keep, allows_folder=True)
        await transfer.on_host(archive.seek, 0)
        back = _Transfer(
            session, "upload", place if reader.entries[0].kind == "folder" else place / file_name, "write"
        )
        back.deadline = transfer.deadline
        while chunk := await transfer.on_host(archive.read, CHUNK_BYTES):
            await back.request(body=chunk)
    return reader.size


async def list_files(session: Session, path: SandboxPath, recursive: bool) -> list[str]:
    transfer = _Transfer(session, "list", path)
    with transfer.explaining_errors():
        body = await transfer.request(session.limits.value_bytes, recursive=recursive)
        return await in_thread_if_large(len(body), _parse_listing, body, recursive)


class _Transfer:
    """The steps of one upload, download or listing, which share one deadline."""

    def __init__(self, session: Session, op: Op, path: SandboxPath, verb: str = "") -> None:
        self.path = _check_path(path)
        self._session = session
        self._op: Op = op
        self._verb = verb or op
        self.deadline = anyio.current_time() + session.limits.transfer_timeout
        self._has_begun = False

    async def request(self, max_body: int = 0, body: Buffer = b"", **options: Any) -> Buffer:
        args = {"path": self.path, "continues": self._has_begun, **options}
        request = Request(self._op, args, max(self.deadline - anyio.current_time(), 0), body=body)
        self._has_begun = True
        try:
            reply = await self._session.request(request, max_body)
        except ExecutionTimeout:
            raise self._timeout(f"The {self._op} did not finish") from None
        if reply.failure == "missing_file":
            raise FileNotFoundError(
                f"{self.path!r} is not in the sandbox's working folder. list_files() shows what is."
            )
        if reply.status != "ok":
            raise self._refusal(self._session.detail(reply.result))
        return reply.body

    async def receive(self, reader: ArchiveReader, feed: Callable[[Buffer], None], **options: Any) -> None:
        """Ask for an archive's chunks. `feed` passes each on to the reader, and keeps what comes of it."""
        while not reader.is_complete:
            chunk = await self.request(CHUNK_BYTES, **options)
            await self.on_host(feed, chunk)
            # A guest that sent a few bytes at a time could make a download cost any number of requests.
            if len(chunk) < CHUNK_BYTES and not reader.is_complete:
                raise Malformed("it is cut short")

    async def on_host(self, function: Callable[..., T], *args: Any) -> T:
        """Do a step that reads or writes the host's disk."""
        with anyio.CancelScope(deadline=self.deadline):
            return await in_thread(function, *args)
        raise self._timeout(
            "The source could not be read" if self._op == "upload" else "What arrived could not be stored"
        )

    @contextmanager
    def recording(self, direction: str) -> Iterator[dict[str, Any]]:
        """The details of the event that tells of this transfer."""
        recording = self._session.recorder.recording("transfer", direction=direction, path=self.path, bytes=0)
        with recording as details, self.explaining_errors():
            yield details

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            raise ProtocolError(f"The sandbox's reply about {self.path!r} is malformed: {error}.") from None
        except (CannotPack, CannotUnpack) as error:
            raise self._refusal(printable(str(error))) from None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"Cannot {self._verb} {self.path!r}: {reason}.")

    def _timeout(self, what: str) -> ExecutionTimeout:
        return ExecutionTimeout(f"{what} in {self._session.limits.transfer_timeout:g} s (transfer_timeout).")


def _check_path(path: SandboxPath) -> str:
    text = path.as_posix() if isinstance(path, PurePath) else os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    parsed = PurePosixPath(text)
    if ".." in parsed.parts or "\0" in text:
        raise ValueError(f"{text!r} is not allowed. Use a path inside the working folder, without '..'.")
    return str(parsed)


def _find_destination(to: HostPath) -> Path:
    """The place that `cp` in a shell would write to, once no earlier download can still undo what is put there."""
    place = os.path.expanduser(to)
    destination = workdirs.resolve(place)
    if os.path.islink(place) and not os.path.exists(place):
        raise CannotUnpack(f"{place!r} is a symbolic link that leads nowhere. Remove it, or give another path")
    for closed, other in _undoing.copy().items():
        if other.is_relative_to(destination) or destination.is_relative_to(other):
            closed.exception()
    return destination


def _open_source(source: Source, limit: int) -> tuple[Entry, Callable[[], IO[bytes]]]:
    """The entry of a lone file, and a function that opens it."""
    if isinstance(source, Path):
        (entry,) = scan(source, limit)
        if entry.size > _SMALL_BYTES:
            return entry, lambda: workdirs.open_resolved(source)
        with workdirs.open_resolved(source) as file:  # A virtual file, as in /proc, does not know its own size.
            data = _read_to_end(file, limit)
    else:
        entry, data = Entry("", "file"), _read_source(source, limit)
    return entry._replace(size=len(data)), lambda: io.BytesIO(data)


def _read_source(source: Any, limit: int) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(memoryview(source).nbytes, limit)
        return bytes(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(
            f"source must be bytes, a Path or a binary file, not {type(source).__name__}. "
            "Use Path(name) for a file or a folder, and text.encode() for text."
        )
    return _read_to_end(source, limit)


def _read_to_end(file: IO[bytes], limit: int) -> bytes:
    data = io.BytesIO()
    while piece := file.read(2**20):
        data.write(piece)
        check_size(data.tell(), limit)
    if piece is None:
        raise CannotPack("the source is a non-blocking file that is not at its end. Read it, and pass the bytes")
    return data.getvalue()


def _parse_listing(body: Buffer, is_recursive: bool) -> list[str]:
    paths = [expect(path, str) for path in expect(parse_json(body), list)]
    for path in paths:  # Callers join these to folders of their own.
        names = path.split("/")
        if not {"", ".", ".."}.isdisjoint(names) or (len(names) > 1 and not is_recursive) or not is_printable(path):
            raise Malformed("that is not a file's name")
    return paths
