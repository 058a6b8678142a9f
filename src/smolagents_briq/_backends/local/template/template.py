"""A backend's template: starting it, replacing it, and asking it for a sandbox."""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from ...._concurrency.forks import close_in_forked_children
from ...._concurrency.threads import start_thread
from ...._errors import SetupError
from ...._telemetry import logger
from ...._wire.text import DETAIL_CHARS, redact
from ..isolation.bubblewrap import Bubblewrap
from ..isolation.plan import Isolation, Plan, descriptor_with
from ..process import GuestProcess, spawn
from . import bubblewrap
from .forked import CannotFork, ForkedGuest, ForkedProcess

_IDLE_SECONDS = 300
_POLL_INTERVAL = 0.05
_DESCRIPTOR = struct.Struct("i")


class _Gone(CannotFork):
    """The template has ended, and another may fare better."""


class Template:
    """Has at most one process at a time, which ends when this is collected. Any thread may use it.

    `hidden` has the secrets that its log must not show.
    """

    def __init__(self, hidden: list[str]) -> None:
        self._hidden = hidden
        self._lock = threading.Lock()
        self._running: _Running | None = None
        self._reasons: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Template, (self._hidden,)  # A copy of the backend starts its own.

    def fork(
        self, isolation: Isolation, plan: Plan, stream: socket.socket, timeout: float, abandoned: threading.Event
    ) -> GuestProcess | None:
        """Start the plan's supervisor as a fork. If that cannot be done, log why, and return None.

        Blocks, and raises `SetupError` if the time is up or the start is abandoned.
        """
        deadline = time.monotonic() + timeout

        def wait_for(connection: socket.socket) -> None:
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            while not poller.poll(_POLL_INTERVAL * 1000):
                if abandoned.is_set() or time.monotonic() > deadline:
                    raise SetupError(f"The modules in preload were not ready in {timeout:g} s (create_timeout).")

        try:
            forker = _check(isolation, plan)
            running = self._find(forker, plan)
            with suppress(_Gone):
                return running.fork(plan, stream, wait_for)
            return self._find(forker, plan, unless=running).fork(plan, stream, wait_for)
        except CannotFork as error:
            self._explain(redact(str(error), self._hidden))
            return None

    def _find(self, isolation: Bubblewrap, plan: Plan, unless: _Running | None = None) -> _Running:
        # After an install on the host, its modules are out of date. A fork of the host needs a template of its own.
        sites = filter(os.path.isdir, plan.interpreter.sites)
        key = (os.getpid(), plan.interpreter, [os.stat(site).st_mtime_ns for site in sites], sorted(plan.variables))
        with self._lock:
            if self._running is None or self._running is unless or self._running.key != key:
                self._running = _Running(isolation, plan, key)
            return self._running

    def _explain(self, reason: str) -> None:
        with self._lock:
            if reason not in self._reasons:
                self._reasons.add(reason)
                logger.info("Each sandbox imports the modules in preload itself, which is slower: %s", reason)


class _Running:
    """One template process, which is for plans that have this key. It ends when this is collected."""

    def __init__(self, isolation: Bubblewrap, plan: Plan, key: object) -> None:
        self.key = key
        self._isolation = isolation
        self._variables = plan.variables
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        close_in_forked_children(self._control)
        weakref.finalize(self, self._control.close)
        _, _, work, _ = plan.arguments  # those of the supervisor
        plan = replace(plan, arguments=["template.start", work, str(plan.memory_mb), str(_IDLE_SECONDS)])
        with theirs, ExitStack() as files:
            start_thread(spawn(isolation.template_command(plan, files), theirs).outlast)

    def fork(self, plan: Plan, stream: socket.socket, wait_for: Callable[[socket.socket], None]) -> GuestProcess:
        with ExitStack() as files, ExitStack() as on_failure:
            order, descriptors = bubblewrap.prepare(self._isolation, plan, self._namespace(files, wait_for), files)
            order |= {
                "arguments": list(plan.arguments[1:]),
                "max_processes": self._isolation.max_processes,
                "descriptors": list(descriptors),
                "changes": {
                    name: [old, plan.variables[name]]
                    for name, old in self._variables.items()
                    if old != plan.variables[name]
                },
            }
            process = ForkedProcess()
            on_failure.callback(process.close)
            with process.other_ends() as (link, errors):
                own = [link, descriptor_with(json.dumps(order).encode(), files), stream.fileno(), errors]
                try:
                    socket.send_fds(self._control, [b"!"], [*own, *descriptors.values()])
                except ConnectionError:
                    raise _Gone("the template ended") from None
            wait_for(process.link)
            if not process.read_id():
                reason = process.stderr.read(DETAIL_CHARS).decode(errors="replace").strip()
                raise CannotFork(reason) if reason else _Gone("the template ended")
            on_failure.pop_all()
            return ForkedGuest(process)

    def _namespace(self, files: ExitStack, wait_for: Callable[[socket.socket], None]) -> int:
        """Wait for the template's one message. It stays in the socket, where each caller gets a copy."""
        wait_for(self._control)
        try:
            flags = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
            text, extras, _, _ = self._control.recvmsg(4 * DETAIL_CHARS, socket.CMSG_SPACE(_DESCRIPTOR.size), flags)
        except ConnectionError:
            text, extras = b"", []
        if not extras:
            raise (
                CannotFork(text.decode().partition("\n")[0]) if text else _Gone("the template ended as it started")
            )
        namespace: int = _DESCRIPTOR.unpack(extras[0][2])[0]
        files.callback(os.close, namespace)
        return namespace


def _check(isolation: Isolation, plan: Plan) -> Bubblewrap:
    """Return the isolation, or raise `CannotFork`."""
    if not isinstance(isolation, Bubblewrap):
        raise CannotFork(f"only bubblewrap can isolate a fork, and the isolation is {isolation.name!r}")
    if any(
        Path(path).resolve().is_relative_to(each) for each in plan.writable for path in plan.interpreter.paths()
    ):
        raise CannotFork("the sandbox's Python is in the workdir, where the code could change what a template runs")
    if "PYTHONPATH" in plan.variables and (plan.readable or plan.writable or plan.mounts):
        raise CannotFork("PYTHONPATH may lead into your folders, which a template does not see")
    return isolation
