"""NumPy arrays, as their raw bytes."""

from __future__ import annotations

import math
import re
from typing import Any

from ..parsing import Malformed, expect
from .attachments import Reader, Writer
from .format import Unsendable

_DTYPE = re.compile(r"[<>|]([biufc]\d\d?|[SU][1-9]\d{0,7}|[Mm]8(\[\d{0,6}[A-Za-z]{1,2}\])?)")
_MAX_ELEMENTS = 2**31


def encode(writer: Writer, array: Any) -> dict[str, Any]:
    import numpy as np

    writer.modules.add("numpy")
    node = {"__type__": "ndarray", "shape": list(array.shape)}
    writer.check_size(array.size if array.dtype.kind in "OT" else array.nbytes)  # before anything is copied
    if hasattr(array, "mask") and isinstance(array, np.ma.MaskedArray):
        return {**node, "masked": writer.items([array.data, np.ma.getmaskarray(array)])}
    array = np.asarray(array)
    if array.dtype.names and len(array.dtype.names) == len(array.dtype.fields):  # so, without titles
        return {**node, "fields": writer.node({name: array[name] for name in array.dtype.names})}
    if array.dtype.kind in "OT" and writer.allowance.trusted:
        return {**node, "dtype": array.dtype.kind, "objects": writer.attach_items(array.ravel().tolist())}
    if not _DTYPE.fullmatch(array.dtype.str):
        raise Unsendable(f"is an array of dtype {array.dtype}. Use .tolist(), or .astype() a number or str.")
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return {**node, "dtype": array.dtype.str, "bytes": writer.attach(raw.data)}


def decode(reader: Reader, node: dict[str, Any]) -> Any:
    import numpy as np

    shape = tuple(expect(side, int) for side in expect(node["shape"], list))
    # An empty array takes no bytes, so the size limit does not bound its other dimensions.
    if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise Malformed("impossible array shape")
    if "masked" in node:
        data, mask = (expect(part, np.ndarray) for part in reader.items(node["masked"]))
        if data.shape != mask.shape:
            raise Malformed("a mask does not fit its array")
        return np.ma.MaskedArray(data, mask)
    if "fields" in node:
        return _structured(expect(reader.value(node["fields"]), dict), shape)
    if "objects" in node and reader.allowance.trusted:
        return object_array(reader.take_items(node["objects"])).astype(node["dtype"]).reshape(shape)
    if not _DTYPE.fullmatch(expect(node["dtype"], str)):
        raise Malformed("this dtype is not allowed")
    dtype, raw = np.dtype(node["dtype"]), reader.take(node["bytes"])
    if len(raw) != math.prod(shape) * dtype.itemsize:
        raise Malformed("an array's size does not match its shape")
    if dtype.kind == "U" and not reader.allowance.trusted:
        str(raw, "utf-32-be" if dtype.str.startswith(">") else "utf-32-le")  # raises unless it is Unicode
    array = np.frombuffer(raw, dtype).reshape(shape).copy()
    if dtype.str.endswith("M8") and not np.isnat(array).all():
        raise Malformed("dates without a unit cannot be printed")
    return array


def _structured(fields: dict[str, Any], shape: tuple[int, ...]) -> Any:
    import numpy as np

    if not fields or any(expect(part, np.ndarray).shape[: len(shape)] != shape for part in fields.values()):
        raise Malformed("a field does not fit its array")
    array = np.empty(shape, [(name, part.dtype, part.shape[len(shape) :]) for name, part in fields.items()])
    for name, part in fields.items():
        array[name] = part
    return array


def object_array(items: list[Any]) -> Any:
    import numpy as np

    return np.fromiter(items, object, len(items))  # np.array would unpack items that are lists


def plain_scalar(scalar: Any) -> Any:
    kind = scalar.dtype.kind
    if kind in "Mm":
        if scalar != scalar:
            return None
        coarse = scalar.astype(f"{kind}8[us]") if isinstance(scalar.item(), int) else scalar
        if coarse == scalar and not isinstance(coarse.item(), int):
            return coarse.item()
    elif type(scalar.item()) is not type(scalar):
        return scalar.item()
    raise Unsendable(f"is a {scalar.dtype} that no built-in type holds exactly. Round it, or use str() of it.")
