"""Writing variables as a series of pickles that share their objects."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import IO

from ...._wire.text import printable

_REASON_CHARS = 200


class NoRoom(BaseException):
    """The limit is reached, or the disk is full. It is no `Exception`, since it must not cost just one variable."""


class Sink:
    """What a pickler writes to. It counts the bytes, refuses secrets, and passes the rest on to a file."""

    def __init__(self, file: IO[bytes] | None, limit: float = float("inf"), secrets: Iterable[str] = ()) -> None:
        self._file = file
        self._left = limit
        self._secrets = [re.compile(re.escape(each.encode("utf-8", "surrogatepass"))) for each in secrets]

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if any(secret.search(view) for secret in self._secrets):
            raise pickle.PicklingError("it holds a value of secret_env")
        self._left -= len(view)
        if self._left < 0:
            raise NoRoom(OverflowError())
        if self._file:
            try:
                self._file.write(view)
            except OSError as error:
                raise NoRoom(error) from None


def save(
    variables: Mapping[str, object],
    surroundings: object,
    file: IO[bytes],
    make_pickler: Callable[[IO[bytes] | None], pickle.Pickler],
) -> dict[str, str]:
    """Write `surroundings`, each `(name, value)`, and then why the others were skipped, which is also returned.

    A failure spoils the pickler's memory of what it has written. So the rest are only tried, and then all that
    can be saved is written again.
    """
    # Definitions go first, since loading an object may run its methods, and those may use them.
    names = sorted(variables, key=lambda name: _is_data(variables[name]))
    skipped: dict[str, str] = {}
    while True:
        pickler = make_pickler(file)
        pickler.dump(surroundings)
        wanted = {name: variables[name] for name in names if name not in skipped}
        failures = find_failures(wanted, pickler, lambda: make_pickler(None))
        if not failures:
            pickler.dump(skipped)
            return skipped
        skipped |= failures
        file.seek(0)
        file.truncate()


def find_failures(
    variables: Mapping[str, object], pickler: pickle.Pickler, make_another: Callable[[], pickle.Pickler]
) -> dict[str, str]:
    """Pickle each variable, and return the reason for each one that fails."""
    failures = {}
    for name, value in variables.items():
        try:
            pickler.dump((name, value))
        except (Exception, SystemExit) as error:
            failures[name] = describe(error)
            pickler = make_another()
        except NoRoom as error:
            (cause,) = error.args
            raise OverflowError(f"the variable {name}") if isinstance(cause, OverflowError) else cause from None
    return failures


def describe(error: BaseException) -> str:
    try:
        text = str(error) if isinstance(error, pickle.PickleError) else f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    return printable(text)[:_REASON_CHARS]


def _is_data(value: object) -> bool:
    return not issubclass(type(value), (ModuleType, FunctionType, type))
