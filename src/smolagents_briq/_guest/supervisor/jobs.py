"""At most once: which requests run, and what each is told. There is no I/O here.

The host runs one job at a time and numbers them upwards, so only the latest needs keeping.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ..._wire.messages import DETAIL_CHARS, Reply, Request, clip
from ..._wire.parsing import Buffer, printable
from .transcript import Transcript


class Job:
    def __init__(self, request: Request, changed: threading.Condition) -> None:
        self.request = request
        self.is_stopping = False
        self.transcript: Transcript | None = None
        self.status = Reply("running")
        self._changed = changed
        self._calls = 0
        self._answer: Request | None = None

    def call_host(self, name: str, arguments: Buffer) -> Request | None:
        """Wait for a host tool's result, or return None when the job is stopped first."""
        with self._changed:
            if self.is_stopping:
                return None
            self._calls += 1
            self.report(Reply("calling", name=name, call=self._calls, body=arguments))
            self._changed.wait_for(lambda: self._answer is not None or self.is_stopping)
            answer, self._answer = self._answer, None
            return answer

    def report(self, status: Reply) -> None:
        with self._changed:
            self.status = status
            self._changed.notify_all()

    def answer(self, request: Request) -> None:
        if self.status.status == "calling" and request.answers == self.status.call:
            self._answer = request
            self.report(Reply("running"))

    def stop(self) -> None:
        self.is_stopping = True
        if self.status.is_pending:
            self.report(Reply("running"))


class Supervisor:
    def __init__(self, perform: Callable[[Job], Reply]) -> None:
        self._perform = perform
        self._boot = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._job = Job(Request("poll"), self._changed)
        self._backlog: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def handle(self, request: Request) -> Reply:
        with self._changed:
            reply = self._status(request)
        return replace(reply, boot=self._boot, id=request.id)

    def work(self) -> None:
        """Perform jobs, in order, until `close`."""
        while job := self._backlog.get():
            try:
                outcome = Reply("skipped") if job.is_stopping else self._perform(job)
            except Exception as error:  # a full disk, say: the host must hear of it
                outcome = Reply(
                    "error", name=type(error).__name__, result=clip(printable(str(error)), DETAIL_CHARS)
                )
            job.request = replace(job.request, body=b"")
            job.report(outcome)

    def close(self) -> None:
        with self._changed:
            self._job.stop()
        self._backlog.put(None)

    def _status(self, request: Request) -> Reply:
        if request.boot != self._boot and request.op != "start":
            return Reply("foreign")
        if request.id < self._job.request.id:
            return Reply("skipped")
        if request.id > self._job.request.id:
            self._open(request)
        job = self._job
        if request.op == "stop":
            job.stop()
        job.answer(request)
        return self._wait(job, request)

    def _open(self, request: Request) -> None:
        self._job.stop()
        self._job = Job(request, self._changed)
        if request.op in ("poll", "stop"):  # it overtook its job, which is now barred
            self._job.report(Reply("skipped"))
        else:
            self._backlog.put(self._job)

    def _wait(self, job: Job, request: Request) -> Reply:
        deadline = time.monotonic() + request.wait
        while True:
            left = deadline - time.monotonic()
            has_news = self._changed.wait_for(
                lambda: job.status.status != "running", min(left, request.pace or left)
            )
            text, cursor = "", request.cursor
            if request.pace and job.transcript:
                text, cursor = job.transcript.since(cursor)
            if has_news or text or time.monotonic() >= deadline:
                return replace(job.status, text=text, cursor=cursor)
