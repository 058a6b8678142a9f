"""`CommandBackend`, and the checks of its arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ..._limits import Limits
from ..conditions import Conditions
from ..variables import check_variables
from .sandbox import CommandSandbox


class CommandBackend:
    """Describes sandboxes behind a command. It holds none, so one can serve any number of executors.

    `command` is a list of words that runs what follows it somewhere else, with standard input and output attached,
    such as `["ssh", "worker"]`. It isolates only as much as that place does. `python` is the interpreter there
    (3.10 or later). `env` and `secret_env` are added to the environment there, and neither travels in argv.

    Raises `TypeError` or `ValueError` for a bad argument.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        python: str | os.PathLike[str] = "python3",
        env: Mapping[str, str] | None = None,
        secret_env: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(command, str | bytes) or not isinstance(command, Sequence):
            raise TypeError(
                f"command must be a list of words, such as ['ssh', 'worker'], not a {type(command).__name__}"
            )
        self._command = [_check_word("Each word of command", word) for word in command]
        if not (self._command and self._command[0]):
            raise ValueError("command must start with a program. To run on this machine, use LocalBackend.")
        self._python = _check_word("python", python)
        if not self._python:
            raise ValueError("python must be the name or the path of an interpreter, such as 'python3'")
        self._env, self._secret_env = check_variables(env, secret_env)

    def __repr__(self) -> str:
        return f"CommandBackend({self._command!r}, python={self._python!r})"

    def _conditions(self) -> Conditions:
        return Conditions(network="unknown", secrets=dict.fromkeys(self._secret_env, ()))

    def _new_sandbox(self, limits: Limits) -> CommandSandbox:
        return CommandSandbox(self._command, self._python, self._env, self._secret_env)


def _check_word(name: str, word: object) -> str:
    text = os.fspath(word) if isinstance(word, os.PathLike) else word
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str or a path, not a {type(text).__name__}")
    if "\0" in text:
        raise ValueError(f"{name} must be free of NUL characters")
    return text
