"""From one command to its report: ids, asking again, and distrust of what comes back."""

from __future__ import annotations

import time
from dataclasses import replace

from .._backends import backoff
from .._backends.protocol import NoRoom, ReplyLost, Sandbox, SandboxStopped, SupervisorGone, TurnedAway
from .._concurrency.threads import in_thread_if_large
from .._concurrency.timer import Timer
from .._errors import ProtocolError, TransportError
from .._limits import Limits
from .._wire.messages import STREAM_BYTES, Command, Reply, Request, Running, calls_in, is_start, pack, unpack_report
from .._wire.parsing import Malformed
from .._wire.text import DETAIL_CHARS
from .lifecycle import StateMachine, Trigger

_ESCAPE_BYTES = 6  # the most that one character takes in JSON
_MAX_NAME_CHARS = 200
_MAX_COUNT = 2**53  # A hostile guest's figure must still fit in a float.
_LOST_IN_SLEEP = "The kernel was lost when the sandbox slept or restarted."


class Link:
    """Exchanges messages with a sandbox's supervisor, one at a time. It numbers them, and checks each answer."""

    def __init__(self, sandbox: Sandbox, machine: StateMachine, limits: Limits) -> None:
        self.cpu_ms = self.peak_bytes = 0  # as the guest reports them, over all of its boots
        self.patience = 0.0  # the seconds that the job may still spend on asking again for lost replies
        self._earlier_cpu_ms = 0
        self._sandbox = sandbox
        self._machine = machine
        self._limits = limits
        self._boot = ""
        self._id = 0
        self._serial = 0
        self._heard_at = 0.0  # by the wall clock, which runs on while the host is suspended

    @property
    def has_just_heard(self) -> bool:
        return 0 <= time.time() - self._heard_at < self._sandbox.poll_interval

    def open_job(self) -> None:
        self._id += 1

    async def exchange(self, command: Command, timer: Timer, max_body: int) -> Running | Reply:
        """Send a command of the latest job, and return the guest's report on it."""
        self._serial += 1
        command = replace(command, boot=self._boot, id=self._id, serial=self._serial)
        message = await in_thread_if_large(len(command.body), pack, command)
        text_bytes = STREAM_BYTES if command.text_interval else 0
        max_header = _ESCAPE_BYTES * (self._limits.output_chars + 2 * DETAIL_CHARS + text_bytes)
        is_opening = isinstance(command, Request)
        retries: backoff.Backoff | None = None  # from the first lost reply onwards
        began = backoff.clock.now()
        while True:
            try:
                data = await self._sandbox.exchange(message, timer, max_header + max_body, is_start(command))
            except SupervisorGone:
                return _died(has_run=retries is not None or not is_opening)
            except TurnedAway as refusal:
                leaves_job_running = retries is not None or not is_opening
                if leaves_job_running and not isinstance(refusal, SandboxStopped):
                    raise TransportError(str(refusal)) from refusal.__cause__
                if isinstance(refusal, NoRoom):
                    raise ValueError(str(refusal)) from refusal.__cause__
                raise
            except ReplyLost as lost:
                error = TransportError(f"The sandbox's reply was lost, so the call may or may not have run: {lost}")
                if isinstance(command, Request) and not (is_start(command) or command.is_errand):
                    self._machine.report(Trigger.REPLY_LOST, error)
                limit = self._limits.boot_timeout if is_start(command) else self._limits.transfer_timeout
                retries = retries or backoff.Backoff(min(limit, self.patience))
                if self._machine.cause is error or not await retries.sleep(command.text_interval):
                    raise error from lost.__cause__
            else:
                if retries:
                    self.patience -= backoff.clock.now() - began
                report = await in_thread_if_large(len(data), _validate, command, data, max_header, max_body)
                self._note(command, report)
                return report

    def _note(self, command: Command, report: Running | Reply) -> None:
        if is_start(command) and report.boot != self._boot:
            self._boot, self._earlier_cpu_ms = report.boot, self.cpu_ms
        self.cpu_ms = max(self.cpu_ms, min(self._earlier_cpu_ms + report.cpu_ms, _MAX_COUNT))
        self.peak_bytes = max(self.peak_bytes, min(report.peak_bytes, _MAX_COUNT))
        self._heard_at = time.time()


def _validate(command: Command, data: bytearray, max_header: int, max_body: int) -> Running | Reply:
    try:
        report = unpack_report(data, max_header)
        if not isinstance(report, Running | Reply):
            raise Malformed("unknown type of message")
        names = [report.name] if isinstance(report, Reply) else [call.name for call in calls_in(report)]
    except Malformed as error:
        raise ProtocolError(f"The sandbox's reply is malformed: {error}.") from None
    if report.id != command.id:
        raise ProtocolError("The sandbox's reply is to another request.")
    if isinstance(report, Reply) and report.status == "foreign":
        return _died(has_run=True)
    if report.boot != command.boot and not is_start(command):
        raise ProtocolError("The sandbox's reply is from another supervisor.")
    if len(report.body) > max_body or max(map(len, [*names, report.boot])) > _MAX_NAME_CHARS:
        raise ProtocolError("The sandbox's reply is over its size limit.")
    return report


def _died(has_run: bool) -> Reply:
    fate = "This call may have run, and was not sent again." if has_run else "This call did not run."
    return Reply("died", result=f"{_LOST_IN_SLEEP} {fate}", kernel_lost=True)
