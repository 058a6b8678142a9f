"""One sandbox behind a command: booting the guest there, and handing over to the stream transport.

ssh gives the words that we append to a shell, and docker does not, so no quoting suits both. We therefore append
only words that need none. They open Python's prompt, and everything else goes in on standard input.
"""

from __future__ import annotations

import base64
import functools
import json
import marshal
import os
import re
import threading
import time
import uuid
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

from ..._concurrency.threads import in_thread, start_thread
from ..._concurrency.timer import Timer
from ..._errors import ExecutorError, SetupError, TransportError
from ..._telemetry import logger
from ..._wire.text import DETAIL_CHARS, clip, redact
from ..protocol import PACKAGE, ReplyLost
from ..remote import RemoteSandbox, guest_files
from ..stream import MAX_BANNER_BYTES, StreamTransport
from .boot import HAS_TERMINAL, HOST_VARIABLES, READY
from .process import CommandProcess

_PLAIN_WORD = re.compile(r"[A-Za-z0-9_/.][A-Za-z0-9_/.+-]*")
_PROMPT_OPTIONS = ["-I", "-S", "-q", "-i"]
_PROMPT = ">>> "
_READY_LINE = re.compile(b"[0-9a-f]{8}" + READY)
_TICK = 0.05
_REPORT_SECONDS = 1.0  # kept back from the deadline, so that the caller gets the command's own words
_EXIT_GRACE = 10.0  # for the command to exit after the guest has
_KEEP_ALIVE_SECONDS = 15.0
_SILENCE_SECONDS = 15 * 60.0  # after which the guest ends itself; long, since the host may only be suspended


@dataclass(frozen=True)
class CommandHandle:
    """What users see as `executor.sandbox`."""

    id: str


