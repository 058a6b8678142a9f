"""At most once: which requests run, and what the host is told of them. There is no I/O here."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ..._wire.messages import (
    Command,
    Reply,
    Report,
    Request,
    Running,
    Stop,
    ToolCall,
    ToolResult,
    error_reply,
    is_start,
)
from .transcript import Transcript


class Job:
    """One request, from its arrival to its reply. The worker thread performs it, and others read its `status`."""

    def __init__(self, request: Request, changed: threading.Condition) -> None:
        self.request = request
        self.is_stopping = False
        self.transcript: Transcript | None = None
        self.status: Report = Running()
        self._changed = changed
        self._calls = 0
        self._result: ToolResult | None = None

    def call_host(self, call: ToolCall) -> ToolResult | None:
        """Wait for a host tool's result, or return None when the job is stopped first."""
        with self._changed:
            if self.is_stopping:
                return None
            self._calls += 1
            self.report(ToolCall(call.name, self._calls, body=call.body))
            self._changed.wait_for(lambda: self._result is not None or self.is_stopping)
            result, self._result = self._result, None
            return result

    def report(self, status: Report) -> None:
        with self._changed:
            self.status = status
            self._changed.notify_all()

    def resume(self, result: ToolResult) -> None:
        if isinstance(self.status, ToolCall) and result.number == self.status.number:
            self._result = result
            self.report(Running())

    def stop(self) -> None:
        self.is_stopping = True
        if not isinstance(self.status, Reply):
            self.report(Running())


class Supervisor:
    """Opens a job for each new request number, and only reports on one that it has seen.

    The host runs one job at a time and numbers them upwards, so only the latest needs keeping. A command for
    an earlier number, or for another boot, runs nothing.
    """

    def __init__(self, perform: Callable[[Job], Reply]) -> None:
        self._perform = perform
        self._boot = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._job = Job(Request("ping"), self._changed)
        self._backlog: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def handle(self, command: Command, is_superseded: Callable[[], bool] = lambda: False) -> Report:
        """Apply the command, and wait for news of its job. After `wake`, `is_superseded` can end the wait."""
        with self._changed:
            refusal = self._apply(command)
            report = refusal or self._wait(self._job, command, is_superseded)
        return replace(report, boot=self._boot, id=command.id)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def work(self) -> None:
        """Perform jobs, in order, until `close`."""
        while job := self._backlog.get():
            try:
                reply = Reply("skipped") if job.is_stopping else self._perform(job)
            except Exception as error:  # the host must hear of a full disk, for one
                reply = error_reply(error)
            job.request = replace(job.request, body=b"")
            job.report(reply)

    def close(self) -> None:
        with self._changed:
            self._job.stop()
        self._backlog.put(None)

    def _apply(self, command: Command) -> Reply | None:
        """Return a reply if the command is refused."""
        if command.boot != self._boot and not is_start(command):
            return Reply("foreign")
        if command.id < self._job.request.id:
            return Reply("skipped")
        if command.id > self._job.request.id:
            self._open(command)
        if isinstance(command, Stop):
            self._job.stop()
        elif isinstance(command, ToolResult):
            self._job.resume(command)
        return None

    def _open(self, command: Command) -> None:
        self._job.stop()
        if isinstance(command, Request):
            self._job = Job(command, self._changed)
            self._backlog.put(self._job)
        else:  # it overtook its request, which is now barred
            self._job = Job(Request("ping", id=command.id), self._changed)
            self._job.report(Reply("skipped"))

    def _wait(self, job: Job, command: Command, is_superseded: Callable[[], bool]) -> Report:
        deadline = time.monotonic() + command.wait
        while True:
            left = deadline - time.monotonic()
            is_due = self._changed.wait_for(
                lambda: not isinstance(job.status, Running) or is_superseded(),
                min(left, command.text_interval or left),
            )
            text, cursor = "", command.cursor
            if command.text_interval and job.transcript:
                text, cursor = job.transcript.since(cursor)
            if is_due or text or time.monotonic() >= deadline:
                return replace(job.status, text=text, cursor=cursor)
