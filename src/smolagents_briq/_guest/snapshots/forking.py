"""Saving in a fork of the kernel, which is needed once one of the code's own hooks has to be called."""

from __future__ import annotations

import json
import os
import signal
from contextlib import suppress
from typing import IO, Any, NoReturn

from .. import processes
from .records import Writer


def write_in_fork(writer: Writer, file: IO[bytes]) -> dict[str, str]:
    """What a hook changes is lost with the fork. If it ends the fork, its variable is skipped in the next."""
    file.flush()
    while True:
        kind, news, status = _follow_a_fork(writer, file)
        if kind == "done":
            return dict(news)
        if kind == "overflow":
            raise OverflowError(news)
        if kind == "error":
            raise OSError(*news)
        if not news or news in writer.skipped:  # No record is to blame, so another fork would end as well.
            raise ChildProcessError(processes.describe_exit(status))
        writer.skipped[news] = f"the process that was saving it {processes.describe_exit(status)}"


def _follow_a_fork(writer: Writer, file: IO[bytes]) -> tuple[str, Any, int]:
    """Return the kind and the content of its last message, and its exit status."""
    reader, pipe = os.pipe()
    with open(reader) as lines:
        try:
            if (pid := os.fork()) == 0:
                _be_the_fork(writer, file, pipe)
        finally:
            os.close(pipe)
        status, kind, news = 0, "record", ""
        try:
            for line in lines:
                kind, news = json.loads(line)
                if kind != "record":
                    break
        except BaseException:
            processes.send_signal([pid], signal.SIGKILL)
            raise
        finally:
            with suppress(ChildProcessError):  # The code may ignore SIGCHLD.
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return kind, news, status


def _be_the_fork(writer: Writer, file: IO[bytes], pipe: int) -> NoReturn:
    """Send the name of each record before it is written, and then the outcome."""
    try:
        with open(pipe, "w", buffering=1) as lines:
            writer.on_record = lambda label: print(json.dumps(["record", label]), file=lines)
            try:
                writer.write(file)
                file.flush()
                outcome: tuple[str, Any] = ("done", writer.report)
            except OverflowError as error:
                outcome = ("overflow", str(error))
            except OSError as error:
                outcome = ("error", error.args)
            print(json.dumps(outcome), file=lines)
    finally:
        os._exit(1)
