"""One sandbox behind a command: booting the guest there, and handing over to the stream transport.

ssh gives the words that we append to a shell, and docker does not, so no quoting suits both. We therefore append
only words that need none. They open Python's prompt, and everything else goes in on standard input.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from ..._concurrency.threads import in_thread
from ..._concurrency.timer import Timer
from ..._errors import SetupError, TransportError
from ..._wire.text import DETAIL_CHARS, clip, redact
from ..remote import RemoteSandbox, guest_files
from ..stream import MAX_BANNER_BYTES, StreamTransport
from .boot import HAS_TERMINAL, HOST_VARIABLES, READY
from .process import CommandProcess

_PLAIN_WORD = re.compile(r"[A-Za-z0-9_/.][A-Za-z0-9_/.+-]*")
_PROMPT_OPTIONS = ["-I", "-S", "-q", "-i"]
_PROMPT = ">>> "
_TICK = 0.05
_REPORT_SECONDS = 1.0  # kept back from the deadline, so that the caller gets the command's own words
_EXIT_GRACE = 10.0  # for the guest to end its processes and remove its files


@dataclass(frozen=True)
class CommandHandle:
    """What users see as `executor.sandbox`."""

    id: str


class CommandSandbox(RemoteSandbox):
    """A guest that lives as long as one run of the command. It is destroyed once that has exited."""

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
        }
        try:
            self._process = process = CommandProcess(argv, self._command_environment())
        except OSError as error:
            raise SetupError(
                f"The command {argv[0]!r} could not be run: {error.strerror}. Check that it is installed."
            ) from error
        self._boot(process, json.dumps(payload).encode(), deadline, abandoned)
        self._transport = StreamTransport(process.connection)
        self.handle = CommandHandle(self.label)

    def destroy(self, timeout: float) -> None:
        if self._process is None:
            return
        if self._transport:
            self._transport.close()
            self._process.wait(min(_EXIT_GRACE, timeout / 3))
            self._process.terminate(timeout / 2)
        else:  # No guest is there to clean up, so the command must not exit before we have found its children.
            self._process.terminate(timeout)
            self._process.connection.close()
        self._process.close()
        self.handle = self._process = None

    async def exchange(self, message: bytes, timer: Timer, max_bytes: int, boot: bool) -> bytearray:
        assert self._transport is not None
        try:
            return await self._transport.exchange(message, timer, max_bytes)
        except OSError:
            detail = await in_thread(self._describe_end)
        if boot:
            raise SetupError(f"The sandbox did not start. {detail}")
        raise TransportError(f"The sandbox is gone. {detail}")

    def _command_environment(self) -> dict[str, str]:
        """The command needs our variables, and some commands pass them all on. This lets the boot drop them."""
        named = {"PATH", *re.findall(r"\w+", " ".join(self._command))}
        return {**os.environ, HOST_VARIABLES: " ".join(os.environ.keys() - named)}

    def _boot(self, process: CommandProcess, payload: bytes, deadline: float, abandoned: threading.Event) -> None:
        """The payload holds the secrets, so it is sent only once our own script has asked for it."""
        script = Path(__file__).with_name("boot.py").read_text("utf-8")
        unsent = memoryview(f"exec({script!a}); main({len(payload)})\n".encode())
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
                unsent = memoryview(payload)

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
        text = (output.replace(READY, b"").decode(errors="replace") + process.read_stderr()).replace(_PROMPT, "")
        return clip(redact(text, self._secret_env.values()).strip(), DETAIL_CHARS)
