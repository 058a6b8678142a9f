"""Reading variables back. One that cannot be rebuilt costs only the variables that hold it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, ClassVar

from .. import cpython
from .pickler import Pickler
from .saving import Sink, describe, find_failures

# By opcode, how many items of the stack it turns into a new object.
_CONSTRUCTORS = {
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.STACK_GLOBAL: 2,
    pickle.FROZENSET: 0,
}
# These take their operands off the stack, and then change the object that is on top.
_MUTATORS = (pickle.BUILD, pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS)


def load(
    file: IO[bytes], namespace: dict[str, Any], keep: Collection[str], on_surroundings: Callable[[Any], None]
) -> dict[str, str]:
    """Bind each variable, except those named in `keep`. Return why each missing one was not saved or loaded."""
    unpickler = pickle.Unpickler(file)
    on_surroundings(unpickler.load())
    try:
        return _bind_all(unpickler, namespace, keep)[1]
    except (Exception, SystemExit):
        file.seek(0)
    salvager = Salvager(file)
    salvager.load()
    variables, skipped = _bind_all(salvager, namespace, keep)
    failures = find_failures(variables, Inspector(salvager.broken), lambda: Inspector(salvager.broken))
    for name in failures:
        namespace.pop(name, None)
    return skipped | failures


def _bind_all(
    unpickler: Any, namespace: dict[str, Any], keep: Collection[str]
) -> tuple[dict[str, object], dict[str, str]]:
    variables = {}
    while isinstance(record := unpickler.load(), tuple):
        name, value = record
        if name not in keep:
            namespace[name] = variables[name] = value
    return variables, {name: reason for name, reason in record.items() if name not in keep}


class Missing:
    """Takes the place of an object that could not be made."""

    def __init__(self, reason: str, operands: list[Any]) -> None:
        self.reason = reason
        self.operands = operands

    def __setstate__(self, state: object) -> None:
        """The state was meant for the real object."""


def _guard_constructor(opcode: bytes, count: int) -> Callable[[Salvager], None]:
    def step(salvager: Salvager) -> None:
        operands = salvager.stack[-count:] if count else []
        height = len(salvager.stack) - count if count else len(salvager.metastack[-1])
        arguments = [item for operand in operands for item in (operand if type(operand) is tuple else [operand])]
        try:
            for argument in arguments:
                if type(argument) is Missing:
                    raise pickle.UnpicklingError(argument.reason)
            cpython.PythonUnpickler.dispatch[opcode[0]](salvager)
        except (Exception, SystemExit) as error:
            salvager.stack[height:] = [Missing(salvager.explain(error), operands)]

    return step


def _guard_mutator(opcode: bytes) -> Callable[[Salvager], None]:
    def step(salvager: Salvager) -> None:
        try:
            cpython.PythonUnpickler.dispatch[opcode[0]](salvager)
        except (Exception, SystemExit) as error:
            salvager.mark_broken(salvager.stack[-1], salvager.explain(error))

    return step


def _guard_pop(salvager: Salvager) -> None:
    """An object's state may be set by a call of `setter(object, state)`, whose result is then dropped."""
    for dropped in salvager.stack[-1:]:
        if type(dropped) is Missing and dropped.operands and type(arguments := dropped.operands[-1]) is tuple:
            for target in arguments[:1]:
                salvager.mark_broken(target, dropped.reason)
    cpython.PythonUnpickler.dispatch[pickle.POP[0]](salvager)


class Salvager(cpython.PythonUnpickler):  # type: ignore[misc]
    """An unpickler that goes on after a failure. It is written in Python, and so it is only the second attempt."""

    dispatch: ClassVar[dict[int, Any]] = {
        **getattr(cpython.PythonUnpickler, "dispatch", {}),
        **{opcode[0]: _guard_constructor(opcode, count) for opcode, count in _CONSTRUCTORS.items()},
        **{opcode[0]: _guard_mutator(opcode) for opcode in _MUTATORS},
        pickle.POP[0]: _guard_pop,
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._latest_reason = ""
        self.broken: dict[int, tuple[object, str]] = {}  # by id, each object that was left unfinished, and why

    def explain(self, error: BaseException) -> str:
        """An error that speaks of our placeholder only follows from an earlier one, which is the reason."""
        if f"'{Missing.__name__}'" not in (text := describe(error)):
            self._latest_reason = text
        return self._latest_reason or text

    def mark_broken(self, value: object, reason: str) -> None:
        self.broken[id(value)] = (value, reason)


class Inspector(Pickler):
    """Goes through all that a variable holds, as pickling does, and fails at what is missing or broken."""

    def __init__(self, broken: dict[int, tuple[object, str]]) -> None:
        super().__init__(Sink(None), {}, Path("/"))
        self._broken = broken

    def persistent_id(self, value: object) -> None:
        if type(value) is Missing:
            raise pickle.PicklingError(value.reason)
        if id(value) in self._broken:
            raise pickle.PicklingError(self._broken[id(value)][1])
