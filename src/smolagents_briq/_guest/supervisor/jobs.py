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
    Poll,
    Reply,
    Report,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    error_reply,
    first_batch,
    is_start,
    results_in,
    with_calls,
)
from .transcript import Transcript


class Job:
    """One request, from its arrival to its reply. The worker thread performs it, and others report on it."""

    def __init__(self, request: Request, changed: threading.Condition) -> None:
        self.request = request
        self.is_stopping = False
        self.transcript: Transcript | None = None
        self.reply: Reply | None = None
        self.on_result: Callable[[], None] = lambda: None  # It wakes the worker, and must not block.
        self._changed = changed
        self._call_count = 0
        self._unanswered: dict[int, ToolCall] = {}  # by the number that the host knows each by
        self._results: list[ToolResult] = []

    def ask_host(self, call: ToolCall) -> None:
        """Pass a call on, without waiting. Its result will have the call's own number."""
        with self._changed:
            self._call_count += 1
            self._unanswered[self._call_count] = call
            self._changed.notify_all()

    def take_results(self) -> list[ToolResult]:
        with self._changed:
            results, self._results = self._results, []
        return results

    def end(self, reply: Reply) -> None:
        with self._changed:
            self.reply = reply
            self._unanswered.clear()
            self._changed.notify_all()

    def calls_after(self, seen: int) -> list[ToolCall]:
        if self.is_stopping:
            return []
        return first_batch(call for number, call in self._unanswered.items() if number > seen)

    def answer(self, result: ToolResult) -> None:
        if call := self._unanswered.pop(result.number, None):
            self._results.append(replace(result, number=call.number))
            self.on_result()

    def stop(self) -> None:
        self.is_stopping = True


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
        self._serial = 0  # the highest that has arrived
        self._errand = Job(Request("ping"), self._changed)  # the latest
        self._errand_lock = threading.Lock()

    def handle(self, command: Command, is_superseded: Callable[[], bool] = lambda: False) -> Report:
        """Apply the command, and wait for news of its job. After `wake`, `is_superseded` can end the wait."""
        with self._changed:
            report: Report | None = self._apply(command)
            if report is None and not (isinstance(command, Request) and command.is_errand):
                report = self._wait(self._job, command, is_superseded)
        if report is None:
            assert isinstance(command, Request)
            report = self._run_errand(command)
        return replace(report, boot=self._boot, id=command.id)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def work(self) -> None:
        """Perform jobs, in order, until `close`."""
        while job := self._backlog.get():
            with self._errand_lock:  # An errand of the last job may still be under way.
                pass
            self._complete(job)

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
        self._serial = max(self._serial, command.serial)
        self._changed.notify_all()
        if isinstance(command, Stop):
            self._job.stop()
        elif isinstance(command, Poll):
            for result in results_in(command):
                self._job.answer(result)
        return None

    def _open(self, command: Command) -> None:
        self._job.stop()
        if isinstance(command, Request):
            self._job = Job(command, self._changed)
            self._backlog.put(self._job)
        else:  # it overtook its request, which is now barred
            self._job = Job(Request("ping", id=command.id), self._changed)
            self._job.end(Reply("skipped"))

    def _complete(self, job: Job) -> None:
        try:
            reply = Reply("skipped") if job.is_stopping else self._perform(job)
        except Exception as error:  # the host must hear of a full disk, for one
            reply = error_reply(error)
        job.request = replace(job.request, body=b"")
        job.end(reply)

    def _run_errand(self, request: Request) -> Reply:
        """Do it in this thread, since the worker is busy. One that the host has given up on is not begun."""
        with self._errand_lock:
            if request.serial == self._serial != self._errand.request.serial:
                self._errand = Job(request, self._changed)
                self._complete(self._errand)
            reply = self._errand.reply if request.serial == self._errand.request.serial else None
        return reply or Reply("skipped")

    def _wait(self, job: Job, command: Command, is_superseded: Callable[[], bool]) -> Report:
        def is_over() -> bool:
            return job.reply is not None or command.serial < self._serial or is_superseded()

        deadline = time.monotonic() + command.wait
        while True:
            left = deadline - time.monotonic()
            is_due = self._changed.wait_for(
                lambda: is_over() or bool(job.calls_after(command.calls_seen)),
                min(left, command.text_interval or left),
            )
            if is_due:
                self._changed.wait_for(is_over, command.linger)
            text, cursor = "", command.cursor
            if command.text_interval and job.transcript:
                text, cursor = job.transcript.since(cursor)
            if is_due or text or time.monotonic() >= deadline:
                report = job.reply or with_calls(job.calls_after(command.calls_seen))
                return replace(report, text=text, cursor=cursor)
