"""Writing a series of pickles that share their objects, without the records that cannot be pickled.

a dict                    the surroundings
(module, name, value)     a variable of `__main__` or of one of the project's modules
(None, name, function)    a change, to be made by calling the function once all variables are loaded
a list                    a part of the next record, which is too deep to be written in one
a dict                    what was skipped, and whether the code's own hooks have a part in the load
"""

from __future__ import annotations

import gc
import io
import math
import pickle
import re
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import IO, Any

from .failures import Holders, describe
from .inspection import ATOMS, CONTAINERS, find_in_classes, members_of, reach
from .instances import default_reduction
from .pickler import CarefulPickler, Context, Pickler

Record = tuple[str | None, str, Any]
_NEAR, _FAR = 500, 50_000  # how many objects are searched for the parts of a library's object
_NAN = pickle.BINFLOAT + struct.pack(">d", math.nan)
_HAS_SECRET = "it holds a value of secret_env"


class NoRoom(BaseException):
    """The limit is reached, or the disk is full. It is no `Exception`, since it must not cost just one variable."""


def label_of(record: Record) -> str:
    module, name, _ = record
    return name if module in (None, "__main__") else f"{module}.{name}"


class Sink:
    """What a pickler writes to. It counts the bytes, refuses secrets, and passes the rest on to a file."""

    def __init__(self, file: IO[bytes] | None, limit: float, secrets: Collection[str]) -> None:
        self.file = file
        self.has_nan = False
        self._left = limit
        self._secrets = [re.compile(re.escape(each.encode("utf-8", "surrogatepass"))) for each in secrets]

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if any(secret.search(view) for secret in self._secrets):
            raise pickle.PicklingError(_HAS_SECRET)
        self.has_nan = self.has_nan or (type(data) is bytes and _NAN in data)
        self._left -= len(view)
        if self._left < 0:
            raise NoRoom(OverflowError())
        if self.file:
            try:
                self.file.write(view)
            except OSError as error:
                raise NoRoom(error) from None


