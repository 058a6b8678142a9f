"""What the host and the guest say to each other. A message is one line of JSON, then a binary body.

The host sends a `Command`, and the guest answers each with a `Report` on the job that the command names:

    Request      opens a job, or is an errand in one    Running    the job goes on, perhaps with calls to host tools
    Poll         asks for news, and answers calls       Reply      it has ended
    Stop         ends the job early

A job is named by the supervisor's boot id and a rising number. A command that arrives twice changes nothing
the second time, so any of them can be sent again. A job's calls are numbered from 1, and each is reported until a
command says that the host has seen it. They pass between the kernel and the supervisor singly, as a `ToolCall` and
its `ToolResult`, and between the supervisor and the host in batches.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

from .parsing import Buffer, Malformed, dump_json, expect, parse_json
from .text import DETAIL_CHARS, clip, is_printable, printable

Op = Literal[
    "start",
    "execute",
    "variables",
    "tools",
    "survey",
    "inventory",
    "snapshot",
    "restore",
    "install",
    "upload",
    "download",
    "list",
    "ping",
]
TRANSFERS = ("upload", "download", "list")  # These need no kernel, and the next job bars one that is unfinished.
Status = Literal[
    "ok",
    "final",  # the body is the final answer
    "error",  # `failure` says of which kind, and `result` is its text; an action's body is its traceback
    "timeout",
    "stopped",
    "skipped",  # the job never ran, and now never will
    "died",  # the kernel has ended
    "foreign",  # the command was meant for another boot of the supervisor
]
Failure = Literal[
    "exception",  # `name` is that of its class
    "output_limit",
    "install",
    "missing_file",
]

BATCH_BYTES = 2**19  # how much several calls, or several results, may take in one message
_BATCH_SIZE = 64
STOP_GRACE = 1.0  # seconds from the interrupt to the kill
STREAM_BYTES = 2**20  # how much printed text waits for a host that is following it
PRELOAD = "SMOLAGENTS_BRIQ_PRELOAD"  # the variable that lists the modules to preload, with spaces between
JUPYTER_ADDRESS = "ipc://kernel-shell"  # relative to our own folder, since a socket's path must be short
JUPYTER_MESSAGE_TYPE = "briq_request"  # carries a `Request` from the supervisor to the kernel


@dataclass(frozen=True, kw_only=True)
class Message:
    """What every message has: the name of its job, and a position in that job's printed text."""

    boot: str = ""
    id: int = 0
    cursor: int = 0
    body: Buffer = b""


@dataclass(frozen=True, kw_only=True)
class Command(Message):
    """A message from the host. The guest answers it after `wait` seconds at the latest."""

    wait: float = 0.0
    text_interval: float = 0.0  # if set, the guest also answers at this interval when there is new text
    serial: int = 0  # It rises with each new command, so the guest can tell that the host has moved on.
    calls_seen: int = 0
    linger: float = 0.0  # how long a call to a host tool waits for others, so that they share a report


@dataclass(frozen=True)
class Request(Command):
    """Opens a job, which may run for `timeout` seconds. An errand is a transfer beside the job that it names."""

    op: Op
    args: dict[str, Any] = field(default_factory=dict)
    timeout: float = 0.0
    is_errand: bool = False


@dataclass(frozen=True)
class Poll(Command):
    """Asks how the job stands, and brings the results of host tools."""

    results: list[Any] = field(default_factory=list)  # the fields of each, with the size of its part of the body


@dataclass(frozen=True)
class Stop(Command):
    """Stops the job, or bars it if its request has not arrived."""


@dataclass(frozen=True, kw_only=True)
class ToolResult(Command):
    """Answers the `ToolCall` of that number, with a value in the body or with an `error`."""

    number: int = 0
    needs: list[Any] = field(default_factory=list)  # the packages to install before the value is decoded
    error: dict[str, Any] | None = None  # from `exceptions.describe`
    is_cancelled: bool = False  # The job is being stopped, so there will be neither.


@dataclass(frozen=True, kw_only=True)
class Report(Message):
    """A message from the guest, with the text that the job has printed since the command's cursor."""

    text: str = ""
    cpu_ms: int = 0  # These two are the totals of this boot of the supervisor, unless the host counts for itself.
    peak_bytes: int = 0


@dataclass(frozen=True)
class Running(Report):
    """The job has not ended yet."""

    calls: list[Any] = field(default_factory=list)  # the tool's name in each, and the size of its part of the body


