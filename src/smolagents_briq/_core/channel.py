"""From one request to its reply: ids, waiting, asking again, and distrust of what comes back."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

import anyio

from .._backends.protocol import ReplyLost, Sandbox, SupervisorGone
from .._errors import ProtocolError, Refused, TransportError
from .._limits import Limits
from .._threads import in_thread_if_large
from .._wire.messages import DETAIL_CHARS, STOP_GRACE, STREAM_BYTES, Reply, Request, pack, unpack_reply
from .._wire.parsing import Malformed

_LONGEST_WAIT = 50.0  # with the slack, within briq's 60 s for a short exec
_SLACK = 8.0  # for a reply's journey, and a cold wake
_OVERRUN = STOP_GRACE + 4.0  # past a job's timeout, for the supervisor to stop it and say so
_ATTEMPTS = 6
_PATIENCE = 20.0  # after the first lost reply
_ESCAPE_BYTES = 6  # the most that one character takes in JSON
_LOST_IN_SLEEP = "The kernel was lost when the sandbox slept or restarted."


class Follower(Protocol):
    """Whoever deals with what an action does while it runs."""

    wants_text: bool

    async def on_text(self, text: str) -> None: ...

    async def on_call(self, call: Reply) -> Request:
        """A `poll` that carries the host tool's result."""


class Channel:
    def __init__(self, sandbox: Sandbox, limits: Limits, recover: bool) -> None:
        self._sandbox = sandbox
        self._limits = limits
        self._recover = recover
        self._boot = ""
        self._id = 0
        self._max_body = 0

    async def run(self, request: Request, max_body: int, follower: Follower | None = None) -> Reply:
        """Open a new job, and follow it to its end."""
        self._id += 1
        self._max_body = max_body
        return await self._follow(request, follower, self._recover)

    async def stop(self) -> Reply:
        """Stop the latest job, or bar it if it has not arrived. Repeating this is always safe."""
        return await self._follow(Request("stop"), None, ask_again=True)

    async def _follow(self, request: Request, follower: Follower | None, ask_again: bool) -> Reply:
        pace = self._sandbox.pace if follower and follower.wants_text else 0.0
        left = request.timeout + _OVERRUN
        cursor = calls = 0
        while True:
            is_overdue = left <= 0  # before asking, since any reply may be old news when we come to read it
            wait = min(
                max(left, 0), self._limits.boot_timeout if request.op == "start" else _LONGEST_WAIT, _LONGEST_WAIT
            )
            request = replace(request, boot=self._boot, id=self._id, wait=wait, pace=pace, cursor=cursor)
            sent = anyio.current_time()
            reply = await self._exchange(request, ask_again)
            if reply.status == "running":
                await anyio.sleep_until(sent + self._sandbox.pace)  # however fast a hostile guest answers
                # The job's clock may not have run for all of an exchange that opened or resumed it.
                if request.op in ("poll", "stop") and not request.answers:
                    left -= anyio.current_time() - sent
            if reply.text and follower:
                cursor = reply.cursor
                await follower.on_text(reply.text)
            if not reply.is_pending:
                return reply
            if reply.status == "calling":
                calls += 1
                if follower is None or reply.call != calls or calls > self._limits.host_tool_calls:
                    raise ProtocolError("The sandbox made a host tool call out of turn.")
                request = replace(await follower.on_call(reply), answers=calls)
                left += request.timeout
            elif is_overdue:
                raise ProtocolError("The sandbox did not stop its work at the deadline.")
            else:
                request = Request("poll")

    async def _exchange(self, request: Request, ask_again: bool) -> Reply:
        message = await in_thread_if_large(len(request.body), pack, request)
        max_header = _ESCAPE_BYTES * (
            self._limits.output_chars + 2 * DETAIL_CHARS + STREAM_BYTES * bool(request.pace)
        )
        is_opening = request.op not in ("poll", "stop")
        losses: list[float] = []
        while True:
            try:
                data = await self._sandbox.exchange(
                    message, request.wait + _SLACK, max_header + self._max_body, request.op == "start"
                )
            except SupervisorGone:
                return _died(has_run=bool(losses) or not is_opening)
            except Refused as refusal:
                if is_opening and not losses:
                    raise
                raise TransportError(str(refusal)) from refusal.__cause__  # its job is left running
            except ReplyLost as lost:
                losses.append(anyio.current_time())
                if not ask_again or len(losses) == _ATTEMPTS or losses[-1] - losses[0] > _PATIENCE:
                    raise TransportError(
                        f"The sandbox's reply was lost, so the call may or may not have run: {lost}"
                    ) from lost.__cause__
                await anyio.sleep(max(request.pace, self._sandbox.pace * 2 ** (len(losses) - 3)))
            else:
                reply = await in_thread_if_large(len(data), self._validate, request, data, max_header)
                if request.op == "start":
                    self._boot = reply.boot
                return reply

    def _validate(self, request: Request, data: bytearray, max_header: int) -> Reply:
        try:
            reply = unpack_reply(data, max_header)
        except Malformed as error:
            raise ProtocolError(f"The sandbox's reply is malformed: {error}.") from None
        if reply.id != request.id:
            raise ProtocolError("The sandbox's reply is to another request.")
        if reply.status == "foreign":
            return _died(has_run=True)
        if reply.boot != request.boot and request.op != "start":
            raise ProtocolError("The sandbox's reply is from another supervisor.")
        if len(reply.body) > self._max_body or max(len(reply.name), len(reply.boot)) > 200:
            raise ProtocolError("The sandbox's reply is over its size limit.")
        return reply


def _died(has_run: bool) -> Reply:
    fate = "This call may have run, and was not sent again." if has_run else "This call did not run."
    return Reply("died", result=f"{_LOST_IN_SLEEP} {fate}", kernel_lost=True)