class Writer:
    """Tries until an attempt has no failure, since a failure spoils the pickler's memory of what it has written.

    Each attempt learns from all of its failures, so their number does not grow with that of the variables.
    """

    def __init__(
        self, header: dict[str, Any], records: list[Record], context: Context, limit: int, secrets: list[str]
    ) -> None:
        self.skipped: dict[str, str] = {}
        self.on_record: Callable[[str], object] = lambda label: None
        self._header, self._records, self._context = header, records, context
        self._limit, self._secrets = limit, secrets
        containers = list(context.modules.containers())
        self._is_careful = bool(context.nans) or not context.variables.isdisjoint(map(id, containers))
        self._containers = [each for each in containers if not context.modules.is_list_of_names(each)]
        self._deep: set[str] = set()
        self._detached: dict[str, str] = {}

    @property
    def report(self) -> dict[str, str]:
        """By name, what will not come back as it is, and why."""
        return self._detached | self.skipped

    def write(self, file: IO[bytes]) -> None:
        """Raises `OverflowError`, with what took it over the limit, and `OSError`."""
        has_failed = False
        self._detached = self._find_detached()
        while (failures := self._attempt(file)) != {}:
            if failures:
                self.skipped |= failures
                if has_failed:
                    self.skipped |= self._trace_failures()
                has_failed = True

    def _attempt(self, file: IO[bytes]) -> dict[str, str] | None:
        """Return the records that failed, or None if they have to be tried in another way."""
        file.seek(0)
        file.truncate()
        sink = Sink(file, self._limit, self._secrets)
        pickler = (CarefulPickler if self._is_careful else Pickler)(sink, self._context)
        counts, deep_count = self._count_references(), len(self._deep)
        failures: dict[str, str] = {}
        culprit = "the list of variables"
        try:
            pickler.dump(self._header)
            for record in self._wanted(pickler):
                culprit = f"the variable {label_of(record)}" if record[0] else record[1]
                if reason := self._dump(pickler, record):
                    failures.setdefault(label_of(record), reason)
                    sink.file = None
            pickler.dump({"skipped": self.report, "has_hooks": self._context.has_hooks})
        except NoRoom as error:
            (cause,) = error.args
            if not self._must_be_careful(counts, sink):
                raise OverflowError(culprit) if isinstance(cause, OverflowError) else cause from None
            return None
        return None if self._must_be_careful(counts, sink) or len(self._deep) > deep_count else failures

    def _wanted(self, pickler: Pickler) -> Iterator[Record]:
        yield from (record for record in self._records if label_of(record) not in self.skipped)
        yield from ((None, name, change) for name, change in pickler.changes if name not in self.skipped)

    def _dump(self, pickler: Pickler, record: Record) -> str | None:
        label = label_of(record)
        self.on_record(label)
        try:
            pickler.waiting = [] if label in self._deep else None
            if pickler.waiting is not None:
                pickler.dump([record[2]])
                for step in pickler.waiting:  # It grows meanwhile.
                    pickler.dump([step])
            pickler.dump(tuple(iter(record)))
        except (Exception, SystemExit) as error:
            if isinstance(error, RecursionError):
                self._deep.add(label)
            return describe(error)
        return None

    def _count_references(self) -> list[int]:
        return [] if self._is_careful else list(map(sys.getrefcount, self._containers))

    def _must_be_careful(self, counts: list[int], sink: Sink) -> bool:
        """Whether it has copied what a module holds.

        A pickler keeps a reference to all that it has written, so a count shows that. It keeps none to a float.
        """
        if self._is_careful or not (sink.has_nan or any(map(int.__gt__, self._count_references(), counts))):
            return False
        self._is_careful = True
        return True

    def _trace_failures(self) -> dict[str, str]:
        """Find the records that hold a part of one that has failed, which a pickler takes to be written."""
        pickler, holders = CarefulPickler(Sink(None, 0, ()), self._context), Holders()
        roots = [[record[2]] for record in self._records]
        for record in self._records:
            if label_of(record) in self.skipped:
                holders.mark_broken(record[2], self.skipped[label_of(record)])
        pending: list[Any] = list(roots)
        for value in pending:
            try:
                members = self._members(pickler, value)
                texts = [member for member in members if type(member) is str] if self._secrets else []
                if any(secret in text for secret in self._secrets for text in texts):
                    raise pickle.PicklingError(_HAS_SECRET)
                pending += holders.add(value, members)
            except (Exception, SystemExit) as error:
                holders.mark_broken(value, describe(error))
        reasons = holders.reasons()
        pairs = zip(self._records, roots, strict=True)
        return {label_of(record): reasons[id(root)] for record, root in pairs if id(root) in reasons} | self.skipped

    def _find_detached(self) -> dict[str, str]:
        """Name each variable that is a part of another, which its library rebuilds from a copy of that part."""
        pickler, detached = CarefulPickler(Sink(None, 0, ()), self._context), {}
        variables = {id(each[2]): each for each in self._records if each[0] and _is_mutable(each[2], self._context)}
        for record in variables.values():
            self.on_record(label_of(record))
            with suppress(Exception):  # Whatever is wrong with it shows when it is written.
                if label_of(record) in detached or not pickler.is_librarys(record[2]):
                    continue
                near = reach([record[2]], lambda each: _held_by(each, self._context), _NEAR)
                if parts := [key for key in near if key in variables and key != id(record[2])]:
                    saved = reach([record[2]], lambda each: self._members(pickler, each), _FAR)
                    for key in parts if len(saved) < _FAR else ():
                        if key not in saved:
                            reason = f"it comes back as a copy, which is no longer a part of {label_of(record)}"
                            detached[label_of(variables[key])] = reason
        return detached

    def _members(self, pickler: CarefulPickler, value: Any) -> list[Any]:
        """The objects that pickle would write for this one."""
        if pickler.persistent_id(value) or type(value) in (bytearray, pickle.PickleBuffer):
            return []
        if type(value) in CONTAINERS:
            return members_of(value)
        reduction = pickler.reducer_override(value)
        if reduction is NotImplemented and not (issubclass(type(value), (type, FunctionType)) or callable(value)):
            reduction = default_reduction(value)
        if type(reduction) is not tuple:
            return []
        return [list(part) if index in (3, 4) and part else part for index, part in enumerate(reduction)]


def _is_mutable(value: object, context: Context) -> bool:
    if issubclass(type(value), (type, ModuleType, FunctionType, io.IOBase)) or id(value) in context.modules.held:
        return False
    return type(value) not in ATOMS and find_in_classes(type(value), "__hash__") in (None, object.__hash__)


def _held_by(value: Any, context: Context) -> list[Any]:
    is_large = type(value) in CONTAINERS and len(value) > _NEAR
    return gc.get_referents(value) if not is_large and (type(value) is tuple or _is_mutable(value, context)) else []
