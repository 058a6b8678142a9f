"""A snapshot's contents, and the copy of its variables from which a new kernel starts."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._wire.parsing import Buffer, Malformed, dump_json, parse_json
from .folder_archive import FolderArchive

_SIZES = struct.Struct(">QQQ")  # of the manifest, the variables and the files, which follow in that order


@dataclass(frozen=True)
class Contents:
    """The three parts of a snapshot."""

    manifest: dict[str, Any]
    variables: Buffer
    files: Buffer

    @classmethod
    def parse(cls, data: Buffer) -> Contents:
        view = memoryview(data)
        sizes = _SIZES.unpack_from(view) if len(view) >= _SIZES.size else None
        if sizes is None or _SIZES.size + sum(sizes) != len(view):
            raise Malformed("its parts do not add up")
        variables_at = _SIZES.size + sizes[0]
        files_at = variables_at + sizes[1]
        return cls(parse_json(view[_SIZES.size : variables_at]), view[variables_at:files_at], view[files_at:])


class SnapshotStore:
    """Keeps the latest snapshot's variables on disk. They are written as a draft, which `commit` puts in place."""

    def __init__(self, state: Path, folder: FolderArchive | None) -> None:
        self.variables = state / "snapshot"
        self.draft = state / "snapshot.draft"
        self.folder = folder  # None where the working folder is the user's own, which a snapshot leaves alone

    def pack(self, prefix: bytes, manifest: dict[str, Any], limit: int, is_stopping: Callable[[], bool]) -> Buffer:
        """Put the draft and the working folder together, after `prefix`. Raises `OverflowError`."""
        head, size = dump_json(manifest), self.draft.stat().st_size
        left = limit - _SIZES.size - len(head) - size
        files = self.folder.pack(left, is_stopping) if self.folder else b""
        if len(files) > left:
            raise OverflowError("the working folder" if files else "the last variable")
        head = prefix + _SIZES.pack(len(head), size, len(files)) + head
        data = memoryview(bytearray(len(head) + size + len(files)))
        data[: len(head)] = head
        with self.draft.open("rb") as file:
            file.readinto(data[len(head) : len(head) + size])
        data[len(head) + size :] = files
        return data

    def install(
        self, contents: Contents, is_stopping: Callable[[], bool], before_change: Callable[[], None]
    ) -> None:
        """Replace the files and the stored variables. Whatever can fail or take long is done before the change."""
        self.draft.write_bytes(contents.variables)
        if self.folder:
            with self.folder.unpacked(contents.files, is_stopping) as unpacked:
                before_change()
                self.folder.replace_with(unpacked)
        else:
            before_change()
        self.commit()

    def commit(self) -> None:
        self.draft.replace(self.variables)

    def discard_draft(self) -> None:
        with suppress(FileNotFoundError):
            self.draft.unlink()
