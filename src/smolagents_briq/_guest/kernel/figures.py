"""What the code shows: pictures go back to the host with `rich_values`, and everything else becomes text."""

from __future__ import annotations

import base64
import io
from dataclasses import replace
from typing import Any

from ..._wire.text import FIGURE_SENT
from ..._wire.values.encoder import Encoder
from ..._wire.values.format import Allowance, Unsendable
from ..._wire.values.images import pixel_count
from .import_hooks import own_imports
from .spare import is_kernel


class Figures:
    """Collects the pictures that one action shows, for as long as they fit in `allowance` together."""

    def __init__(self) -> None:
        self.allowance = Allowance(rich=False)
        self._images: list[Any] = []
        self._size = self._pixels = 0

    def display(self, bundle: dict[str, Any]) -> None:
        """Take an object in the formats that IPython has made of it."""
        picture = bundle.get("image/png") or bundle.get("image/jpeg")
        if not (picture and self.allowance.rich and is_kernel()):
            print(bundle.get("text/plain", ""))
            return
        try:
            with own_imports():
                self._add(base64.b64decode(picture) if isinstance(picture, str) else picture)
        except (Unsendable, ImportError, OSError) as error:
            print(f"[The figure is not shown. {error}]")
        else:
            print(f"[Figure {len(self._images)} {FIGURE_SENT}]")

    def take(self) -> bytes:
        """Encode the pictures that have been shown since the last call."""
        images, self._images = self._images, []
        self._size = self._pixels = 0
        return Encoder(Allowance()).encode(images, "The figures") if images else b""

    def _add(self, picture: bytes) -> None:
        from PIL import Image

        image = Image.open(io.BytesIO(picture))
        left = replace(
            self.allowance, size=self.allowance.size - self._size, pixels=self.allowance.pixels - self._pixels
        )
        try:
            self._size += len(Encoder(left).encode([image], "It"))
        except Unsendable:
            raise Unsendable(
                f"One action's figures may take {self.allowance.pixels:,} pixels (image_pixels) and "
                f"{self.allowance.size:,} bytes (value_bytes) together. Show fewer or smaller ones."
            ) from None
        self._pixels += pixel_count(*image.size)
        self._images.append(image)
