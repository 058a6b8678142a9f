"""Images, as deflated pixels: no image file parser ever sees what the sandbox made."""

from __future__ import annotations

import io
import zlib
from typing import TYPE_CHECKING, Any

from ..parsing import Malformed, expect

if TYPE_CHECKING:
    from .decoder import Decoder
    from .encoder import Encoder

_MAX_PIXEL_BYTES = 4


def encode(encoder: Encoder, image: Any) -> dict[str, Any]:
    encoder.modules.add("PIL")
    encoder.reserve_pixels(_cost(*image.size))
    node = {"__type__": "PIL.Image", "mode": image.mode, "size": list(image.size)}
    node["bytes"] = encoder.attach(zlib.compress(image.tobytes(), 1))
    if image.mode in ("P", "PA") and image.palette:
        node["palette"] = [image.palette.mode, encoder.attach(bytes(image.getpalette(image.palette.mode)))]
    if "transparency" in image.info:
        node["transparency"] = encoder.node(image.info["transparency"])
    return node


def encode_figure(encoder: Encoder, figure: Any) -> dict[str, Any]:
    from PIL import Image

    pixels = _cost(*(int(side) for side in figure.bbox.size))
    encoder.reserve_pixels(pixels)  # before it is drawn
    encoder.reserve_pixels(-pixels)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi="figure")
    return encode(encoder, Image.open(buffer))


def decode(decoder: Decoder, node: dict[str, Any]) -> Any:
    from PIL import Image

    width, height = (expect(side, int) for side in node["size"])
    if width < 0 or height < 0 or node["mode"] not in Image.MODES:
        raise Malformed("impossible image")
    decoder.reserve_pixels(_cost(width, height))
    pixels = zlib.decompressobj().decompress(decoder.take(node["bytes"]), width * height * _MAX_PIXEL_BYTES + 1)
    image = Image.frombytes(node["mode"], (width, height), pixels)
    if "palette" in node:
        mode, size = node["palette"]
        image.putpalette(bytes(decoder.take(size)), mode)
    if "transparency" in node:
        image.info["transparency"] = decoder.value(node["transparency"])
    return image


def _cost(width: int, height: int) -> int:
    return max(width, 2) * max(height, 1)  # Pillow keeps a pointer for each row, however narrow
