"""Sent variables. They are kept on disk, so a reset or a new kernel needs no second journey."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..._wire.parsing import Buffer
from ..._wire.values.decoder import Decoder
from ..._wire.values.format import Allowance


class Variables:
    """Sets the variables that the host sends, and sets them back to those values when it asks."""

    def __init__(self, namespace: dict[str, Any], folder: Path) -> None:
        self._namespace = namespace
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def define(self, sizes: dict[str, int], body: Buffer) -> None:
        encoded, offset = {}, 0
        for name, size in sizes.items():
            encoded[name] = memoryview(body)[offset : offset + size]
            offset += size
        values = {name: Decoder(Allowance()).decode(data) for name, data in encoded.items()}
        for name, data in encoded.items():
            draft = self._folder / "draft"
            draft.write_bytes(data)
            draft.replace(self._path(name))
        self._namespace.update(values)

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            self._namespace[name] = Decoder(Allowance()).decode(self._path(name).read_bytes())

    def _path(self, name: str) -> Path:
        return self._folder / hashlib.sha256(ascii(name).encode()).hexdigest()
