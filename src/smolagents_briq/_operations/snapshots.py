"""Snapshots on the host's side, where they are opaque bytes but for their header and their list of packages."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio

from .._backends.protocol import PackagesUnavailable
from .._concurrency.threads import in_thread, in_thread_if_large
from .._core.session import Session
from .._errors import ExecutorError, ProtocolError
from .._wire import snapshot
from .._wire.messages import Reply, Request
from .._wire.parsing import Buffer, Malformed, expect, parse_json
from .._wire.text import printable
from . import packages

_OLD_PICKLER = ["", "cloudpickle>=3.1,<4"]  # Version 1 calls it.
_PIN = re.compile(r"[A-Za-z0-9][\w.-]*==[0-9][\w.!+]*", re.ASCII)
_MAX_PINS = 200


@dataclass(frozen=True)
class Snapshot:
    """The state of a sandbox, which `restore` can put into any executor, at any time later."""

    data: bytes = field(repr=False)
    """All that `restore` needs. Store it anywhere."""
    skipped: dict[str, str]
    """By name, why each variable, file or setting that is not in it could not be saved."""


async def take(session: Session, installed: list[str]) -> Snapshot:
    limits = session.limits
    needs = await in_thread(packages.needs_of, installed) if installed else []
    max_size = limits.snapshot_bytes - snapshot.HEADER.size
    args = {
        "packages": dict(zip(installed, needs, strict=True)),
        "limit": max_size,
        "secrets": session.secret_digests(),
        "reset": list(session.resets),
    }
    request = Request("snapshot", args, limits.transfer_timeout)
    reply = await session.request(request, limits.snapshot_bytes + limits.value_bytes)
    _check(session, reply, "The snapshot was not taken")
    report, contents = reply.body[: reply.split], reply.body[reply.split :]
    if len(contents) > max_size or len(report) > limits.value_bytes:
        raise ProtocolError("The sandbox's snapshot is over its size limit.")
    skipped, _, _ = await in_thread_if_large(len(report), _read_report, session, report)
    return Snapshot(await in_thread_if_large(len(contents), snapshot.seal, contents), skipped)


async def restore(
    session: Session, data: Snapshot | Buffer, installed: list[str]
) -> tuple[dict[str, str], list[str]]:
    """Return why each missing thing did not come back, and which of the snapshot's packages are there."""
    limits = session.limits
    view = _as_bytes(data, limits.snapshot_bytes)
    header = bytes(view[: snapshot.HEADER.size])

    async def send(body: Buffer = b"", **args: object) -> Reply:
        args |= {"installed": installed, "tools": session.tools}
        request = Request("restore", args, limits.transfer_timeout + limits.install_timeout, body=body)
        return await session.request(request, limits.value_bytes)

    reply = None
    if header and header == session.kept_snapshot:  # It is very likely the same, which the digest will settle.
        digest = await in_thread_if_large(len(view), hashlib.sha256, view[len(header) :])
        reply = await send(digest=digest.hexdigest())
    if reply is None or reply.name == snapshot.NOT_KEPT:
        contents = await _open(view)
        needs, pins = await in_thread_if_large(len(contents), _read_needs, contents, installed)
        await _provide(session, pins)
        reply = await send(contents, needs=needs)
    _check(session, reply, "The snapshot was not restored")
    session.must_report_restart = False  # Nothing is missing that the snapshot had.
    missing, specs, is_kept = await in_thread_if_large(len(reply.body), _read_report, session, reply.body)
    session.kept_snapshot = header if is_kept else b""
    return missing, specs


def _read_needs(contents: Buffer, installed: list[str]) -> tuple[list[list[str]], list[str]]:
    """What loading it needs, and the packages that it had, as pins.

    An installer outside the sandbox may be given these, so the snapshot's author must not name a URL or a path.
    """
    try:
        parts = snapshot.split(contents)
        specs, pins = (expect(parts.manifest.get(key, {}), dict) for key in ("packages", "pins"))
        wanted = [pins.get(spec, spec) for spec in specs if spec not in installed]
        wanted += expect(parts.manifest.get("additions"), list)
    except Malformed:  # The sandbox will say what is wrong.
        return [], []
    exact = [pin for pin in wanted if isinstance(pin, str) and _PIN.fullmatch(pin)]
    return [_OLD_PICKLER] if parts.is_version_1 else [], list(dict.fromkeys(exact))[:_MAX_PINS]


async def _provide(session: Session, pins: list[str]) -> None:
    """Let a backend that installs from outside do so. The sandbox names what is still missing after that."""
    needs = [["", pin] for pin in pins]
    with anyio.move_on_after(session.limits.install_timeout):
        if len(needs) > 1:
            with suppress(PackagesUnavailable):
                await session.sandbox.provide(needs, session.limits)
                return
        for need in needs:  # One that cannot be installed must not cost the others.
            with suppress(PackagesUnavailable):
                await session.sandbox.provide([need], session.limits)


def _as_bytes(data: object, limit: int) -> memoryview:
    data = data.data if isinstance(data, Snapshot) else data
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"restore takes a Snapshot or its data, which is bytes, not a {type(data).__name__}")
    view = memoryview(data).cast("B")
    if len(view) > limit:
        raise ValueError(f"The snapshot is {len(view):,} bytes, over the limit of {limit:,} (snapshot_bytes).")
    return view


async def _open(view: memoryview) -> Buffer:
    try:
        return await in_thread_if_large(len(view), snapshot.unseal, view)
    except Malformed as error:
        raise ValueError(f"The snapshot was not restored, and nothing has changed: {error}.") from None


def _check(session: Session, reply: Reply, outcome: str) -> None:
    if reply.failure == "install":
        raise session.install_error(reply)
    if reply.status != "ok" and reply.is_committed:
        raise ExecutorError(f"Only the snapshot's files were restored: {session.detail(reply.result)}")
    if reply.status != "ok":
        raise ValueError(f"{outcome}, and nothing has changed: {session.detail(reply.result)}")


def _read_report(session: Session, data: Buffer) -> tuple[dict[str, str], list[str], bool]:
    try:
        report: Any = expect(parse_json(data), dict)
        missing = {
            printable(name): session.detail(printable(expect(reason, str)))
            for name, reason in expect(report.get("missing"), dict).items()
        }
        specs = packages.check_specs([expect(each, str) for each in expect(report.get("packages"), list)])
        return missing, specs, report.get("is_kept") is True
    except ValueError as error:
        raise ProtocolError(f"The sandbox's report on the snapshot is malformed: {error}.") from None
