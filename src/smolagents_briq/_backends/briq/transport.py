"""Messages to a briq sandbox. Each is one short `exec` of the guest's relay, unless it is large."""

from __future__ import annotations

import base64
import functools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import anyio

from ..._concurrency.threads import in_thread, in_thread_if_large, in_thread_within
from ..._concurrency.timer import Timer
from ..._errors import ProtocolError, SetupError, TransportError
from ..._wire.parsing import expect, parse_json
from ..._wire.text import DETAIL_CHARS, clip, printable
from ..backoff import Backoff
from ..protocol import NoRoom, ReplyLost, SandboxStopped, SupervisorGone, TurnedAway
from ..remote import guest_files
from .busy_client import hold_connection
from .relay import NOT_LISTENING, SLICE_BYTES
from .sdk import ExecResult, SdkSandbox, code_of, is_temporary, remedy_for, retry_after, status_of, was_lost

T = TypeVar("T")

_SHORT_EXEC = 60  # above this the SDK polls, at 120 requests a minute
_STDIN_BYTES = 749_000  # just under a million in base64
_LARGE_PART = 16 * 2**20
_SMALL_PART = 1_000_000  # the least that a deployment allows, which the SDK does not reveal
_STATE_SECONDS = 5
_SLICE = re.compile(r"([0-9]{1,12}) ([A-Za-z0-9+/=]*)\n")


class BriqTransport:
    """Carries messages to the supervisor of one sandbox, and remembers where its boot put the relay."""

    def __init__(self, name: str, retry_seconds: float) -> None:
        self._name = name
        self._retry_seconds = retry_seconds
        self._home = self._python = ""
        self._number = 0
        self._part_bytes = _LARGE_PART
        self._may_have_arrived = False  # whether an earlier attempt may have delivered the current message

    async def exchange(
        self, remote: SdkSandbox, message: bytes, timer: Timer, max_bytes: int, boot: bool
    ) -> bytearray:
        self._number += 1
        self._may_have_arrived = False
        if boot:
            output = await self._boot(remote, message, timer)
        elif len(message) <= _STDIN_BYTES:
            output = await self._relay(remote, "send", 0, timer, base64.b64encode(message).decode())
        else:
            output = await self._relay(remote, "send", await self._spool(remote, message), timer)
        total, piece = await in_thread_if_large(len(output), _parse_slice, output)
        if total > max_bytes:
            raise ProtocolError(f"The sandbox's reply is {total:,} bytes, over the limit of {max_bytes:,}.")
        reply = bytearray()
        while len(piece) == min(SLICE_BYTES, total - len(reply)):
            reply += piece
            if len(reply) == total:
                return reply
            _, piece = await in_thread(
                _parse_slice, await self._relay(remote, "read", len(reply), Timer(_SHORT_EXEC))
            )
        raise ProtocolError("The sandbox's reply is not of the length that it gave.")

    async def _boot(self, remote: SdkSandbox, message: bytes, timer: Timer) -> str:
        script, files = await in_thread(_guest_sources)
        call = f"main({self._name!a}, {files}, {base64.b64encode(message).decode()!a})"
        # Without -I, Python would import from the current folder, which is the code's working folder.
        result = await self._exec(remote, ["python3", "-I", "-"], f"{script}\n{call}\n", timer)
        if result.exit_code is None:
            raise ReplyLost("the boot timed out")
        if result.exit_code != 0:
            raise SetupError(
                f"Set-up failed. The image needs python3 (3.10 or later) and pip. {_describe_exit(result)}"
            )
        location, _, output = result.stdout.partition("\n")
        try:
            self._home, self._python = (expect(path, str) for path in parse_json(location[:4096].encode()))
        except (ValueError, TypeError):
            raise ProtocolError("The sandbox's reply to its boot is malformed.") from None
        return output

    async def _relay(
        self, remote: SdkSandbox, verb: str, argument: int, timer: Timer, stdin: str | None = None
    ) -> str:
        relay = f"{self._home}/guest/_backends/briq/relay.pyc"
        command = [self._python, "-I", "-S", relay, verb, str(self._number), str(argument)]
        result = await self._exec(remote, command, stdin, timer)
        if result.exit_code == NOT_LISTENING:
            if self._may_have_arrived:
                raise ReplyLost("the sandbox restarted during an outage")
            raise SupervisorGone
        if result.exit_code != 0:
            raise ReplyLost(f"the relay was cut off. {_describe_exit(result)}")
        return result.stdout

    async def _spool(self, remote: SdkSandbox, message: bytes) -> int:
        """Write the message as files, and return how many."""
        parts = offset = 0
        backoff = Backoff(self._retry_seconds)
        while offset < len(message):
            part = message[offset : offset + self._part_bytes]
            write = functools.partial(remote.write_file, f"{self._home}/spool/{self._number}.{parts}", part)
            try:
                await self._request(remote, write, Timer(self._retry_seconds))
            except NoRoom:
                if len(part) <= _SMALL_PART:
                    raise
                self._part_bytes = _SMALL_PART
            except ReplyLost as lost:  # Nothing reads a part until all are written, so it can be written again.
                if not await backoff.sleep():
                    raise TurnedAway(f"briq did not store the data: {lost}. Try again.") from lost.__cause__
            else:
                parts, offset = parts + 1, offset + len(part)
        return parts

    async def _exec(self, remote: SdkSandbox, command: list[str], stdin: str | None, timer: Timer) -> ExecResult:
        seconds = min(max(timer.seconds, 1), _SHORT_EXEC)
        try:
            return await self._request(remote, lambda: remote.exec(command, stdin=stdin, timeout=seconds), timer)
        except TransportError as error:
            if code_of(error.__cause__) == "quota" and status_of(error.__cause__) is None:
                raise ProtocolError("The sandbox's reply is larger than briq will carry.") from error.__cause__
            raise

    async def _request(self, remote: SdkSandbox, call: Callable[[], T], timer: Timer) -> T:
        """Make one SDK call, and make it again for as long as briq turns it away.

        The SDK cannot tell whether a command that got a 503 has run. Sending it again is safe all the same, since
        the supervisor acts on a message only once.
        """
        backoff = Backoff(self._retry_seconds)
        while True:
            try:
                return await in_thread_within(timer, lambda: hold_connection(call))
            except TimeoutError as error:
                raise ReplyLost(str(error)) from None
            except Exception as error:
                if was_lost(error):
                    if status_of(error) != 503:
                        raise ReplyLost(str(error)) from error
                    self._may_have_arrived = True
                if status_of(error) in (402, 409):
                    await _check_not_stopped(remote, error)
                if not (is_temporary(error) and await backoff.sleep(retry_after(error))):
                    raise self._explain(error) from error

    def _explain(self, error: Exception) -> TransportError | TurnedAway:
        """What follows from the last failure of a request."""
        code, status = code_of(error), status_of(error)
        if code == "not_found":
            text = f"The sandbox is gone: {error}."
        elif code in ("quota", "auth"):
            text = f"briq refused the request. {remedy_for(error)} briq said: {error}."
        else:
            text = f"The sandbox is unreachable: {error}."
        if self._may_have_arrived:
            return TransportError(f"{text} The call may or may not have run.")
        if status in (413, 507) and code == "quota":
            return NoRoom(f"briq has no room for the data: {error}. Send less, or free some of the sandbox's disk.")
        if code in ("quota", "auth") and status not in (None, 429):
            return TurnedAway(text)
        return TransportError(text)


