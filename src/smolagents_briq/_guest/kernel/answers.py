"""`final_answer`: recorded when it is called, so no exception can forge it and no handler can undo it."""

from __future__ import annotations

import ast
import builtins
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..._wire.parsing import Malformed
from ..._wire.values.decoder import Decoder
from ..._wire.values.encoder import Encoder
from ..._wire.values.format import Allowance, Unsendable
from . import background
from .import_hooks import own_imports

# A function may be sent to a worker process, where this finds nothing and so catches nothing.
_FIND_ANSWERED = "__import__('builtins').__dict__.get('__answered__', ())"


class Answered(BaseException):
    """Unwinds the action after its answer."""


class Answers:
    """Records the first answer that the running action, or a thread, job or task of its own, gives."""

    def __init__(self) -> None:
        self.allowance = Allowance()
        self.recorded: bytes | None = None
        self.recorded_at = 0.0
        self._work: background.Work | None = None
        self._report_thread_error = threading.excepthook
        sys.modules["threading"].excepthook = self._on_thread_error  # type: ignore[attr-defined]
        vars(builtins)["__answered__"] = (Answered,)

    def open_for(self, work: background.Work) -> None:
        self._work, self.recorded = work, None

    def close(self) -> bytes | None:
        self._work = None
        return self.recorded

    def wrap(self, tool: Callable[..., Any]) -> Callable[..., NoReturn]:
        @functools.wraps(tool, updated=())
        def final_answer(*args: Any, **kwargs: Any) -> NoReturn:
            self._check_caller()
            if self.recorded is None:
                answer = encode_for_host(tool(*args, **kwargs), "The final answer", self.allowance)
                self._check_caller()  # again, since a custom tool may have outlasted the action
                if self.recorded is None:
                    self.recorded, self.recorded_at = answer, time.monotonic()
            raise Answered

        return final_answer

    def _check_caller(self) -> None:
        if self._work is None or background.current() is not self._work:
            raise RuntimeError(
                "final_answer was ignored: it was called by a thread or task that an earlier action left behind."
            )

    def _on_thread_error(self, arguments: threading.ExceptHookArgs) -> None:
        if arguments.exc_type is not Answered:
            self._report_thread_error(arguments)


def encode_for_host(value: object, name: str, allowance: Allowance) -> bytes:
    with own_imports():
        data = Encoder(allowance).encode(value, name)
        try:
            Decoder(allowance).decode(data)  # what the host would take for an attack is a plain error here
        except Malformed as error:
            raise Unsendable(f"{name} cannot leave the sandbox: {error}. Use simpler data.") from None
    return data


def let_answers_through(tree: ast.AST) -> None:
    """Keep `except:` from running on after an answer, as LocalPythonExecutor does."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(map(_catches_everything, node.handlers)):
            handler = ast.ExceptHandler(ast.parse(_FIND_ANSWERED, mode="eval").body, None, [ast.Raise()])
            for part in ast.walk(handler):
                ast.copy_location(part, node.handlers[0])
            node.handlers.insert(0, handler)


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)