@dataclass(frozen=True)
class ToolCall(Report):
    """The code waits for the host tool `name`. The body holds the arguments."""

    name: str = ""
    number: int = 0


@dataclass(frozen=True)
class Reply(Report):
    """How the job ended."""

    status: Status = "ok"
    failure: Failure = "exception"
    name: str = ""
    result: str | None = None
    logs: str = ""
    kernel_lost: bool = False
    answered_at: float = 0.0  # when `final_answer` was called, on the sandbox's monotonic clock
    split: int = 0  # where the second part of the body begins: the answer after figures, or a snapshot
    is_committed: bool = False  # whether the job has given new kernels a snapshot to start from


M = TypeVar("M", bound=Message)

_COMMANDS: dict[str, type[Command]] = {kind.__name__: kind for kind in (Request, Poll, Stop, ToolResult)}
_REPORTS: dict[str, type[Report]] = {kind.__name__: kind for kind in (Running, ToolCall, Reply)}
_CHOICES = {"status": get_args(Status), "failure": get_args(Failure)}


def is_start(command: Command) -> bool:
    """Whether this starts a kernel, which is the one request that need not know the supervisor's boot id."""
    return isinstance(command, Request) and command.op == "start"


def error_reply(error: BaseException) -> Reply:
    """The reply to a job that the guest itself could not carry out."""
    return Reply("error", name=type(error).__name__, result=clip(printable(str(error)), DETAIL_CHARS))


def first_batch(messages: Iterable[M]) -> list[M]:
    """The first of the calls or results, and as many more as can share its journey."""
    batch: list[M] = []
    size = 0
    for message in messages:
        size += len(message.body)
        if batch and (size > BATCH_BYTES or len(batch) == _BATCH_SIZE):
            break
        batch.append(message)
    return batch


def with_calls(calls: list[ToolCall]) -> Running:
    return Running([[call.name, len(call.body)] for call in calls], body=b"".join(call.body for call in calls))


def calls_in(report: Running) -> list[ToolCall]:
    """Raises `Malformed`."""
    calls, body = [], memoryview(report.body)
    for entry in report.calls:
        if len(expect(entry, list)) != 2 or not 0 <= expect(entry[1], int) <= len(body):
            raise Malformed("a call does not fit its message")
        name, size = entry
        if not expect(name, str).isidentifier():
            raise Malformed("a tool's name is not an identifier")
        calls.append(ToolCall(name, body=body[:size]))
        body = body[size:]
    return calls


def with_results(results: list[ToolResult]) -> Poll:
    fields = [[result.number, result.needs, result.error, len(result.body)] for result in results]
    return Poll(fields, body=b"".join(result.body for result in results))


def results_in(poll: Poll) -> list[ToolResult]:
    results, body = [], memoryview(poll.body)
    for number, needs, error, size in poll.results:
        results.append(ToolResult(number=number, needs=needs, error=error, body=body[:size]))
        body = body[size:]
    return results


def pack(message: Message) -> bytes:
    fields = {name: value for name, value in vars(message).items() if name != "body" and value is not None}
    return b"".join((dump_json({"type": type(message).__name__, **fields}), b"\n", message.body))


def unpack_command(data: bytes | bytearray) -> Command:
    header, body = _split(data, len(data))
    return _COMMANDS[header.pop("type")](**header, body=body)


def unpack_report(data: bytes | bytearray, max_header: int) -> Report:
    """Check every field, since the sender may be hostile. Raises `Malformed`."""
    header, body = _split(data, max_header)
    kind = _REPORTS.get(expect(header.pop("type", None), str))
    if kind is None:
        raise Malformed("unknown type of message")
    defaults = vars(kind())
    for name, value in header.items():
        if name not in defaults:
            raise Malformed("unknown field")
        expect(value, str if defaults[name] is None else type(defaults[name]))
        if isinstance(value, str) and not is_printable(value):
            raise Malformed(f"{name} is not valid Unicode")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Malformed(f"unknown {name}")
    return kind(**header, body=body)


def _split(data: bytes | bytearray, max_header: int) -> tuple[dict[str, Any], memoryview]:
    end = data.find(b"\n", 0, max_header)
    if end < 0:
        raise Malformed("the header is missing or too long")
    view = memoryview(data)
    return expect(parse_json(view[:end]), dict), view[end + 1 :]
