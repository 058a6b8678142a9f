"""Uploads, downloads and listings. A large archive takes several jobs, each with one chunk."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._wire.archive.packing import pack, scan
from ..._wire.archive.unpacking import Unpacker
from ..._wire.messages import Reply, Request
from ..._wire.parsing import Buffer, dump_json, printable
from ..._wire.text import DETAIL_CHARS, clip
from . import files

_INTERRUPTED = "the sandbox was restarted in the middle of it. Try again"


class Transfers:
    """Keeps the one transfer that is under way. Any job that does not continue it must `abandon` it first."""

    def __init__(self, work: Path) -> None:
        self._work = work
        self._incoming: Unpacker | None = None
        self._outgoing: Iterator[Buffer] | None = None

    def perform(self, request: Request, limits: dict[str, Any]) -> Reply:
        args = request.args
        if not args.get("continues"):
            self.abandon()
        try:
            place = files.locate(self._work, args["path"])
            if request.op == "upload":
                self._receive(place, request, limits["transfer_bytes"])
                return Reply("ok")
            if request.op == "download":
                return Reply("ok", body=self._send(place, args, limits["transfer_bytes"]))
            return Reply("ok", body=self._list(place, args["recursive"], limits["value_bytes"]))
        except (OSError, ValueError) as error:
            self.abandon()
            return self._explain(request, error)

    def abandon(self) -> None:
        """Drop an unfinished transfer, with all that it has written. Any thread may call this."""
        incoming, self._incoming, self._outgoing = self._incoming, None, None
        if incoming:
            incoming.close()

    def _receive(self, place: Path, request: Request, limit: int) -> None:
        if not request.args["continues"]:
            self._incoming = Unpacker(place, limit)
        incoming = self._incoming
        if incoming is None:
            raise ValueError(_INTERRUPTED)
        incoming.feed(request.body)
        if incoming.is_done:
            self.abandon()

    def _send(self, place: Path, args: dict[str, Any], limit: int) -> Buffer:
        if not args["continues"]:
            source = files.resolve(self._work, place)
            if source.is_dir() and not args["allows_folder"]:
                raise ValueError("it is a folder. Say where to write it, with to=")
            self._outgoing = pack(scan(source, limit), lambda path: files.open_file(self._work, source / path))
        if self._outgoing is None:
            raise ValueError(_INTERRUPTED)
        return next(self._outgoing)

    def _list(self, place: Path, is_recursive: bool, limit: int) -> bytes:
        walk = files.paths_below if is_recursive else files.names
        found, size = [], 2
        for name in walk(self._work, files.resolve(self._work, place)):
            found.append(name)
            size += len(dump_json(name)) + 1
            if size > limit:
                raise ValueError(f"its listing is over the limit of {limit:,} bytes (value_bytes). List a part")
        return dump_json(sorted(found))

    def _explain(self, request: Request, error: Exception) -> Reply:
        is_missing = isinstance(error, FileNotFoundError) and request.op != "upload"
        if is_missing and not files.locate(self._work, request.args["path"]).exists():
            return Reply("error", failure="missing_file")
        return Reply("error", name=type(error).__name__, result=clip(printable(str(error)), DETAIL_CHARS))
