"""Uploads, downloads, comparisons and listings. A large archive takes several jobs, each with one chunk."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._wire.archive.comparing import Expectation
from ..._wire.archive.packing import pack, read, scan
from ..._wire.archive.unpacking import Unpacker
from ..._wire.messages import Reply, Request, error_reply
from ..._wire.parsing import Buffer, dump_json
from . import files

_INTERRUPTED = "the sandbox was restarted in the middle of it. Try again"


class Transfers:
    """Keeps the one transfer that is under way. Any job that does not continue it must `abandon` it first."""

    def __init__(self, work: Path, mounts: dict[str, Path]) -> None:
        self._work = work
        self._mounts = mounts
        self._incoming: Unpacker | None = None
        self._outgoing: Iterator[Buffer] | None = None

    def perform(self, request: Request, limits: dict[str, Any]) -> Reply:
        args = request.args
        if not args.get("continues"):
            self.abandon()
        try:
            root, place = self._locate(args["path"])
            if request.op == "upload":
                if root != self._work:
                    raise ValueError("it is in a mount, which is read-only. Choose another path")
                self._receive(place, request, limits["transfer_bytes"])
                return Reply("ok")
            if request.op == "download":
                return Reply("ok", body=self._send(root, place, request, limits["transfer_bytes"]))
            return Reply("ok", body=self._list(root, place, args["recursive"], limits["value_bytes"]))
        except (OSError, ValueError) as error:
            self.abandon()
            return self._explain(request, error)

    def abandon(self) -> None:
        """Drop an unfinished transfer, with all that it has written. Any thread may call this."""
        incoming, self._incoming, self._outgoing = self._incoming, None, None
        if incoming:
            incoming.close()

    def _locate(self, path: str) -> tuple[Path, Path]:
        """The working folder or the mount that the path is in, and its place there."""
        whole = self._work / path
        for name, mount in self._mounts.items():
            if whole.is_relative_to(self._work / name):
                return mount, files.locate(mount, str(whole.relative_to(self._work / name)))
            if whole.is_relative_to(mount) and not whole.is_relative_to(self._work):
                return mount, files.locate(mount, path)
        return self._work, files.locate(self._work, path)

    def _receive(self, place: Path, request: Request, limit: int) -> None:
        if not request.args["continues"]:
            self._incoming = Unpacker(place, limit, confines_links=False)  # The code can make any link itself.
        incoming = self._incoming
        if incoming is None:
            raise ValueError(_INTERRUPTED)
        incoming.feed(request.body)
        if incoming.is_done:
            self.abandon()

    def _send(self, root: Path, place: Path, request: Request, limit: int) -> Buffer:
        if not request.args["continues"]:
            self._outgoing = self._replies(root, files.resolve(root, place), request, limit)
        if self._outgoing is None:
            raise ValueError(_INTERRUPTED)
        return next(self._outgoing)

    def _replies(self, root: Path, source: Path, request: Request, limit: int) -> Iterator[Buffer]:
        """The chunks of an archive. If the request says what the folder held, they bring only what differs."""
        left_out = self._mounts if source == self._work else ()
        if request.body:
            if not stat.S_ISDIR(source.stat().st_mode):
                raise ValueError("it is no longer a folder")
            deleted, entries = Expectation.load(request.body).compare(source, limit, left_out)
            yield dump_json(deleted)
        elif source.is_dir() and not request.args["allows_folder"]:
            raise ValueError("it is a folder. Say where to write it, with to=")
        else:
            entries = scan(source, limit, left_out)
        yield from pack(entries, lambda entry: read(entry, files.open_file(root, source / entry.path)))

    def _list(self, root: Path, place: Path, is_recursive: bool, limit: int) -> bytes:
        walk = self._paths_below if is_recursive else files.names
        found, size = [], 2
        for name in walk(root, files.resolve(root, place)):
            found.append(name)
            size += len(dump_json(name)) + 1
            if size > limit:
                raise ValueError(f"its listing is over the limit of {limit:,} bytes (value_bytes). List a part")
        return dump_json(sorted(found))

    def _paths_below(self, root: Path, place: Path) -> Iterator[str]:
        """A mount is listed as a folder, even where a link stands for it."""
        for path in files.paths_below(root, place):
            if place == self._work and (mount := self._mounts.get(path)):
                yield from (f"{path}/{below}" for below in files.paths_below(mount, mount))
            else:
                yield path

    def _explain(self, request: Request, error: Exception) -> Reply:
        is_missing = isinstance(error, FileNotFoundError) and request.op != "upload"
        if is_missing and not self._locate(request.args["path"])[1].exists():
            return Reply("error", failure="missing_file")
        return error_reply(error)
