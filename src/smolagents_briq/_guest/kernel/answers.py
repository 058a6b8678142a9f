"""`final_answer`: recorded when it is called, so no exception can forge it and no handler can undo it."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from ..._wire.parsing import Malformed
from ..._wire.values.decoder import Decoder
from ..._wire.values.encoder import Encoder
from ..._wire.values.format import Allowance, Unsendable


class Answered(BaseException):
    """Unwinds the action after its answer."""


class Answers:
    def __init__(self) -> None:
        self.allowance = Allowance()
        self.recorded: bytes | None = None
        vars(builtins)["__answered__"] = Answered

    def wrap(self, tool: Callable[..., Any]) -> Callable[..., NoReturn]:
        @functools.wraps(tool, updated=())
        def final_answer(*args: Any, **kwargs: Any) -> NoReturn:
            if self.recorded is None:
                self.recorded = encode_for_host(tool(*args, **kwargs), "The final answer", self.allowance)
            raise Answered

        return final_answer


def encode_for_host(value: object, name: str, allowance: Allowance) -> bytes:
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
            handler = ast.ExceptHandler(ast.Name("__answered__", ast.Load()), None, [ast.Raise()])
            node.handlers.insert(0, ast.fix_missing_locations(ast.copy_location(handler, node.handlers[0])))


def _catches_everything(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or "BaseException" in ast.unparse(handler.type)
