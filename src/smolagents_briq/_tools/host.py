"""Serving the sandbox's calls to tools that stay in this process. Their arguments are untrusted."""

from __future__ import annotations

from typing import Any

import anyio

from .._concurrency.threads import call_user, in_thread
from .._core.session import Session
from .._errors import ProtocolError
from .._operations.variables import decode, encode
from .._telemetry import logger
from .._wire import exceptions
from .._wire.messages import ToolCall, ToolResult
from .._wire.text import DETAIL_CHARS, clip
from .arguments import bind
from .excerpts import excerpt


class HostTools:
    """The tools that the sandbox may call in this process. Each call's arguments are checked first."""

    def __init__(self, session: Session, concurrency: int) -> None:
        self.concurrency = concurrency
        self.offered: dict[str, Any] = {}
        self._withdrawn: set[str] = set()
        self._session = session

    def offer(self, tools: dict[str, Any]) -> None:
        self._withdrawn = (self._withdrawn | self.offered.keys()) - tools.keys()
        self.offered = tools

    @property
    def may_be_called(self) -> bool:
        return bool(self.offered or self._withdrawn)

    async def serve(self, call: ToolCall) -> ToolResult:
        """Call the tool once, and return its result or its exception."""
        limits, recorder = self._session.limits, self._session.recorder
        if call.name in self._withdrawn:  # Honest code may have kept it under another name.
            return self._failure(NameError(f"The tool {call.name} is no longer available."))
        if call.name not in self.offered:
            raise ProtocolError(f"The sandbox called {call.name!r}, which is not among the host_tools.")
        try:
            arguments = await decode(call.body, self._session.arguments)
        except ImportError as error:
            return self._failure(error)
        match arguments:
            case [list(args), dict(kwargs)] if all(type(name) is str for name in kwargs):
                pass
            case _:
                raise ProtocolError("The sandbox's arguments for a host tool are malformed.")
        try:
            with (
                recorder.span("host_tool", tool=call.name),
                recorder.recording("tool", name=call.name, arguments={}) as details,
            ):
                result = await self._call(call.name, args, kwargs, details)
            body, needs = await in_thread(encode, result, f"The result of {call.name}", limits.transfer_bytes)
        except (Exception, SystemExit) as error:
            logger.debug("Sandbox %s: host tool %s raised %s", self._session.sandbox.label, call.name, type(error))
            return self._failure(error)
        return ToolResult(needs=needs, body=body)

    async def _call(self, name: str, args: list[Any], kwargs: dict[str, Any], details: dict[str, Any]) -> Any:
        tool, timeout = self.offered[name], self._session.limits.host_tool_timeout
        with anyio.move_on_after(timeout):
            arguments = await bind(name, tool, args, kwargs)
            if self._session.recorder.is_observed:
                details["arguments"] = await in_thread(excerpt, arguments, self._session.redact)
            return await call_user(lambda: tool(**arguments))
        raise TimeoutError(f"{name} did not return in {timeout:g} s (host_tool_timeout), and may still be running.")

    def _failure(self, error: BaseException) -> ToolResult:
        message = clip(self._session.redact(str(error)), DETAIL_CHARS)
        return ToolResult(error=exceptions.describe(error, message))
