"""Snapshots on the host's side, where they are opaque bytes with a header. That is all that the host reads."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass, field
from typing import Any

from .._concurrency.threads import in_thread, in_thread_if_large
from .._core.session import Session
from .._errors import ExecutorError, ProtocolError
from .._wire.messages import Reply, Request
from .._wire.parsing import Buffer, Malformed, expect, parse_json
from .._wire.text import printable
from . import packages

_MAGIC = b"\x89briq-snapshot\r\n"
_VERSION = 1
_HEADER = struct.Struct(f">{len(_MAGIC)}sIQI")  # the magic, the version, and the size and CRC-32 of the contents
_PICKLER = ["", "cloudpickle>=3.1,<4"]


@dataclass(frozen=True)
class Snapshot:
    """The state of a sandbox, which `restore` can put into any executor, at any time later."""

    data: bytes = field(repr=False)
    """All that `restore` needs. Store it anywhere."""
    skipped: dict[str, str]
    """By name, why each variable that is not in it could not be saved."""


async def take(session: Session, installed: list[str]) -> Snapshot:
    limits = session.limits
    needs = await in_thread(packages.needs_of, installed) if installed else []
    max_size = limits.snapshot_bytes - _HEADER.size
    args = {
        "needs": [_PICKLER],
        "packages": dict(zip(installed, needs, strict=True)),
        "limit": max_size,
        "secrets": session.secret_digests(),
        "reset": list(session.resets),
    }
    request = Request("snapshot", args, limits.transfer_timeout + limits.install_timeout)
    reply = await session.request(request, limits.snapshot_bytes + limits.value_bytes)
    _check(session, reply, "The snapshot was not taken")
    report, contents = reply.body[: reply.split], reply.body[reply.split :]
    if len(contents) > max_size or len(report) > limits.value_bytes:
        raise ProtocolError("The sandbox's snapshot is over its size limit.")
    skipped, _ = await in_thread_if_large(len(report), _read_report, session, report)
    return Snapshot(await in_thread_if_large(len(contents), seal, contents), skipped)


async def restore(
    session: Session, data: Snapshot | Buffer, installed: list[str]
) -> tuple[dict[str, str], list[str]]:
    """Return why each missing variable did not come back, and which of the snapshot's packages are there."""
    limits = session.limits
    contents = await _open(data, limits.snapshot_bytes)
    args = {"needs": [_PICKLER], "installed": installed, "tools": session.tools}
    request = Request("restore", args, limits.transfer_timeout + limits.install_timeout, body=contents)
    reply = await session.request(request, limits.value_bytes)
    _check(session, reply, "The snapshot was not restored")
    session.must_report_restart = False  # Nothing is missing that the snapshot had.
    return await in_thread_if_large(len(reply.body), _read_report, session, reply.body)


def seal(contents: Buffer) -> bytes:
    return b"".join((_HEADER.pack(_MAGIC, _VERSION, len(contents), zlib.crc32(contents)), contents))


def unseal(data: Buffer) -> memoryview:
    """Return the contents, or raise `Malformed` with what is wrong."""
    view = memoryview(data)
    if not _MAGIC.startswith(view[: len(_MAGIC)].tobytes()):
        raise Malformed("it does not begin as a snapshot does")
    if len(view) < _HEADER.size:
        raise Malformed("it is cut short")
    _, version, size, checksum = _HEADER.unpack_from(view)
    if version > _VERSION:
        raise Malformed(f"its format is version {version}, which is too new. Upgrade smolagents-briq")
    contents = view[_HEADER.size :]
    if len(contents) < size:
        raise Malformed(f"it is cut short, at {len(view):,} of {_HEADER.size + size:,} bytes")
    if version != _VERSION or len(contents) > size or zlib.crc32(contents) != checksum:
        raise Malformed("it is damaged: its header does not match its contents")
    return contents


async def _open(data: object, limit: int) -> Buffer:
    data = data.data if isinstance(data, Snapshot) else data
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"restore takes a Snapshot or its data, which is bytes, not a {type(data).__name__}")
    view = memoryview(data).cast("B")
    if len(view) > limit:
        raise ValueError(f"The snapshot is {len(view):,} bytes, over the limit of {limit:,} (snapshot_bytes).")
    try:
        return await in_thread_if_large(len(view), unseal, view)
    except Malformed as error:
        raise ValueError(f"The snapshot was not restored, and nothing has changed: {error}.") from None


def _check(session: Session, reply: Reply, outcome: str) -> None:
    if reply.failure == "install":
        raise session.install_error(reply)
    if reply.status != "ok" and reply.is_committed:
        raise ExecutorError(f"Only the snapshot's files were restored: {session.detail(reply.result)}")
    if reply.status != "ok":
        raise ValueError(f"{outcome}, and nothing has changed: {session.detail(reply.result)}")


def _read_report(session: Session, data: Buffer) -> tuple[dict[str, str], list[str]]:
    try:
        report: Any = expect(parse_json(data), dict)
        missing = {
            printable(name): session.detail(printable(expect(reason, str)))
            for name, reason in expect(report.get("missing"), dict).items()
        }
        return missing, packages.check_specs([expect(each, str) for each in expect(report.get("packages"), list)])
    except ValueError as error:
        raise ProtocolError(f"The sandbox's report on the snapshot is malformed: {error}.") from None
