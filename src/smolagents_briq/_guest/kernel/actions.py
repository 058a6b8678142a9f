"""Running one action, and putting back what it must not leave changed."""

from __future__ import annotations

import ast
import asyncio
import importlib
import inspect
import os
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures.thread import _WorkItem
from contextlib import suppress
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from IPython.lib.pretty import pretty

from ..._wire.messages import STOP_GRACE, Reply
from ..._wire.parsing import printable
from ..._wire.values.format import TooLarge
from . import coroutines, tracebacks
from .answers import Answers, let_answers_through
from .interrupts import interruptible
from .streams import Streams

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class Actions:
    def __init__(self, shell: Any, answers: Answers) -> None:
        self._shell = shell
        self._answers = answers
        self._count = 0
        self._loop = asyncio.new_event_loop()  # one for all actions, so what is bound to it stays usable
        self._streams = Streams()
        _make_plain(shell)

    def run(self, source: str) -> Reply:
        self._count += 1
        self._answers.recorded = None
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        importlib.invalidate_caches()  # for what was installed or uploaded since
        pid, recursion_limit = os.getpid(), sys.getrecursionlimit()
        background, tasks = _background(), asyncio.all_tasks(self._loop)
        with interruptible() as interrupts:
            try:
                value = self._evaluate(source)
                reply = Reply("ok", result=None if value is None else printable(pretty(value)))
                interrupts.is_open = False
            except BaseException as error:
                interrupts.is_open = False
                sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
                if os.getpid() != pid:
                    os._exit(_exit_status(error))
                reply = Reply(
                    "error", name=printable(type(error).__name__)[:200], result=tracebacks.describe(error)
                )
                if isinstance(error, TooLarge):
                    reply = replace(reply, failure="output_limit", name="OutputLimitError")
        if os.getpid() != pid:  # a fork that ran on to the end of the action
            os._exit(0)
        sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
        was_interrupted = interrupts.arrived or reply.name == "KeyboardInterrupt"
        if self._answers.recorded is not None:
            reply = Reply("final", body=self._answers.recorded)
        tasks_ended = True
        if was_interrupted or reply.status != "ok":  # or its tasks would resume in a later action, and could answer
            tasks_ended = self._cancel_tasks(but=tasks)
        self._streams.restore()
        if was_interrupted and not (tasks_ended and _settles_to(background)):
            return replace(reply, kernel_lost=True)
        return reply

    def _evaluate(self, source: str) -> object:
        filename = f"<action {self._count}>"
        source, tree = self._parse(source, filename)
        let_answers_through(tree)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        codes = [compile(tree, filename, "exec", _FLAGS, dont_inherit=True)]
        if isinstance(last, ast.Expr):
            codes.append(compile(ast.Expression(last.value), filename, "eval", _FLAGS, dont_inherit=True))
        self._source = tracebacks.remember(source, filename, codes)
        if any(map(_awaits, codes)):
            return coroutines.run_top_level(self._loop, self._evaluate_async(codes))
        return [eval(code, self._shell.user_ns) for code in codes][-1]

    async def _evaluate_async(self, codes: list[CodeType]) -> object:
        for code in codes:
            value = eval(code, self._shell.user_ns)
            if _awaits(code):
                value = await value
        return value

    def _parse(self, source: str, filename: str) -> tuple[str, ast.Module]:
        try:
            return source, ast.parse(source, filename)
        except SyntaxError:
            with suppress(Exception):  # IPython's `!command` and `%magic`, only where it is not Python
                transformed = self._shell.transform_cell(source)
                return transformed, ast.parse(transformed, filename)
            raise

    def _cancel_tasks(self, but: set[asyncio.Task[Any]]) -> bool:
        """Whether all of them have ended."""
        started = asyncio.all_tasks(self._loop) - but
        if started and not self._loop.is_closed():
            for task in started:
                task.cancel()
            with suppress(SystemExit, KeyboardInterrupt):  # which asyncio lets out of a task
                self._loop.run_until_complete(asyncio.wait(started, timeout=STOP_GRACE / 4))
        return all(task.done() for task in started)


def _background() -> set[threading.Thread | FrameType]:
    """The threads, and the jobs that thread pools are running, since a pool's thread may be an old one."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    jobs = {frame for stack in stacks for frame, _ in stack if frame.f_code is _WorkItem.run.__code__}
    return {*threading.enumerate(), *jobs}


def _settles_to(earlier: set[threading.Thread | FrameType]) -> bool:
    deadline = time.monotonic() + STOP_GRACE / 4
    while not _background() <= earlier:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _exit_status(error: BaseException) -> int:
    return (error.code or 0) if isinstance(error, SystemExit) and isinstance(error.code, int | None) else 1


def _make_plain(shell: Any) -> None:
    """Take out of IPython what a script does not have, and what needs a notebook."""
    for name in ("exit", "quit", "open"):
        shell.user_ns.pop(name, None)
    shell.system = shell.system_raw
    shell.enable_matplotlib = lambda gui=None: (None, "agg")
    shell.display_formatter.active_types = ["text/plain"]
    shell.display_pub.publish = lambda data, *args, **kwargs: print(data.get("text/plain", ""))
    shell._showtraceback = lambda kind, error, lines: print(f"{kind.__name__}: {error}")
    # Python 3.12 says this at a fork, of threads that are the kernel's and not the code's.
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded")
    sys.breakpointhook = lambda *args, **kwargs: None
