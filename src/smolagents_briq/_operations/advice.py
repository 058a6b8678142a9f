"""Telling the model when its sandbox is why something failed, and what would work instead.

It goes by the words that programs print. So it also serves an error that the code has caught and printed, and one
of a child process, on any backend. Each note is true even where those words were printed for another reason.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from .._backends.conditions import Conditions
from .._core.session import Session
from . import description
from .inventory import take_inventory

_NO_CONNECTION = (
    "Connection refused",
    "Network is unreachable",
    "failure in name resolution",
    "Name or service not known",
    "Could not resolve host",
    "Failed to connect to",
    "Failed to establish a new connection",
    "All connection attempts failed",
    "Cannot connect to host",
    "ECONNREFUSED",
    "EAI_AGAIN",
    # Landlock refuses a socket in these words. For a file, they would be followed by its name.
    "[Errno 13] Permission denied\n",
    "[Errno 13] Permission denied>",
)
_NO_MEMORY = ("MemoryError", "Cannot allocate memory", "Unable to allocate", "bad_alloc")
_NO_SPACE = ("No space left on device", "Disk quota exceeded")
_NO_INSTALL = (
    "No matching distribution found",
    "No module named pip\n",
    "pip: not found",
    "pip: command not found",
)
_NO_FILE = ("No such file", "FileNotFoundError", "does not exist", "Permission denied")
_NO_ACCESS = ("Read-only file system", "[Errno 13] Permission denied: ")
_CANNOT_OPEN_DATABASE = "unable to open database file"
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NO_DATABASE = (_CANNOT_OPEN_DATABASE, "attempt to write a readonly database")
_NO_RENAME = ("Invalid cross-device link",)
_NO_MODULE = re.compile(r"No module named '(\w{1,80})'")
_LOOPBACK = ("127.", "localhost", "[::1]", "::1")
_MOST_VALUES = 1000
_LONGEST_PATH = 1024


class Advisor:
    """Writes the notes for one sandbox."""

    def __init__(self, session: Session, conditions: Conditions) -> None:
        self.installed: Sequence[str] = ()  # the packages that were asked for
        self._session = session
        self._conditions = conditions
        self._given_paths: dict[str, list[str]] = {}  # by the name of the variable that holds them

    def note_variables(self, variables: Mapping[str, object]) -> None:
        self._given_paths.update({name: _paths_in(value) for name, value in variables.items()})

    async def advise(self, logs: str, traceback: str, notice: str) -> list[str]:
        """The notes on an action that has ended, besides the backend's own `notice`. Some take a request."""
        messages = [line for line in traceback.splitlines() if not line.startswith("    ") or "| " in line[:12]]
        text, conditions = "\n".join([logs, *messages, ""]), self._conditions

        def shows(signs: tuple[str, ...]) -> bool:
            return any(sign in text for sign in signs)

        notes = []
        module = _NO_MODULE.search(text)
        if module or (shows(_NO_INSTALL) and conditions.network in ("closed", "listed")):
            missing = f"{module[1]} is not installed." if module else "That package is not installed."
            present = description.packages(await take_inventory(self._session), self.installed)
            notes.append(f"{missing} {present} {description.installing(conditions)}")
        elif shows(_NO_CONNECTION) and conditions.network in ("closed", "listed") and not notice:
            notes.append(self._about_network())
        if shows(_NO_MEMORY):
            notes.append(await self._about_memory())
        if shows(_NO_SPACE):
            notes.append(await self._about_disk())
        if shows(_NO_DATABASE) and conditions.mounts:
            notes.append(
                "Mounted folders are read-only, and SQLite writes beside a database even to read it in WAL mode. "
                "Use sqlite3.connect('file:PATH?immutable=1', uri=True) or, if it has a -wal file, a copy of both."
            )
        if shows(_NO_RENAME):
            notes.append("A file cannot be renamed or linked to another file system. shutil.move copies it.")
        if path := self._given_path_in(text):
            notes.append(f"{path!r} is a path on the host, and the file was not uploaded to the sandbox.")
        elif traceback and shows(_NO_ACCESS) and conditions.confines_files:
            mounts = " Its mounted folders are read-only." if conditions.mounts else ""
            notes.append(f"The sandbox keeps the code's files to its working folder and $TMPDIR.{mounts}")
        return notes

    def _about_network(self) -> str:
        note = description.network(self._conditions)
        if any(host.startswith(_LOOPBACK) for host in self._conditions.hosts):
            return f"{note} Write the host just so: any other name for localhost is the sandbox itself."
        return note

    async def _about_memory(self) -> str:
        if limit := self._conditions.memory_mb:
            return f"A process may use {limit:,} MiB (memory_mb). Work in smaller pieces."
        inventory = await take_inventory(self._session)
        size = f"has {inventory.memory_mb:,} MiB of memory" if inventory else "is out of memory"
        return f"The sandbox's machine {size}. Work in smaller pieces."

    async def _about_disk(self) -> str:
        if limit := self._conditions.disk_mb:
            return f"The sandbox's files may take {limit:,} MiB (disk_mb). Delete some."
        inventory = await take_inventory(self._session)
        size = f"holds {inventory.disk_mb:,} MiB" if inventory else "is full"
        return f"The working folder's disk {size}. Delete some files."

    def _given_path_in(self, text: str) -> str | None:
        signs = (*_NO_FILE, _CANNOT_OPEN_DATABASE)
        failures = "\n".join(line for line in text.splitlines() if any(sign in line for sign in signs))
        for path in itertools.chain.from_iterable(self._given_paths.values()):
            if path in failures and re.search(rf"[\s'\"]{re.escape(path)}(?![\w.-])", failures):
                return path
            if _CANNOT_OPEN_DATABASE in failures and path.endswith(_DATABASE_SUFFIXES):  # SQLite names no file.
                return path
        return None


def _paths_in(value: object) -> list[str]:
    """The paths near the top of a value, and the texts that look like one.

    Whether they exist is not asked. A managed agent gets its variables from code, which could then probe the host.
    """
    paths, pending = [], deque([value])
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        value = pending.popleft()
        if isinstance(value, dict | list | tuple | set):
            room = max(0, _MOST_VALUES - len(pending))
            pending.extend(itertools.islice(value.values() if isinstance(value, dict) else value, room))
        elif isinstance(value, PurePath) and value.name:
            paths.append(str(value))
        elif isinstance(value, str) and len(value) <= _LONGEST_PATH and re.search(r"[/.]\w", value):
            paths.append(value)
    return paths
