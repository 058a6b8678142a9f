"""A supervisor as a child process. Each exchange is a new socket pair, handed over on its standard input.

So abandoning an exchange is just closing a socket, and no reply can be taken for another's.
"""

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

import anyio

from ..._errors import ExecutorError, ProtocolError, SetupError, TransportError
from ..._guest import processes
from ..._guest.supervisor.files import remove_tree
from ..._threads import in_thread
from ..._wire.messages import DETAIL_CHARS, LENGTH
from ..protocol import KERNEL_REQUIREMENTS, PACKAGE, ReplyLost
from . import bubblewrap

_MAX_PROCESSES = 256  # threads count too
_EXIT_GRACE = 3.0
_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class LocalHandle:
    id: str


class LocalSandbox:
    pace = 0.05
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
        self._door: socket.socket
        self.install_hint = self._is_offline * (
            "The sandbox has no network. Use LocalBackend(network=True), or install it for its interpreter."
        )

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        interpreter = bubblewrap.inspect_interpreter(os.path.abspath(shutil.which(self._python) or self._python))
        arguments = ["supervisor.server", "attached", "work", str(self._memory_mb)]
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
            self._door, theirs = socket.socketpair()
            self.may_exist = True
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[hosts.fileno()] * self._is_offline,
                    cwd=self._folder or "/",
                    env=self._environment(interpreter),
                    start_new_session=True,  # the terminal's Ctrl-C is for the host to pass on
                )
        self._door.setblocking(False)
        self.handle = LocalHandle(self.label)

    def destroy(self, timeout: float) -> None:
        if self.may_exist:
            with suppress(OSError), self._door:
                self._door.shutdown(socket.SHUT_RDWR)  # unlike a close, also for copies that a fork holds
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

    async def exchange(self, message: bytes, timeout: float, max_bytes: int, boot: bool) -> bytearray:
        try:
            with anyio.move_on_after(timeout):
                with await self._connect() as connection:
                    await _send(connection, LENGTH.pack(len(message)))
                    await _send(connection, message)
                    (size,) = LENGTH.unpack(await _receive(connection, LENGTH.size))
                    if size > max_bytes:
                        raise ProtocolError(
                            f"The sandbox's reply is {size:,} bytes, over the limit of {max_bytes:,}."
                        )
                    return await _receive(connection, size)
        except OSError:
            raise await in_thread(self._explain_silence, boot) from None
        raise ReplyLost(f"there was no answer in {timeout:g} s")

    async def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        # A copy of the door, so that destroy's thread cannot close the descriptor that the loop watches.
        with ours, theirs, self._door.dup() as door:
            socket.send_fds(door, [b"?"], [theirs.fileno()])
            await anyio.wait_readable(door)  # macOS loses a descriptor that is closed before it is received
            if not door.recv(4096):
                raise ConnectionResetError
            connection = ours.dup()
        connection.setblocking(False)
        return connection

    def _environment(self, interpreter: bubblewrap.Interpreter) -> dict[str, str]:
        home = str(self._folder or bubblewrap.HOME)
        variables = {
            "PATH": f"{os.path.dirname(interpreter.executable)}:/usr/local/bin:/usr/bin:/bin",
            "HOME": home,
            "USER": "sandbox",
            "LANG": "C.UTF-8",
            # Each arena and each BLAS thread reserves address space, which memory_mb counts.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": str(min(os.cpu_count() or 1, 4)),
        }
        if self._folder:
            (self._folder / "tmp").mkdir()
            variables["TMPDIR"] = f"{home}/tmp"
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


# Not anyio's UNIXSocketStream, which on asyncio logs an error when data and a cancellation come together.


async def _send(connection: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[connection.send(rest) :]
        except BlockingIOError:
            await anyio.wait_writable(connection)


async def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        await anyio.wait_readable(connection)
        chunk = connection.recv(min(size - len(data), 2**20))
        if not chunk:
            raise ConnectionResetError
        data += chunk
    return data
