"""Requests and replies: one line of JSON, then a binary body.

A request with a new `id` opens a job. `poll` and `stop` name that job by the same id, and so
does the opening request when it is sent again. Each is answered with the job's present status.
"""

from __future__ import annotations

import socket
import struct
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from .parsing import Buffer, Malformed, dump_json, expect, is_printable, parse_json

Op = Literal[
    "start", "execute", "variables", "tools", "install", "upload", "download", "list", "ping", "poll", "stop"
]
Status = Literal[
    "running",
    "calling",  # waiting for the host tool `name`, whose arguments are the body
    "ok",
    "final",  # the body is the final answer
    "error",  # `name` is the exception's, `result` its text
    "timeout",
    "stopped",
    "skipped",  # the job never ran, and now never will
    "died",  # the kernel did
    "foreign",  # the request was meant for another boot of the supervisor
]

STOP_GRACE = 1.0  # seconds from the interrupt to the kill
STREAM_BYTES = 2**20  # how much printed text waits for a host that is following it
DETAIL_CHARS = 4000  # of an installer's or a dying process's last words
LENGTH = struct.Struct(">Q")  # precedes each message on a socket


@dataclass(frozen=True)
class Request:
    op: Op
    args: dict[str, Any] = field(default_factory=dict)
    timeout: float = 0.0  # for the job
    boot: str = ""
    id: int = 0
    wait: float = 0.0  # for this request: how long it may go unanswered
    pace: float = 0.0  # if set, answer at this interval when there is new text
    cursor: int = 0  # how much text the host has
    answers: int = 0  # the number of the host tool call whose result is the body
    body: Buffer = b""


@dataclass(frozen=True)
class Reply:
    status: Status
    boot: str = ""
    id: int = 0
    name: str = ""
    result: str | None = None
    logs: str = ""
    text: str = ""  # printed since the request's cursor
    cursor: int = 0
    call: int = 0
    kernel_lost: bool = False
    body: Buffer = b""

    @property
    def is_pending(self) -> bool:
        return self.status in ("running", "calling")


_REPLY_TYPES: dict[str, type] = {
    **{name: type(value) for name, value in vars(Reply("ok")).items() if name != "body"},
    "result": str,
}


def pack(message: Request | Reply) -> bytes:
    header = {name: value for name, value in vars(message).items() if name != "body" and value is not None}
    return b"".join((dump_json(header), b"\n", message.body))


def unpack_request(data: bytes | bytearray) -> Request:
    header, body = _split(data, len(data))
    return Request(**header, body=body)


def unpack_reply(data: bytes | bytearray, max_header: int) -> Reply:
    header, body = _split(data, max_header)
    for name, value in header.items():
        if name not in _REPLY_TYPES:
            raise Malformed("unknown field")
        if isinstance(expect(value, _REPLY_TYPES[name]), str) and not is_printable(value):
            raise Malformed(f"{name} is not valid Unicode")
    if header.get("status") not in get_args(Status):
        raise Malformed("unknown status")
    return Reply(**header, body=body)


def _split(data: bytes | bytearray, max_header: int) -> tuple[dict[str, Any], memoryview]:
    end = data.find(b"\n", 0, max_header)
    if end < 0:
        raise Malformed("the header is missing or too long")
    view = memoryview(data)
    return expect(parse_json(view[:end]), dict), view[end + 1 :]


def send(connection: socket.socket, message: Request | Reply) -> None:
    data = pack(message)
    connection.sendall(LENGTH.pack(len(data)))
    connection.sendall(data)


def receive(connection: socket.socket) -> bytearray:
    """Read one message from a blocking socket. For the guest only: the length is believed."""
    (size,) = LENGTH.unpack(_receive_exactly(connection, LENGTH.size))
    return _receive_exactly(connection, size)


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionResetError("closed in the middle of a message")
        rest = rest[count:]
    return data


def clip(text: str, budget: int) -> str:
    return join_ends(text, text, len(text), budget)


def join_ends(head: str, tail: str, total: int, budget: int) -> str:
    """Fit a text of `total` characters into the budget, keeping both ends and marking the cut."""
    if total <= budget:
        return head
    mark = "\n[... {:,} characters cut ...]\n"
    kept = max(0, budget - len(mark.format(total)))
    first = kept // 2
    return (head[:first] + mark.format(total - kept) + tail[len(tail) - (kept - first) :])[:budget]
