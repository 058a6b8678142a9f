"""The kernel's side of each request."""

from __future__ import annotations

import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._wire import messages
from ..._wire.messages import Reply, Request
from ..._wire.parsing import dump_json, printable
from ..._wire.text import DETAIL_CHARS, clip
from ..._wire.values.format import Allowance
from .actions import Actions
from .answers import Answers
from .host_calls import HostCalls
from .interrupts import interruptible
from .tools import Tools, survey
from .variables import Variables


class Requests:
    def __init__(self, shell: Any, home: str, calls: socket.socket) -> None:
        self._answers = Answers()
        self._host = HostCalls(calls)
        self._actions = Actions(shell, self._answers)
        self._variables = Variables(shell.user_ns, Path(home, "variables"))
        self._tools = Tools(shell.user_ns, Path(home, "tools"), self._host, self._answers)

    def handle(self, data: bytes) -> bytes:
        request = messages.unpack_command(data)
        assert isinstance(request, Request)
        try:
            reply = self._execute(request) if request.op == "execute" else self._define(request)
        except BaseException as error:
            text = clip(printable(str(error)), DETAIL_CHARS)
            reply = Reply("error", name=type(error).__name__, result=text)
        return messages.pack(replace(reply, id=request.id))

    def _define(self, request: Request) -> Reply:
        args = request.args
        with interruptible():
            if request.op == "tools":
                return Reply("ok", body=dump_json(self._tools.define(args["definitions"])))
            if request.op == "survey":
                return Reply("ok", body=dump_json(survey(**args)))
            if request.op == "variables":
                self._variables.define(args["sizes"], request.body)
            else:
                self._answers.allowance = Allowance(**args["answer"])
                self._host.allowance = Allowance(**args["arguments"])
                self._host.max_calls = args["limits"]["host_tool_calls"]
                self._variables.restore(args["reset"])
                self._tools.bind(args["tools"])
        return Reply("ok")

    def _execute(self, request: Request) -> Reply:
        self._variables.restore(request.args["reset"])
        self._tools.bind(request.args["tools"])
        with self._host.open_for(request.id):
            reply = self._actions.run(str(request.body, "utf-8", "surrogatepass"))
        for name in self._tools.displaced():
            print(f"[{name} is a tool, so it has been put back. Keep your own values under other names.]")
        return reply
