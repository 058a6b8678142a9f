"""Files in and out of the sandbox's working folder."""

from __future__ import annotations

import io
import os
import stat
from pathlib import PurePath, PurePosixPath
from typing import IO

import anyio

from .._concurrency.threads import in_thread, in_thread_if_large
from .._core.session import Session
from .._errors import ExecutionTimeout, ProtocolError, Refused
from .._wire.messages import Op, Request
from .._wire.parsing import Buffer, Malformed, expect, is_printable, parse_json

Source = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
SandboxPath = str | os.PathLike[str]


async def upload(session: Session, source: Source, path: SandboxPath) -> None:
    target = _check_path(path)
    if target == "." or os.fspath(path).endswith("/"):
        raise Refused("upload needs the name of a file, not of a folder.")
    limits = session.limits
    with anyio.move_on_after(limits.transfer_timeout) as deadline:
        data = await in_thread(_read, source, limits.transfer_bytes)
    if deadline.cancelled_caught:
        raise ExecutionTimeout(f"The source could not be read in {limits.transfer_timeout:g} s (transfer_timeout).")
    await _transfer(session, "upload", target, 0, data)


async def download(session: Session, path: SandboxPath) -> bytes:
    body = await _transfer(session, "download", _check_path(path), session.limits.transfer_bytes)
    return await in_thread_if_large(len(body), bytes, body)


async def list_files(session: Session, path: SandboxPath) -> list[str]:
    body = await _transfer(session, "list", _check_path(path), session.limits.value_bytes)
    try:
        return await in_thread_if_large(len(body), _parse_names, body)
    except Malformed as error:
        raise ProtocolError(f"The sandbox's listing is malformed: {error}.") from None


async def _transfer(session: Session, op: Op, path: str, max_body: int, body: Buffer = b"") -> Buffer:
    request = Request(op, {"path": path}, session.limits.transfer_timeout, body=body)
    reply = await session.request(request, max_body)
    if reply.failure == "missing_file":
        raise FileNotFoundError(f"{path!r} is not in the sandbox's working folder. list_files() shows what is.")
    if reply.status != "ok":
        raise Refused(f"Cannot {op} {path!r}: {session.detail(reply.result)}.")
    return reply.body


def _check_path(path: SandboxPath) -> str:
    text = path.as_posix() if isinstance(path, PurePath) else os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    parsed = PurePosixPath(text)
    if parsed.is_absolute() or ".." in parsed.parts or "\0" in text:
        raise Refused(f"{text!r} is not allowed. Use a path relative to the working folder, without '..'.")
    return str(parsed)


def _read(source: Source, limit: int) -> Buffer:
    if isinstance(source, os.PathLike):
        status = os.stat(source)
        if not stat.S_ISREG(status.st_mode):
            raise Refused(f"{source} is not a regular file. Upload files one by one.")
        _check_size(status.st_size, limit)
        with open(source, "rb") as file:
            return _read(file, limit)
    if isinstance(source, (bytes, bytearray, memoryview)):
        _check_size(memoryview(source).nbytes, limit)
        return bytes(source)
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(
            f"source must be bytes, a Path or a binary file, not {type(source).__name__}. "
            "Use Path(name) for a file, and text.encode() for text."
        )
    data = bytearray()
    while chunk := source.read(2**20):
        data += chunk
        _check_size(len(data), limit)
    if chunk is None:
        raise Refused(
            "The source is a non-blocking file that is not at its end. Read it first, and pass the bytes."
        )
    return data


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(
            f"The file has at least {size:,} bytes, over the limit of {limit:,} (transfer_bytes). "
            "Split or compress it, or raise the limit."
        )


def _parse_names(body: Buffer) -> list[str]:
    names = [expect(name, str) for name in expect(parse_json(body), list)]
    # Callers join these to their own folders.
    if any(name in ("", ".", "..") or "/" in name or not is_printable(name) for name in names):
        raise Malformed("not a file's name")
    return names
