"""An unpickler that goes on after a failure, so that one object costs only the variables that hold it."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any, ClassVar

from . import rebuilders
from .failures import Holders, describe

_PythonUnpickler: Any = pickle._Unpickler
# These turn their operands into a new object.
_CALLS = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")
_CONSTRUCTORS = (*_CALLS, "STACK_GLOBAL", "FROZENSET", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
# These put their operands into the object that is below them.
_MUTATORS = ("BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")


class Missing:
    """Takes the place of an object that could not be made."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __setstate__(self, state: object) -> None:
        """The state was meant for the real object."""


def _guard(opcode: pickletools.OpcodeInfo) -> Callable[[Salvager], None]:
    perform = _PythonUnpickler.dispatch[ord(opcode.code)]
    is_marked, count = pickletools.markobject in opcode.stack_before, len(opcode.stack_before)

    def step(salvager: Salvager) -> None:
        operands = list(salvager.stack) if is_marked else salvager.stack[-count:]
        height = len(salvager.metastack[-1]) if is_marked else len(salvager.stack) - count
        try:
            if opcode.name in _CALLS:
                for argument in (operands[0], *(operands[1] if type(operands[1]) is tuple else operands[1:2])):
                    if type(argument) is Missing:
                        raise pickle.UnpicklingError(argument.reason)
            perform(salvager)
        except (Exception, SystemExit) as error:
            reason = salvager.explain(error)
            if opcode.name in _CONSTRUCTORS:
                salvager.stack[height:] = [Missing(reason)]
            salvager.holders.mark_broken(salvager.stack[-1], reason)
        salvager.holders.add(salvager.stack[-1], operands)
        salvager.latest_call = operands if opcode.name == "REDUCE" else None
        if opcode.name == "REDUCE" and any(operands[0] is setter for setter in rebuilders.SETTERS):
            _blame_target(salvager)

    return step


def _blame_target(salvager: Salvager) -> None:
    """The latest call was `setter(object, state)`, so what is wrong with it is wrong with that object."""
    match salvager.latest_call:
        case [_, (target, state)]:
            salvager.holders.add(target, [state, salvager.stack[-1]])


def _pop(salvager: Salvager) -> None:
    _blame_target(salvager)
    salvager.latest_call = None
    _PythonUnpickler.dispatch[pickle.POP[0]](salvager)


class Salvager(_PythonUnpickler):  # type: ignore[misc]
    """It is written in Python, and so it takes over only from the first record that fails."""

    dispatch: ClassVar[dict[int, Any]] = {
        **_PythonUnpickler.dispatch,
        **{ord(each.code): _guard(each) for each in pickletools.opcodes if each.name in _CONSTRUCTORS + _MUTATORS},
        pickle.POP[0]: _pop,
    }

    def __init__(self, file: IO[bytes], memo: dict[int, Any], find_class: Callable[[str, str], Any]) -> None:
        super().__init__(file)
        self.memo, self.find_class = memo, find_class
        self.holders = Holders()
        self.latest_call: list[Any] | None = None
        self._latest_reason = ""

    def persistent_load(self, reference: Any) -> Any:
        return reference

    def explain(self, error: BaseException) -> str:
        """An error that speaks of our placeholder only follows from an earlier one, which is the reason."""
        if Missing.__name__ not in (text := describe(error)):
            self._latest_reason = text
        return self._latest_reason or text
