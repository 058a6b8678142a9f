"""Tracebacks as CPython prints them, with the action's source and without our frames."""

from __future__ import annotations

import linecache
import os
import re
import traceback
import weakref
from collections.abc import Iterable
from types import CodeType

from ..._wire.text import printable

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_ACTION_FILE = re.compile(r'[^"]*/actions/action_(\d+)\.py')
_ACTION_IN_TEXT = re.compile(f'File "{_ACTION_FILE.pattern}"')
_OUR_MODULE = re.compile(r"\b(_tool_[0-9a-f]{32}|_briq(\.[a-z_]+)+)\.(?=\w)")  # before the name of a class


class _Source:
    """Keeps a source in `linecache` for as long as it lives."""


def remember(source: str, filename: str, codes: Iterable[CodeType]) -> object:
    """Keep the source while any function from it lives, or the object returned."""
    # Not splitlines, which also splits where Python's line numbers do not.
    lines = [line + "\n" for line in source.replace("\r\n", "\n").split("\n")]
    linecache.cache[filename] = (len(source), None, lines, filename)
    keeper = _Source()
    weakref.finalize(keeper, linecache.cache.pop, filename, None)
    pending = list(codes)
    for code in pending:
        weakref.finalize(code, id, keeper)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return keeper


def describe(error: BaseException) -> str:
    try:
        report = traceback.TracebackException.from_exception(error)
        parts = [report]
        for part in parts:
            part.stack[:] = _own_frames(part.stack)
            linked = [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())]
            parts += [other for other in linked if other is not None]
        text = _ACTION_IN_TEXT.sub(r'File "<action \1>"', "".join(report.format()))
        return printable(_OUR_MODULE.sub("", text).rstrip())
    except BaseException:  # an exception can be made to resist being described
        return printable(type(error).__name__)


def _own_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    ours = [frame.filename.startswith(_PACKAGE) for frame in stack]
    if not (ours and ours[0]):
        return [frame for frame, hidden in zip(stack, ours, strict=True) if not hidden]
    # Our machinery called the action, at times through asyncio, `ast` or IPython's printer.
    first = next((n for n, frame in enumerate(stack) if _is_users(frame.filename)), len(stack))
    return [frame for frame, hidden in zip(stack[first:], ours[first:], strict=True) if not hidden]


def _is_users(filename: str) -> bool:
    return filename.startswith("<tool") or bool(_ACTION_FILE.fullmatch(filename))
