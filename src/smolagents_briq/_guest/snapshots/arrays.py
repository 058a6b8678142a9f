"""Arrays and tables: those that shared memory still do, and the paths in their texts can be found."""

from __future__ import annotations

import mmap
import operator
import pickle
import re
import sys
from collections.abc import Collection
from typing import Any

from . import rebuilders
from .inspection import attributes_of, find_in_classes, module_name_of
from .instances import PROTOCOL, default_reduction
from .reductions import Call, Reduction, Step, in_steps

_MAX_COPY = 32 * 2**20  # A larger array stays in the memory that it was read into, which is then its `base`.
_SOLE_HOLDER = 3  # A view, a local name and `getrefcount` refer to it.


def reduce_array(array: Any, folders: Collection[str]) -> Reduction:
    numpy, kind = sys.modules["numpy"], type(array)
    for name in ("__reduce_ex__", "__reduce__"):
        if not getattr(find_in_classes(kind, name), "__module__", "numpy").startswith("numpy"):
            return None
    plain = numpy.ndarray.view(array, numpy.ndarray) if kind is not numpy.ndarray else array
    owner, is_wasteful = _find_owner(array, numpy)
    steps: list[Step] = [(rebuilders.set_attributes, attributes_of(array))] if attributes_of(array) else []
    if not plain.flags.writeable:
        steps.append((rebuilders.set_writeable, False))
    offset: int | None
    if plain.dtype.kind == "U" and _has_path(plain.tobytes(), folders, "utf-32-le"):
        return _as_class(array, rebuilders.text_array, (plain.tolist(), plain.dtype), steps)
    if owner is not array and not is_wasteful and _can_share(plain, owner, numpy):
        start = owner if isinstance(owner, numpy.ndarray) else numpy.frombuffer(owner, "u1")
        memory, offset = owner, _address(plain) - _address(start)
    elif plain.dtype.hasobject or not plain.nbytes:
        create, arguments, state = plain.__reduce__()
        return _as_class(array, create, arguments, [(rebuilders.set_state, state), *steps])
    else:
        plain = plain if _is_dense(plain) else plain.copy("K")
        raw = plain.ravel("K").view("u1")
        is_copied = plain.nbytes <= _MAX_COPY or not raw.flags.writeable
        memory, offset = pickle.PickleBuffer(raw), None if is_copied else 0
    return in_steps(array, rebuilders.array, (kind, plain.shape, plain.dtype, plain.strides, memory, offset), steps)


def reduce_row(row: Any, folders: Collection[str]) -> Reduction:
    """A row of a structured array is a view of it, unlike any other scalar."""
    return None if row.base is None else (operator.getitem, (sys.modules["numpy"].asarray(row), ()))


def _as_class(array: Any, create: Any, arguments: Any, steps: list[Step]) -> Reduction:
    if module_name_of(type(array)) == "numpy" and type(array).__name__ == "ndarray":
        return in_steps(array, create, arguments, steps)
    plain = Call(create, *arguments)
    if steps and steps[0][0] is rebuilders.set_state:
        plain = Call(rebuilders.set_state, plain, steps.pop(0)[1])
    return in_steps(array, rebuilders.array_as, (type(array), plain), steps)


def _find_owner(array: Any, numpy: Any) -> tuple[Any, bool]:
    """What holds its memory, and whether that is larger and is kept for this array alone."""
    owner, base, is_only_ours = array, array.base, True
    while base is not None:
        if isinstance(base, mmap.mmap):
            raise pickle.PicklingError("it is mapped to a file or to shared memory")
        if base is not array.base or sys.getrefcount(base) > _SOLE_HOLDER:
            is_only_ours = False
        if isinstance(base, numpy.ndarray | bytearray) or module_name_of(type(base)) == "array":
            owner = base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return owner, is_only_ours and isinstance(owner, numpy.ndarray) and owner.nbytes >= array.nbytes


def _can_share(view: Any, owner: Any, numpy: Any) -> bool:
    if not isinstance(owner, numpy.ndarray):
        return bool(view.nbytes)
    if view.dtype.hasobject or owner.dtype.hasobject:  # These are not saved as their memory, but item by item.
        return bool(view.nbytes and view.dtype == owner.dtype and view.dtype.kind in "OT" and owner.flags.forc)
    return bool(view.nbytes) and _is_dense(owner)


def _is_dense(array: Any) -> bool:
    """Whether it fills its memory from the start, with its axes in any order."""
    expected = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def reduce_block_manager(manager: Any, folders: Collection[str]) -> Reduction:
    """Two pandas tables may share memory until one is written to, which they must go on knowing."""
    create, arguments, *state = manager.__reduce_ex__(PROTOCOL)
    steps: list[Step] = [(rebuilders.set_state, each) for each in state[:1] if each is not None]
    blocks = enumerate(manager.blocks)
    if shared := [index for index, block in blocks if hasattr(block, "refs") and block.refs.has_reference()]:
        steps.append((rebuilders.mark_blocks_shared, shared))
    return in_steps(manager, create, arguments, steps)


def reduce_arrow_texts(array: Any, folders: Collection[str]) -> Reduction:
    texts = array.buffers()[2]
    if texts is not None and _has_path(texts, folders):
        return sys.modules["pyarrow"].array, (array.to_pylist(), array.type)
    return None


def reduce_polars_table(table: Any, folders: Collection[str]) -> Reduction:
    texts = [column for column in table.get_columns() if column.dtype == sys.modules["polars"].String]
    paths = {each.name: each.to_list() for each in texts if folders and each.str.contains_any(list(folders)).any()}
    create, arguments, state, *_ = default_reduction(table)
    return in_steps(table, create, arguments, [(rebuilders.set_state, state), (rebuilders.set_columns, paths)])


def _has_path(memory: Any, folders: Collection[str], encoding: str = "utf-8") -> bool:
    pattern = b"|".join(re.escape(folder.encode(encoding, "surrogatepass")) for folder in folders)
    return bool(folders and re.search(pattern, memory))
