"""Images, as deflated pixels: no image file parser ever sees what the sandbox made."""

from __future__ import annotations

import io
import zlib
from typing import Any

from ..parsing import Malformed, expect
from .attachments import Reader, Writer

_MAX_PIXEL_BYTES = 4


def encode(writer: Writer, image: Any) -> dict[str, Any]:
    writer.modules.add("PIL")
    writer.reserve_pixels(pixel_count(*image.size))
    node = {"__type__": "PIL.Image", "mode": image.mode, "size": list(image.size)}
    node["bytes"] = writer.attach(zlib.compress(image.tobytes(), 1))
    if image.mode in ("P", "PA") and image.palette:
        node["palette"] = [image.palette.mode, writer.attach(bytes(image.getpalette(image.palette.mode)))]
    if "transparency" in image.info:
        node["transparency"] = writer.node(image.info["transparency"])
    return node


def encode_figure(writer: Writer, figure: Any) -> dict[str, Any]:
    from PIL import Image

    pixels = pixel_count(*(int(side) for side in figure.bbox.size))
    writer.reserve_pixels(pixels)  # before it is drawn
    writer.reserve_pixels(-pixels)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi="figure")
    return encode(writer, Image.open(buffer))


def decode(reader: Reader, node: dict[str, Any]) -> Any:
    from PIL import Image

    width, height = (expect(side, int) for side in node["size"])
    if width < 0 or height < 0 or node["mode"] not in Image.MODES:
        raise Malformed("impossible image")
    reader.reserve_pixels(pixel_count(width, height))
    pixels = zlib.decompressobj().decompress(reader.take(node["bytes"]), width * height * _MAX_PIXEL_BYTES + 1)
    image = Image.frombytes(node["mode"], (width, height), pixels)
    if "palette" in node:
        mode, size = node["palette"]
        image.putpalette(bytes(reader.take(size)), mode)
    if "transparency" in node:
        image.info["transparency"] = reader.value(node["transparency"])
    return image


def pixel_count(width: int, height: int) -> int:
    return max(width, 2) * max(height, 1)  # Pillow keeps a pointer for each row, however narrow
