"""The part of the cache that one sandbox sees, and how it grows as packages are asked for."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ...._concurrency.threads import in_thread
from ...._errors import SetupError
from ...._guest.install.environment import SHARED_PACKAGES
from ...._limits import Limits
from ...._telemetry import logger
from ...protocol import Needs, PackagesUnavailable
from ..interpreter import Interpreter
from ..isolation.plan import Isolation, Plan
from .cache import Cache
from .index import IndexSettings, read_settings
from .installer import IsolatedInstaller, Order
from .sources import check_against_workdir, parse_source

_LAYOUT_VERSION = 2
_NAME_AND_VERSIONS = re.compile(r"[\w\s.,*+<>=!~-]+")
_OR_MOVE_CACHE = "Make room there, or set XDG_CACHE_HOME to a folder that you can write to."


class PackageView:
    """A folder that the sandbox can only read, in which `current` leads to every package that it has asked for.

    The files are hard links into one cache entry, so the sandbox sees no other entry, and loses nothing when
    its own is pruned. An entry's key is made of the entry before it and of what was then asked for.

    `plan` is that of the code's sandbox. Creating the view blocks, and raises `SetupError`.
    """

    def __init__(self, isolation: Isolation, plan: Plan) -> None:
        index = read_settings(plan.interpreter.prefix, plan.variables)
        self._cache = Cache()
        self._held = ExitStack()
        self._entry = _first_key(plan.interpreter, isolation.name, index)
        try:
            self._cache.create()
            self._cache.add_empty(self._entry)
            self.folder = self._cache.temporary_folder(self._held)
        except OSError as error:
            raise SetupError(self._describe(error)) from None
        self._current = self.folder / "current"
        self.variables = {SHARED_PACKAGES: str(self._current)}
        self._installer = IsolatedInstaller(isolation, plan.interpreter, plan.memory_mb, index, self._current)
        self._met: set[tuple[str, str]] = set()  # the needs that the current entry is known to meet
        self._workdirs = plan.writable
        self._index_paths = list(map(Path, index.paths))
        self._lock = threading.Lock()
        self._is_closed = False

    async def provide(self, needs: Needs, limits: Limits, may_code_run: bool) -> Needs:
        """Bring these into the view, and return those that the guest is to check. Raises `PackagesUnavailable`."""
        deadline, abandoned = time.monotonic() + limits.install_timeout, threading.Event()

        def must_stop() -> bool:
            return self._is_closed or abandoned.is_set() or time.monotonic() > deadline

        try:
            return await in_thread(self._provide, needs, limits, must_stop, may_code_run)
        finally:
            abandoned.set()

    def close(self) -> None:
        """End an install that is under way, and remove the folder. Blocks."""
        self._is_closed = True
        with self._lock:
            self._held.close()

    def _provide(self, needs: Needs, limits: Limits, must_stop: Callable[[], bool], may_code_run: bool) -> Needs:
        with self._lock:
            if self._is_closed:
                raise PackagesUnavailable("The executor was closed.")
            order, for_guest = _divide(needs)
            for source, workdir in itertools.product(order.sources, self._workdirs):
                check_against_workdir(source.path, workdir, may_code_run)
            try:
                fingerprints = [source.fingerprint(limits.transfer_bytes) for source in order.sources]
                if order.sources or not self._met.issuperset(order.needs):
                    for path, workdir in itertools.product(self._index_paths, self._workdirs):
                        check_against_workdir(path, workdir, may_code_run)
                    self._advance(_digest([self._entry, order.needs, fingerprints]), order, limits, must_stop)
                    self._met.update(order.needs)
            except OSError as error:
                raise PackagesUnavailable(self._describe(error)) from None
            return for_guest

    def _advance(self, key: str, order: Order, limits: Limits, must_stop: Callable[[], bool]) -> None:
        with ExitStack() as held:
            entry = self._cache.find(key, held)
            if entry is None:
                if not self._cache.lock(key, held, must_stop):
                    raise PackagesUnavailable(
                        f"Another executor was still installing the same packages after {limits.install_timeout:g} "
                        "s. Raise Limits.install_timeout."
                    )
                entry = self._cache.find(key, held) or self._install(key, order, limits, must_stop, held)
            if entry and entry.name != self._entry:
                self._show(entry)

    def _install(
        self, key: str, order: Order, limits: Limits, must_stop: Callable[[], bool], held: ExitStack
    ) -> Path | None:
        self._cache.prune()
        result = self._installer.install(order, self._cache.temporary_folder(held), limits, must_stop)
        if result is None:
            self._cache.add_link(key, self._entry)
            return None
        entry = self._cache.add(key, result)
        logger.info("The installed packages are cached in %s", entry)
        return entry

    def _show(self, entry: Path) -> None:
        """Switch to the entry in one step. Earlier ones stay, since the code may hold their real paths."""
        linked, link = self.folder / uuid.uuid4().hex, self.folder / "next"
        shutil.copytree(entry, linked, symlinks=True, copy_function=os.link)
        link.symlink_to(linked.name)
        link.replace(self._current)
        self._entry = entry.name
        self._met.clear()

    def _describe(self, error: OSError) -> str:
        return f"Packages could not be put in the cache at {self._cache.root}: {error}. {_OR_MOVE_CACHE}"


def _divide(needs: Needs) -> tuple[Order, Needs]:
    """What our installer is to see to, and what the guest is then to check or install."""
    by_name, sources, for_guest = set(), [], []
    for module, requirement in needs:
        source = parse_source(requirement)
        if not requirement:
            for_guest.append([module, requirement])
        elif source is None:
            by_name.add((module, requirement))
            # The guest can judge this one without pip, and so notices if the code has hidden it with its own.
            if _NAME_AND_VERSIONS.fullmatch(requirement):
                for_guest.append([module, requirement])
        elif os.path.exists(source.path):
            sources.append(source)
        else:  # It may be a file in the sandbox, which our installer must not see.
            for_guest.append([module, requirement])
    return Order(sorted(by_name), sources), for_guest


def _first_key(interpreter: Interpreter, isolation: str, index: IndexSettings) -> str:
    """The key of the empty entry. It has all else that decides what an install gives, such as what is there."""
    sites = filter(os.path.isdir, interpreter.sites)
    present = [sorted(set(os.listdir(site)) - {"__pycache__"}) for site in sites]
    python = [os.path.realpath(interpreter.executable), interpreter.version, present]
    return _digest(
        [_LAYOUT_VERSION, python, sorted(interpreter.loose_packages), isolation, index.variables, index.constraints]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