class CommandSandbox(RemoteSandbox):
    """A guest that lives as long as one run of the command. It is destroyed once it has cleaned up."""

    poll_interval = 0.25
    install_hint = "Where the command leads, Python needs either these packages, or pip and a package index."

    def __init__(self, command: list[str], python: str, env: dict[str, str], secret_env: dict[str, str]) -> None:
        self.handle: CommandHandle | None = None
        self.label = f"command-{uuid.uuid4().hex[:12]}"
        self._command = command
        self._python = python
        self._env = env
        self._secret_env = secret_env
        self._process: CommandProcess | None = None
        self._transport: StreamTransport | None = None
        self._is_silent = False  # whether the latest exchange got no answer
        self._closing = threading.Event()

    @property
    def may_exist(self) -> bool:
        return self._process is not None

    def create(self, timeout: float, abandoned: threading.Event) -> None:
        deadline = time.monotonic() + timeout - min(_REPORT_SECONDS, timeout / 2)
        # An interpreter whose path a shell would misread is started by the boot, which python3 runs.
        is_plain = _PLAIN_WORD.fullmatch(self._python) is not None
        argv = [*self._command, self._python if is_plain else "python3", *_PROMPT_OPTIONS]
        payload = {
            "name": f"smolagents-{self.label}",
            "python": "" if is_plain else self._python,
            "files": guest_files(),
            "variables": self._env | self._secret_env,
            "options": json.dumps({"silence_seconds": _SILENCE_SECONDS, "reports_usage": True}),
        }
        try:
            self._process = process = CommandProcess(argv, self._command_environment())
        except OSError as error:
            raise SetupError(
                f"The command {argv[0]!r} could not be run: {error.strerror}. Check that it is installed."
            ) from error
        self._boot(process, payload, deadline, abandoned)
        self._transport = StreamTransport(process.connection)
        start_thread(self._keep_alive, self._transport)
        self.handle = CommandHandle(self.label)

    def destroy(self, timeout: float) -> None:
        process, deadline = self._process, time.monotonic() + timeout
        if process is None:
            return
        self._closing.set()
        is_clean = True
        is_connected = process.wait(0) is None and not self._is_silent
        if self._transport:
            self._transport.close()
            is_clean = process.wait_for_farewell(timeout * 2 / 3 if is_connected else _REPORT_SECONDS)
            process.wait(min(_EXIT_GRACE, (deadline - time.monotonic()) / 3) if is_clean else 0)
        # With no guest there to clean up, the command must not exit before we have found its children.
        process.terminate((deadline - time.monotonic()) * 3 / 4)
        if not self._transport:
            process.connection.close()
        process.close()
        self.handle = self._process = None
        if is_clean:
            return
        folder = f"smolagents-{self.label}-*, in the temporary folder where {self._command[0]!r} leads"
        if is_connected:
            raise ExecutorError(
                f"The sandbox did not confirm that it had cleaned up, within cleanup_timeout. Remove {folder}."
                f"\n{self._quote(process, b'')}".strip()
            )
        logger.warning("Sandbox %s was cut off. If it is still running, it will remove %s.", self.label, folder)

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self._transport is not None
        try:
            reply = await self._transport.exchange(message, timer, max_bytes)
        except ReplyLost as lost:
            if self._is_silent:  # A stream loses nothing, so one late answer is a busy machine, and two are not.
                raise TransportError(f"The connection of {self._command[0]!r} has gone silent: {lost}.") from None
            self._is_silent = True
            raise ReplyLost(f"the connection of {self._command[0]!r} is silent, and {lost}") from None
        except OSError:
            detail = await in_thread(self._describe_end)
            if boot:
                raise SetupError(f"The sandbox did not start. {detail}") from None
            raise TransportError(f"The sandbox is gone. {detail}") from None
        self._is_silent = False
        return reply

    def _keep_alive(self, transport: StreamTransport) -> None:
        """This is a thread, and not a task, since an event loop may be paused for longer than the guest waits."""
        while not self._closing.wait(_KEEP_ALIVE_SECONDS):
            transport.keep_alive()

    def _command_environment(self) -> dict[str, str]:
        """The command needs our variables, and some commands pass them all on. This lets the boot drop them."""
        named = {"PATH", *re.findall(r"\w+", " ".join(self._command))}
        return {**os.environ, HOST_VARIABLES: " ".join(os.environ.keys() - named)}

    def _boot(
        self, process: CommandProcess, payload: dict[str, Any], deadline: float, abandoned: threading.Event
    ) -> None:
        """The payload holds the secrets, so it is sent only once our own script has asked for it."""
        script = Path(__file__).with_name("boot.py").read_text("utf-8")
        unsent = memoryview(f"exec({script!a}); main()\n".encode())
        output = bytearray()
        process.connection.settimeout(_TICK)
        while unsent or READY not in output:
            if abandoned.is_set() or time.monotonic() > deadline:
                raise self._no_python("did not start Python in time (create_timeout)", process, output)
            if len(output) > MAX_BANNER_BYTES:
                raise self._no_python(f"printed over {MAX_BANNER_BYTES:,} bytes of its own", process, output)
            try:
                if unsent:
                    unsent = unsent[process.connection.send(unsent) :]
                    continue
                data = process.connection.recv(2**16)
            except TimeoutError:
                if process.wait(0) is None:
                    continue
                data = b""  # it has exited, and a child of its own holds the output open
            except OSError:
                data = b""
            if not data:
                raise SetupError(f"The sandbox did not start. {self._describe_end(output)}")
            output += data
            if HAS_TERMINAL in output:
                raise SetupError(
                    "The command gives Python a terminal, which garbles data. Leave out its -t option."
                )
            if READY in output:
                can_load_ours = MAGIC_NUMBER.hex().encode() + READY in output
                data = json.dumps(payload | {"bytecode": _guest_bytecode() if can_load_ours else {}}).encode()
                unsent = memoryview(len(data).to_bytes(8, "big") + data)

    def _no_python(self, failure: str, process: CommandProcess, output: bytearray) -> SetupError:
        return SetupError(
            f"The command {self._command[0]!r} {failure}. It must run the words after it, and ask for no password."
            f"\n{self._quote(process, output)}".strip()
        )

    def _describe_end(self, output: bytes | bytearray = b"") -> str:
        process = self._process
        if process is None:
            return "It was closed."
        status = process.wait(_REPORT_SECONDS)
        ending = "closed its output" if status is None else f"exited with status {status}"
        hint = " It must keep standard input attached, as `docker run -i` does." if status == 0 else ""
        return f"The command {self._command[0]!r} {ending}.{hint}\n{self._quote(process, output)}".strip()

    def _quote(self, process: CommandProcess, output: bytes | bytearray) -> str:
        """What the command has printed, without Python's prompt or our secrets."""
        text = (_READY_LINE.sub(b"", output).decode(errors="replace") + process.read_stderr()).replace(_PROMPT, "")
        return clip(redact(text, self._secret_env.values()).strip(), DETAIL_CHARS)


@functools.cache
def _guest_bytecode() -> dict[str, str]:
    """Each of the guest's files as a .pyc, in base64. Compiling them would be a quarter of each start."""
    header = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # In PEP 552's terms, an unchecked hash-based pyc.
    codes = {path: SourceFileLoader("guest", str(PACKAGE / path)).get_code("guest") for path in guest_files()}
    return {path: base64.b64encode(header + marshal.dumps(code)).decode() for path, code in codes.items()}
