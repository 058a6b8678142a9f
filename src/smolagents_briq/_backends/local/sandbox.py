"""A supervisor as a child process, with the stream transport on its standard input and output."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._concurrency.timer import Timer
from ..._errors import ExecutorError, SetupError, TransportError
from ..._guest import processes
from ..._guest.supervisor.files import remove_tree
from ..._threads import in_thread
from ..._wire.text import DETAIL_CHARS
from ..protocol import KERNEL_REQUIREMENTS, PACKAGE, ReplyLost
from ..stream import StreamTransport
from . import bubblewrap

_MAX_PROCESSES = 256  # threads count too
_EXIT_GRACE = 3.0
_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class LocalHandle:
    id: str


class LocalSandbox:
    poll_interval = 0.05
    requirements: tuple[str, ...] = KERNEL_REQUIREMENTS

    def __init__(self, python: str, network: bool, variables: dict[str, str], is_isolated: bool, memory_mb: int):
        self.handle: Any = None
        self.may_exist = False
        self.label = f"local-{uuid.uuid4().hex[:12]}"
        self._python = python
        self._is_offline = is_isolated and not network
        self._variables = variables
        self._is_isolated = is_isolated
        self._memory_mb = memory_mb
        self._folder: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: StreamTransport | None = None
        self.install_hint = self._is_offline * (
            "The sandbox has no network. Use LocalBackend(network=True), or install it for its interpreter."
        )

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        interpreter = bubblewrap.inspect_interpreter(os.path.abspath(shutil.which(self._python) or self._python))
        arguments = ["supervisor.server", "stream", "work", str(self._memory_mb)]
        with tempfile.TemporaryFile() as hosts:
            if self._is_isolated:
                hosts.write(b"127.0.0.1 localhost sandbox\n")
                hosts.seek(0)
                command = bubblewrap.command(interpreter, not self._is_offline, self._memory_mb, hosts.fileno())
                command += [interpreter.executable, f"{bubblewrap.GUEST}/_guest/__main__.py", *arguments]
                command.append(str(_MAX_PROCESSES))
            else:
                self._folder = Path(tempfile.mkdtemp(prefix=f"smolagents-{self.label}-"))
                command = [interpreter.executable, str(PACKAGE / "_guest" / "__main__.py"), *arguments]
            ours, theirs = socket.socketpair()
            self._transport = StreamTransport(ours)
            self.may_exist = True
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    pass_fds=[hosts.fileno()] * self._is_offline,
                    cwd=self._folder or "/",
                    env=self._environment(interpreter),
                    start_new_session=True,  # the terminal's Ctrl-C is for the host to pass on
                )
        self.handle = LocalHandle(self.label)

    def destroy(self, timeout: float) -> None:
        if self._transport:
            self._transport.close()
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(_EXIT_GRACE, timeout / 2))
            if process.returncode != 0:
                processes.kill_session(process.pid)
                process.wait(timeout / 2)
            assert process.stderr is not None
            process.stderr.close()
        if self._folder:
            remove_tree(self._folder)
        self.handle, self._process, self.may_exist = None, None, False

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self._transport is not None
        try:
            return await self._transport.exchange(message, timer, max_bytes)
        except OSError:
            raise await in_thread(self._explain_silence, boot) from None

    def _environment(self, interpreter: bubblewrap.Interpreter) -> dict[str, str]:
        root = self._folder or bubblewrap.HOME
        variables = {
            "PATH": f"{os.path.dirname(interpreter.executable)}:/usr/local/bin:/usr/bin:/bin",
            "HOME": f"{root}/home",
            "USER": "sandbox",
            "LANG": "C.UTF-8",
            # Each arena and each BLAS thread reserves address space, which memory_mb counts.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": str(min(os.cpu_count() or 1, 4)),
        }
        if self._folder:
            variables["TMPDIR"] = f"{root}/tmp"
        if interpreter.user_site:
            variables["PYTHONPATH"] = interpreter.user_site
        if self._is_offline:
            variables["PIP_NO_INDEX"] = "1"  # fail at once, not after five retries
        elif bundle := next(filter(os.path.exists, _CA_BUNDLES), None):
            variables["PIP_CERT"] = bundle
        return variables | self._variables

    def _explain_silence(self, boot: bool) -> Exception:
        process, words = self._process, ""
        try:
            if process and process.stderr:
                process.wait(1)
                os.set_blocking(process.stderr.fileno(), False)
                words = (process.stderr.read(DETAIL_CHARS) or b"").decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            return ReplyLost("the supervisor hung up")
        except ValueError:
            pass  # destroy has closed it
        if boot and words.startswith("bwrap:"):
            words += (
                "\nbubblewrap needs unprivileged user namespaces. On Ubuntu 24.04, give it an AppArmor profile; "
                "in Docker, relax the seccomp and AppArmor profiles (docs/backends.md has both recipes). "
                + bubblewrap.OR_UNISOLATED
            )
        error: type[ExecutorError] = SetupError if boot else TransportError
        return error(f"The sandbox {'did not start' if boot else 'is gone'}. {words}".strip())
