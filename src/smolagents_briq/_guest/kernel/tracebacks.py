"""Tracebacks without our frames: whole, as CPython prints them, and in the few lines that a model needs."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

from ..._wire.text import clip, printable

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_ACTION_FILE = re.compile(r'[^"]*/actions/action_(\d+)\.py')
_ACTION_IN_TEXT = re.compile(f'File "{_ACTION_FILE.pattern}"')
_OUR_MODULE = re.compile(r"\b(_tool_[0-9a-f]{32}|_briq(\.[a-z_]+)+)\.(?=\w)")  # before the name of a class
_MODULE_OF_CLASS = re.compile(r"\A[\w.<>]+\.(?=\w+(:|$))")
_FRAME_IN_TEXT = re.compile(r'File "([^"]+)", line (\d+), in (.+)\n(?:    (.*)\n)?')
_FIRST_FRAMES, _LAST_FRAMES = 3, 5
_SOURCE_CHARS = 200
_GROUP_MEMBERS = 5


class Traceback(NamedTuple):
    """An error in words, for the model and for the developer."""

    summary: str
    whole: str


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


def describe(error: BaseException, work: str) -> Traceback:
    """Files in the working folder `work` count as the code's own."""
    try:
        report = traceback.TracebackException.from_exception(error)
        parts = [report]
        for part in parts:
            part.stack[:] = _own_frames(part.stack)
            linked = [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())]
            parts += [other for other in linked if other is not None]
        return Traceback(_tidy(_summarize(report, work + os.sep)), _tidy("".join(report.format())))
    except BaseException:  # an exception can be made to resist being described
        name = printable(type(error).__name__)
        return Traceback(name, name)


def _tidy(text: str) -> str:
    return printable(_OUR_MODULE.sub("", _ACTION_IN_TEXT.sub(r'File "<action \1>"', text)).rstrip())


def _summarize(report: traceback.TracebackException, work: str) -> str:
    """The code's own frames, the last frame if that is a library's, and the message."""
    stack, lines = list(report.stack), []
    earlier = report.__cause__ or (None if report.__suppress_context__ else report.__context__)
    if earlier and earlier.stack and _is_own(earlier.stack[0].filename, work):
        lines.append(f"While handling {_message(earlier)}")
    elif earlier and "RemoteTraceback" in (text := _message(earlier)):  # A process pool sends its frames as text.
        stack += [
            traceback.FrameSummary(filename, int(number), name, line=source)
            for filename, number, name, source in _FRAME_IN_TEXT.findall(text)
        ]
    frames = [_own_frame(frame, stack[0].filename, work) for frame in stack if _is_own(frame.filename, work)]
    lines += _without_repeats(frames)
    last = stack[-1] if stack else None
    if last and not _is_own(last.filename, work) and not last.filename.startswith("<frozen importlib"):
        function = last.name.rpartition(".")[2]  # Cython repeats the module in it.
        lines.append(f"{_library_path(last.filename)}, line {last.lineno}, in {function}")
    lines.append(_message(report))
    for member in (getattr(report, "exceptions", None) or ())[:_GROUP_MEMBERS]:
        lines += [f"| {line}" for line in _summarize(member, work).splitlines()]
    return "\n".join(lines)


def _message(report: traceback.TracebackException) -> str:
    return _MODULE_OF_CLASS.sub("", "".join(report.format_exception_only()).strip())


def _own_frame(frame: traceback.FrameSummary, running: str, work: str) -> str:
    """The action that is running goes without saying."""
    place = [f"line {frame.lineno}"]
    if not (action := _ACTION_FILE.fullmatch(frame.filename)):
        place.insert(0, frame.filename.removeprefix(work))
    elif frame.filename != running:
        place.insert(0, f"<action {action[1]}>")
    if frame.name != "<module>":
        place.append(f"in {frame.name}")
    source = clip((frame.line or "").strip(), _SOURCE_CHARS).replace("\n", " ")
    return ", ".join(place) + (f": {source}" if source else "")


def _without_repeats(frames: list[str]) -> list[str]:
    counts = [(frame, len(list(repeats))) for frame, repeats in itertools.groupby(frames)]
    lines = [frame if count == 1 else f"{frame} [{count} times]" for frame, count in counts]
    if (skipped := len(lines) - _FIRST_FRAMES - _LAST_FRAMES) > 1:
        lines[_FIRST_FRAMES:-_LAST_FRAMES] = [f"[{skipped} more frames]"]
    return lines


def _library_path(filename: str) -> str:
    """The path from the folder that the module was imported from."""
    folders = [entry + os.sep for entry in sys.path if isinstance(entry, str) and entry]
    return min((filename.removeprefix(folder) for folder in folders), key=len, default=filename)


def _is_own(filename: str, work: str) -> bool:
    return _is_users(filename) or (filename.startswith(work) and "-packages" + os.sep not in filename)


def _own_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    ours = [frame.filename.startswith(_PACKAGE) for frame in stack]
    if not (ours and ours[0]):
        return [frame for frame, hidden in zip(stack, ours, strict=True) if not hidden]
    # Our machinery called the action, at times through asyncio, `ast` or IPython's printer.
    first = next((n for n, frame in enumerate(stack) if _is_users(frame.filename)), len(stack))
    return [frame for frame, hidden in zip(stack[first:], ours[first:], strict=True) if not hidden]


def _is_users(filename: str) -> bool:
    return filename.startswith("<tool") or bool(_ACTION_FILE.fullmatch(filename))
