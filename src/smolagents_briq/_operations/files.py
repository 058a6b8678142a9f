"""Files and folders in and out of the sandbox's working folder. They travel as an archive, a chunk at a time."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, TypeVar

import anyio

from .._concurrency.threads import in_thread, in_thread_if_large
from .._core.session import Session
from .._errors import ExecutionTimeout, ProtocolError
from .._wire.archive.format import CHUNK_BYTES, ArchiveReader, Entry
from .._wire.archive.packing import CannotPack, check_size, pack, scan
from .._wire.archive.unpacking import CannotUnpack, Unpacker
from .._wire.messages import Op, Request
from .._wire.parsing import Buffer, Malformed, expect, parse_json
from .._wire.text import is_printable, printable

T = TypeVar("T")
Source = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
SandboxPath = str | os.PathLike[str]
HostPath = str | os.PathLike[str]

_SMALL_BYTES = 2**16


async def upload(session: Session, source: Source, path: SandboxPath) -> None:
    transfer = _Transfer(session, "upload", path)
    needs_folder = transfer.path == "." or os.fspath(path).endswith("/")
    with transfer.explaining_errors():
        chunks = await transfer.on_host(_pack_source, source, session.limits.transfer_bytes, needs_folder)
        while chunk := await transfer.on_host(next, chunks, b""):
            await transfer.request(body=chunk)


async def download(session: Session, path: SandboxPath) -> bytes:
    transfer = _Transfer(session, "download", path)
    reader, contents = ArchiveReader(session.limits.transfer_bytes), io.BytesIO()

    def keep(chunk: Buffer) -> None:
        contents.writelines(part for _, part in reader.feed(chunk))
        if not reader.entries or reader.entries[0].kind == "folder":
            raise Malformed("it is not one file")

    with transfer.explaining_errors():
        while not reader.is_complete:
            chunk = await transfer.request(CHUNK_BYTES, allows_folder=False)
            await in_thread_if_large(len(chunk), keep, chunk)
            _check_length(chunk, reader.is_complete)
    return contents.getvalue()


async def download_to(session: Session, path: SandboxPath, to: HostPath) -> None:
    if not isinstance(to, str | os.PathLike) or not os.fspath(to):
        raise TypeError(f"to must be the path of a file or a folder on the host, not {to!r:.80}")
    transfer = _Transfer(session, "download", path)
    unpacker = Unpacker(Path(to).absolute(), session.limits.transfer_bytes)  # noqa: ASYNC240 (it reads no disk)
    try:
        with transfer.explaining_errors():
            while not unpacker.is_done:
                chunk = await transfer.request(CHUNK_BYTES, allows_folder=True)
                await transfer.on_host(unpacker.feed, chunk)
                _check_length(chunk, unpacker.is_done)
    except ExecutionTimeout:
        await _close(unpacker)
        if not unpacker.is_done:  # Its thread may have finished just as the time ran out.
            raise
    finally:
        await _close(unpacker)


async def list_files(session: Session, path: SandboxPath, recursive: bool) -> list[str]:
    transfer = _Transfer(session, "list", path)
    with transfer.explaining_errors():
        body = await transfer.request(session.limits.value_bytes, recursive=recursive)
        return await in_thread_if_large(len(body), _parse_listing, body, recursive)


class _Transfer:
    """The steps of one upload, download or listing, which share one deadline."""

    def __init__(self, session: Session, op: Op, path: SandboxPath) -> None:
        self.path = _check_path(path)
        self._session = session
        self._op: Op = op
        self._deadline = anyio.current_time() + session.limits.transfer_timeout
        self._has_begun = False

    async def request(self, max_body: int = 0, body: Buffer = b"", **options: bool) -> Buffer:
        args = {"path": self.path, "continues": self._has_begun, **options}
        request = Request(self._op, args, max(self._deadline - anyio.current_time(), 0), body=body)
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

    async def on_host(self, function: Callable[..., T], *args: Any) -> T:
        """Do a step that reads or writes the host's disk."""
        with anyio.CancelScope(deadline=self._deadline):
            return await in_thread(function, *args)
        raise self._timeout("The source could not be read" if self._op == "upload" else "It could not be written")

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            raise ProtocolError(f"The sandbox's reply about {self.path!r} is malformed: {error}.") from None
        except (CannotPack, CannotUnpack) as error:
            raise self._refusal(printable(str(error))) from None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"Cannot {self._op} {self.path!r}: {reason}.")

    def _timeout(self, what: str) -> ExecutionTimeout:
        return ExecutionTimeout(f"{what} in {self._session.limits.transfer_timeout:g} s (transfer_timeout).")


async def _close(unpacker: Unpacker) -> None:
    with anyio.CancelScope(shield=True):
        await in_thread(unpacker.close)


def _check_path(path: SandboxPath) -> str:
    text = path.as_posix() if isinstance(path, PurePath) else os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    parsed = PurePosixPath(text)
    if ".." in parsed.parts or "\0" in text:
        raise ValueError(f"{text!r} is not allowed. Use a path inside the working folder, without '..'.")
    return str(parsed)


def _check_length(chunk: Buffer, is_last: bool) -> None:
    """A guest that sent a few bytes at a time could make a download cost any number of requests."""
    if len(chunk) < CHUNK_BYTES and not is_last:
        raise Malformed("it is cut short")


def _pack_source(source: Source, limit: int, needs_folder: bool) -> Iterator[Buffer]:
    if needs_folder and not (isinstance(source, os.PathLike) and os.path.isdir(source)):
        raise CannotPack("a file needs a name of its own there, and not only that of a folder")
    if isinstance(source, os.PathLike):
        return _pack_path(Path(source), limit)
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(memoryview(source).nbytes, limit)
        return _pack_bytes(bytes(source))
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(
            f"source must be bytes, a Path or a binary file, not {type(source).__name__}. "
            "Use Path(name) for a file or a folder, and text.encode() for text."
        )
    return _pack_bytes(_read_to_end(source, limit))


def _pack_path(source: Path, limit: int) -> Iterator[Buffer]:
    root = source.resolve(strict=True)
    entries = scan(root, limit)
    if entries[0].kind != "folder" and entries[0].size <= _SMALL_BYTES:
        with open(root, "rb") as file:  # A virtual file, such as those in /proc, does not know its own size.
            return _pack_bytes(_read_to_end(file, limit), entries[0].kind)
    return pack(entries, lambda path: open(root / path, "rb"))


def _pack_bytes(data: bytes, kind: str = "file") -> Iterator[Buffer]:
    return pack([Entry("", kind, len(data))], lambda _: io.BytesIO(data))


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