async def _check_not_stopped(remote: SdkSandbox, refusal: Exception) -> None:
    """A stopped sandbox refuses requests in the same way as one that is moving, but until it is started."""
    state = None
    with suppress(Exception), anyio.move_on_after(_STATE_SECONDS):
        state = (await in_thread(remote.refresh)).state
    if state == "stopped":
        raise SandboxStopped(
            f"The sandbox is in the state stopped, by hand or by a spend cap or empty credit: {refusal}. Its "
            "kernel is lost, with any action that was running. With recover=True, executor.sandbox.start() lets "
            "the executor go on with a new one."
        ) from refusal
    if state in ("destroying", "destroyed", "error"):
        raise TransportError(f"The sandbox is gone, in the state {state}: {refusal}") from refusal


def _parse_slice(output: str) -> tuple[int, bytes]:
    if match := _SLICE.fullmatch(output):
        with suppress(ValueError):
            return int(match[1]), base64.b64decode(match[2])
    raise ProtocolError("The sandbox's reply is malformed.")


def _describe_exit(result: ExecResult) -> str:
    return f"Exit code {result.exit_code}: {printable(clip(result.stderr.strip(), DETAIL_CHARS))}"


@functools.cache
def _guest_sources() -> tuple[str, str]:
    """The boot script, and a literal of all the guest's files."""
    boot, relay = (Path(__file__).with_name(name).read_text("utf-8") for name in ("boot.py", "relay.py"))
    return boot, ascii(guest_files() | {"_backends/briq/relay.py": relay})
