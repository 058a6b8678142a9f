"""Running one action, and putting back what it must not leave changed."""

from __future__ import annotations

import ast
import asyncio
import importlib
import inspect
import os
import sys
from contextlib import suppress
from dataclasses import replace
from types import CodeType
from typing import Any, cast

from IPython.lib.pretty import pretty

from ..._wire.messages import STOP_GRACE, Reply
from ..._wire.text import TRACEBACK_CHARS, clip, printable
from ..._wire.values.format import TooLarge
from . import background, coroutines, tracebacks
from .answers import Answers, let_answers_through
from .import_hooks import own_imports
from .signals import Hooks, interruptible
from .sources import Sources
from .spare import is_kernel
from .streams import Streams

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class Actions:
    """Runs each action as CPython would run a script, but in the namespace that the earlier ones have left."""

    def __init__(self, shell: Any, answers: Answers, sources: Sources, work: str) -> None:
        self._shell = shell
        self._answers = answers
        self._sources = sources
        self._work = work
        self._loop = asyncio.new_event_loop()  # one for all actions, so what is bound to it stays usable
        self._streams = Streams()
        self.hooks = Hooks()

    def run(self, source: str) -> Reply:
        """If the action was interrupted and has left work running, the reply asks for the kernel to be killed."""
        self._prepare(source)
        earlier_tasks = asyncio.all_tasks(self._loop)
        work = background.begin()
        self._answers.open_for(work)
        reply, was_interrupted = self._attempt(source)
        if (answer := self._answers.close()) is not None:
            reply = Reply("final", answered_at=self._answers.recorded_at, body=answer)
        tasks_ended = True
        if was_interrupted or reply.status != "ok":  # or its tasks would resume in a later action
            tasks_ended = self._cancel_tasks(but=earlier_tasks)
        self._streams.restore()
        if was_interrupted and not (tasks_ended and work.ends_within(STOP_GRACE / 4)):
            return replace(reply, kernel_lost=True)
        return reply

    def close_loop(self) -> None:
        """Forks must not share an event loop. The next action gets a new one."""
        self._loop.close()

    def _prepare(self, source: str) -> None:
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        if "import" in source:
            importlib.invalidate_caches()  # for what was installed or uploaded since
        self._shell.user_ns.pop("__warningregistry__", None)  # it goes by line numbers, which start again

    def _attempt(self, source: str) -> tuple[Reply, bool]:
        """Return how the code ended, and whether it was interrupted."""
        recursion_limit = sys.getrecursionlimit()
        with interruptible() as interrupts:
            try:
                try:
                    self.hooks.resume()
                    value = self._evaluate(source)
                    reply = Reply("ok", result=None if value is None else printable(pretty(value)))
                finally:
                    interrupts.is_open = False
                    sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
                    self.hooks.suspend()
            except BaseException as error:
                if not is_kernel():
                    self._end_fork(error)
                reply = _reply_to(error, self._work)
        if not is_kernel():
            self._end_fork(SystemExit())
        return reply, interrupts.arrived or reply.name == "KeyboardInterrupt"

    def _end_fork(self, error: BaseException) -> None:
        """End a process that the action forked, and that has run on to the action's end, as a script's would."""
        status = 1
        with suppress(Exception):
            if not isinstance(error, SystemExit):
                print(tracebacks.describe(error, self._work).whole, file=sys.stderr)
            elif isinstance(error.code, int | None):
                status = error.code or 0
            else:
                print(error.code, file=sys.stderr)
        os._exit(status)

    def _evaluate(self, source: str) -> object:
        filename = self._sources.next_filename()
        source, tree = self._read(source, filename)
        if "except" in source:
            let_answers_through(tree)
        statements = list(tree.body)
        last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
        codes = [compile(ast.Module(statements, []), filename, "exec", _FLAGS, dont_inherit=True)]
        if isinstance(last, ast.Expr):
            codes.append(compile(ast.Expression(last.value), filename, "eval", _FLAGS, dont_inherit=True))
        with self._sources.as_script(source, tree, codes, filename):
            if any(map(_awaits, codes)):
                return coroutines.run_top_level(self._loop, self._evaluate_async(codes))
            value = None
            for code in codes:
                value = eval(code, self._shell.user_ns)
            return value

    async def _evaluate_async(self, codes: list[CodeType]) -> object:
        for code in codes:
            value = eval(code, self._shell.user_ns)
            if _awaits(code):
                value = await value
        return value

    def _read(self, source: str, filename: str) -> tuple[str, ast.Module]:
        try:
            return source, _parse(source, filename)
        except SyntaxError:
            with suppress(Exception), own_imports():  # IPython's `!command` and `%magic`, where it is not Python
                transformed = self._shell.transform_cell(source)
                return transformed, _parse(transformed, filename)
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


def _parse(source: str, filename: str) -> ast.Module:
    """Do as `ast.parse` does, with our own `compile`."""
    return cast(ast.Module, compile(source, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True))


def _reply_to(error: BaseException, work: str) -> Reply:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None) and not error.code:
        return Reply("ok")
    with own_imports():
        summary, whole = tracebacks.describe(error, work)
    reply = Reply("error", result=summary, body=clip(whole, TRACEBACK_CHARS).encode())
    if isinstance(error, TooLarge):
        return replace(reply, failure="output_limit", name="OutputLimitError")
    return replace(reply, name=printable(type(error).__name__)[:200])


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)
