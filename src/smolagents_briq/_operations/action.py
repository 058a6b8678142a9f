"""One action: following it while it runs, and turning its last reply into a result or an error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import anyio
from PIL.Image import Image
from smolagents.local_python_executor import CodeOutput

from .._concurrency.threads import call_user
from .._core.lifecycle import Trigger
from .._core.session import VARIABLES_FROM_SNAPSHOT, VARIABLES_GONE, Session
from .._errors import (
    CodeError,
    ExecutionInterrupted,
    ExecutionTimeout,
    KernelDied,
    OutputLimitError,
    ProtocolError,
)
from .._telemetry import logger
from .._wire.messages import BATCH_BYTES, Reply, Request, ToolCall, ToolResult
from .._wire.parsing import Buffer
from .._wire.text import DETAIL_CHARS, TRACEBACK_CHARS, clip
from .advice import Advisor
from .variables import decode

OnOutput = Callable[[str], object]

_CALLBACK_GRACE = 5.0
_UTF8_BYTES = 4  # the most that one character takes
_RESTARTED = "[The kernel was restarted: variables, imports and functions from earlier actions are gone.]\n"
_RESUMED = "[The kernel was restarted from the last snapshot: later variables, imports and functions are gone.]\n"


class ToolServer(Protocol):
    """Whoever answers an action's calls to host tools."""

    concurrency: int

    @property
    def may_be_called(self) -> bool: ...

    async def serve(self, call: ToolCall) -> ToolResult: ...


class Action:
    """One run of a piece of code. It passes on what the code prints, and serves its calls to host tools."""

    def __init__(
        self,
        executor: object,
        session: Session,
        host_tools: ToolServer,
        advisor: Advisor,
        timeout: float,
        on_output: OnOutput | None,
    ) -> None:
        self.executor = executor
        self.concurrency = host_tools.concurrency
        self.wants_text = on_output is not None
        self.figures: list[Image] = []
        self.interrupt = anyio.CancelScope()
        self._session = session
        self._host_tools = host_tools
        self._advisor = advisor
        self._timeout = timeout
        self._on_output = on_output
        self._callback_seconds = timeout + _CALLBACK_GRACE
        self._has_callback_failed = False

    async def run(self, code: bytes) -> CodeOutput:
        session = self._session
        args = {"tools": session.tools, "reset": list(session.resets), "concurrency": self.concurrency}
        request = Request("execute", args, self._timeout, body=code)
        max_body = max(session.answer.max_bytes, _UTF8_BYTES * TRACEBACK_CHARS)
        if self._host_tools.may_be_called:
            max_body = max(max_body, session.arguments.max_bytes, BATCH_BYTES)
        session.sandbox.take_notice()  # What was refused before now was not this action's doing.
        if session.answer.rich:
            max_body += session.arguments.max_bytes  # for the figures
        reply = await session.act(request, max_body, self, self.interrupt)
        if reply.split:
            self.figures = await self._decode_figures(reply.body[: reply.split])
            reply = replace(reply, body=reply.body[reply.split :])
        return await self._conclude(reply)

    async def on_call(self, call: ToolCall) -> ToolResult:
        return await self._host_tools.serve(call)

    async def on_text(self, text: str) -> None:
        if self._on_output is None:
            return
        started = anyio.current_time()
        with anyio.move_on_after(self._callback_seconds) as deadline:
            try:
                await call_user(self._on_output, text)
            except (Exception, SystemExit):
                if not self._has_callback_failed:
                    logger.exception("Sandbox %s: on_output failed", self._session.sandbox.label)
                self._has_callback_failed = True
        self._callback_seconds -= anyio.current_time() - started
        if deadline.cancelled_caught:
            logger.warning(
                "Sandbox %s: on_output is too slow, and gets no more of this action",
                self._session.sandbox.label,
            )
            self._on_output = None

    async def _conclude(self, reply: Reply) -> CodeOutput:
        session, budget = self._session, self._session.limits.output_chars
        error_chars = 0 if reply.status == "ok" else DETAIL_CHARS
        if len(reply.logs) + len(reply.result or "") > budget + error_chars:
            raise ProtocolError("The sandbox's output is over its limit.")
        traceback = ""
        if reply.status == "error":
            traceback = session.redact(str(reply.body, "utf-8", "replace") or reply.result or reply.name)
        notes = await self._notes(reply, traceback)
        logs = reply.logs
        if session.must_report_restart and not reply.kernel_lost:
            logs = (_RESUMED if session.has_snapshot else _RESTARTED) + logs
        session.must_report_restart = False
        if notes and reply.status != "error":
            logs += f"{notes}\n"
        if logs != reply.logs:
            logs = clip(logs, max(0, budget - len(reply.result or "")))
        if reply.status == "ok":
            return CodeOutput(output=reply.result, logs=logs, is_final_answer=False)
        if reply.status == "final":
            return CodeOutput(output=await self._answer(reply, logs), logs=logs, is_final_answer=True)
        if reply.status == "error":
            kind = OutputLimitError if reply.failure == "output_limit" else CodeError
            raise kind(
                session.redact(reply.result or reply.name) + notes, name=reply.name, traceback=traceback, logs=logs
            )
        self._raise_cut_short(reply, logs)

    async def _notes(self, reply: Reply, traceback: str) -> str:
        """What the sandbox had to do with a failure, on a line of its own for each cause."""
        notice = self._session.sandbox.take_notice()
        notes = [] if notice in reply.logs + (reply.result or "") else [notice]
        if reply.status in ("ok", "error"):
            notes += await self._advisor.advise(reply.logs, traceback, notice)
        return self._session.redact("".join(f"\n[{note}]" for note in notes))

    async def _decode_figures(self, data: Buffer) -> list[Image]:
        with suppress(ImportError):  # An image needs only Pillow, which smolagents requires.
            figures = await decode(data, self._session.arguments)
            if isinstance(figures, list) and all(isinstance(figure, Image) for figure in figures):
                return figures
        raise ProtocolError("The sandbox sent figures that are not images.")

    async def _answer(self, reply: Reply, logs: str) -> Any:
        try:
            return await decode(reply.body, self._session.answer)
        except ImportError as error:
            text = f"The host cannot take this answer: {error}. Return lists and dicts instead."
            raise CodeError(text, name=type(error).__name__, traceback=text, logs=logs) from None

    def _raise_cut_short(self, reply: Reply, logs: str) -> NoReturn:
        session = self._session
        if not session.recover:
            outlook = "The executor is now unusable; one made with recover=True would go on."
        elif reply.kernel_lost:
            outlook = VARIABLES_FROM_SNAPSHOT if session.has_snapshot else VARIABLES_GONE
        else:
            outlook = "Variables are kept."
        if reply.status == "died":
            session.fail(Trigger.KERNEL_DIED, KernelDied(f"{session.detail(reply.result)} {outlook}", logs=logs))
        if reply.status == "timeout":
            text = f"The action timed out after {self._timeout:g} s (execution_timeout) and was stopped."
            session.fail(Trigger.TIMED_OUT, ExecutionTimeout(f"{text} Do less in one action. {outlook}", logs=logs))
        if not self.interrupt.cancel_called:
            raise ProtocolError("The sandbox stopped an action that nobody interrupted.")
        session.fail(Trigger.INTERRUPTED, ExecutionInterrupted(f"The action was interrupted. {outlook}", logs=logs))
