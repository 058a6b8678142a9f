"""The kernel's side of `restore`. What cannot be rebuilt costs only the variables that hold it."""

from __future__ import annotations

import gc
import importlib.util
import pickle
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import IO, Any

from . import rebuilders, reimports, version_1
from .failures import describe
from .modules import is_project_folder
from .records import Record, label_of
from .salvage import Salvager
from .surroundings import Surroundings


@dataclass
class Outcome:
    """What a load has found."""

    missing: dict[str, str] = field(default_factory=dict)  # by name, why each thing was not saved or loaded
    actions: int = 0  # how many the saved kernel had run
    has_settings: bool = False
    can_repeat: bool = False  # whether another load would do just the same: no hook of the code's has run
    is_seeded: bool = False


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: Any) -> Any:
        return reference

    def find_class(self, module: str, name: str) -> Any:
        return self.find(module, name)

    find: Callable[[str, str], Any] = staticmethod(rebuilders.lookup)


def load(
    file: IO[bytes],
    namespace: dict[str, Any],
    keep: Collection[str],
    surroundings: Surroundings | None,
    folders: list[str],
) -> Outcome:
    """Bind each variable, except those named in `keep`. The first of the code's folders is the working folder."""
    was_enabled, outcome = gc.isenabled(), Outcome()
    gc.disable()  # It would walk a large new heap again and again, and find nothing.
    try:
        changes = _Load(file, namespace, keep, outcome).run(surroundings, folders)
    finally:
        gc.freeze()  # These two put the new heap in the oldest generation, or each fork would walk it there.
        gc.unfreeze()
        if was_enabled:
            gc.enable()
    while changes:
        _make_change(changes.pop(0), outcome)
    for kind, name, value in rebuilders.counters:
        rebuilders.assign(kind, {name: value})
    rebuilders.counters.clear()
    if rebuilders.finalizers:
        gc.collect()  # What was loaded and then discarded goes now, while it has no finalizer to run.
    while rebuilders.finalizers:
        rebuilders.finalizers.pop()()
    return outcome


def _make_change(record: Record, outcome: Outcome) -> None:
    outcome.is_seeded = outcome.is_seeded or record[1] == "random.seed"
    try:
        record[2]()
    except Exception as error:
        outcome.missing[record[1]] = describe(error)


class _Load:
    """Reads the records. Nothing that it holds outlives it, but for the variables and the changes."""

    def __init__(self, file: IO[bytes], namespace: dict[str, Any], keep: Collection[str], outcome: Outcome) -> None:
        self._file, self._keep, self._outcome = file, keep, outcome
        self._namespaces = {"__main__": namespace}
        self._records: list[Record] = []

    def run(self, surroundings: Surroundings | None, folders: list[str]) -> list[Record]:
        """Return the changes that are still to be made."""
        unpickler, outcome = _Unpickler(self._file), self._outcome
        header = unpickler.load()
        is_old = "version" not in header
        if is_old:
            unpickler.find, header = version_1.find_class, version_1.convert(header, folders[0])
        if surroundings:
            outcome.missing |= surroundings.apply(header)
            outcome.actions, outcome.has_settings = header["actions"], header["has_settings"]
        self._make_modules(header["modules"], header["python"])
        with (reimports.guarded if is_old else _without_project_imports)(folders), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            filters = list(warnings.filters)
            end = self._read(unpickler)
            # These were added by the libraries that were imported.
            added = [each for each in warnings.filters if each not in filters]
        rebuilders.set_warning_filters([*added, *warnings.filters])
        skipped, has_hooks = (end, True) if is_old else (end["skipped"], end["has_hooks"])
        outcome.can_repeat = not (has_hooks or outcome.missing)
        outcome.missing = {name: why for name, why in (skipped | outcome.missing).items() if name not in self._keep}
        self._settle(header["order"])
        changes = [record for record in [*header.get("changes", ()), *self._records] if record[0] is None]
        # A setting may make a module copy one of its containers, so those are filled first.
        return sorted(changes, key=lambda record: record[2].func is not rebuilders.refill)

    def _make_modules(self, places: dict[str, tuple[str, str | None, list[str] | None]], python: str) -> None:
        """Make each of the project's modules as importing would, but leave it empty."""
        for key, (name, file, folders) in places.items():
            try:
                rebuilders.check_python(python)
            except ValueError as error:
                self._outcome.missing[key] = f"{describe(error)}. Import it again"
                continue
            spec = ModuleSpec(name, None, is_package=True)
            if file:
                spec = importlib.util.spec_from_file_location(name, file) or spec
            spec.submodule_search_locations = folders
            module = rebuilders.project_modules.get(name) if name in places and name != key else None
            module = module or importlib.util.module_from_spec(spec)
            sys.modules[key] = rebuilders.project_modules[key] = module
            self._namespaces[key] = vars(module)
            vars(module)["__builtins__"] = vars(sys.modules["builtins"])

    def _read(self, unpickler: _Unpickler) -> dict[str, Any]:
        """Bind the variables, and return the last record."""
        position, latest, known = self._file.tell(), None, len(unpickler.memo.copy())
        try:
            while not isinstance(record := unpickler.load(), dict):
                if isinstance(record, tuple):
                    self._bind(record)
                    position, latest = self._file.tell(), record
            return record
        except (Exception, SystemExit):
            self._file.seek(position)
        # A record is the last object that its pickle remembers, so what follows it is of the one that failed.
        memo = unpickler.memo.copy()
        known = next((index + 1 for index, value in memo.items() if value is latest), known) if latest else known
        return self._salvage(Salvager(self._file, {index: memo[index] for index in range(known)}, unpickler.find))

    def _salvage(self, salvager: Salvager) -> dict[str, Any]:
        while not isinstance(record := salvager.load(), dict):
            if isinstance(record, tuple):
                self._bind(record)
        reasons = salvager.holders.reasons()
        for failed in self._records:
            if id(failed[2]) in reasons:
                self._outcome.missing[label_of(failed)] = reasons[id(failed[2])]
                self._namespaces.get(failed[0] or "", {}).pop(failed[1], None)
        self._records = [each for each in self._records if id(each[2]) not in reasons]
        return record

    def _bind(self, record: Any) -> None:
        module, name, value = record if len(record) == 3 else ("__main__", *record)
        if module is None or (module in self._namespaces and not (module == "__main__" and name in self._keep)):
            self._records.append((module, name, value))
            self._namespaces.get(module or "", {})[sys.intern(name)] = value

    def _settle(self, order: list[tuple[str, str]]) -> None:
        """Bind the variables again, in the order of their definition, and as they were before any hook ran."""
        values = {(module, name): value for module, name, value in self._records}
        for module, name in order:
            if (module, name) in values:
                self._namespaces[module].pop(name, None)
                self._namespaces[module][sys.intern(name)] = values[module, name]


@contextmanager
def _without_project_imports(folders: list[str]) -> Iterator[None]:
    """The project's modules are in the snapshot. Another of its files must not pass for a library."""
    hidden = [(at, entry) for at, entry in enumerate(sys.path) if folders and is_project_folder(entry, folders)]
    sys.path[:] = [entry for at, entry in enumerate(sys.path) if (at, entry) not in hidden]
    try:
        yield
    finally:
        for at, entry in hidden:
            sys.path.insert(at, entry)
