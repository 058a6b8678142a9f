"""The kernel's side of each request."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._wire import messages
from ..._wire.messages import Reply, Request
from ..._wire.parsing import dump_json
from ..._wire.values.format import Allowance
from . import spawning
from .actions import Actions
from .answers import Answers
from .figures import Figures
from .host_calls import HostCalls
from .import_hooks import own_imports
from .inventory import take_inventory
from .jupyter import send_displays
from .path_files import PathFiles
from .signals import interruptible
from .snapshots import Snapshots
from .sources import Sources
from .tools import Tools, survey
from .variables import Variables


class Requests:
    """Performs the requests that the supervisor passes on to the kernel."""

    def __init__(self, shell: Any, state: Path, work: Path, calls: socket.socket) -> None:
        self._shell = shell
        self._work = work
        self._answers = Answers()
        self._figures = Figures()
        self._path_files = PathFiles()
        self._host = HostCalls(calls)
        self._sources = Sources(shell.user_ns, state, work)
        self._actions = Actions(shell, self._answers, self._sources, str(work))
        self._variables = Variables(shell.user_ns, state / "variables")
        self._tools = Tools(shell.user_ns, state / "tools", self._host, self._answers)
        self._snapshots = Snapshots(shell.user_ns, lambda: self._tools.bound, self._sources, self._actions.hooks)
        shell.user_ns["__spec__"] = spawning.main_spec(self._snapshots.save_for_child, work)

    def handle(self, data: bytes) -> bytes:
        request = messages.unpack_command(data)
        assert isinstance(request, Request)
        try:
            reply = self._perform(request)
        except BaseException as error:
            reply = messages.error_reply(error)
        return messages.pack(replace(reply, id=request.id))

    def _perform(self, request: Request) -> Reply:
        self._path_files.read_new()
        if request.op == "execute":
            return self._execute(request)
        if request.op == "snapshot":
            return self._snapshot(**request.args)
        if request.op == "restore":
            return Reply("ok", body=dump_json(self._snapshots.load(**request.args)))
        return self._define(request)

    def _define(self, request: Request) -> Reply:
        args = request.args
        with interruptible(), own_imports():
            if request.op == "tools":
                return Reply("ok", body=dump_json(self._tools.define(args["definitions"])))
            if request.op == "survey":
                return Reply("ok", body=dump_json(survey(**args)))
            if request.op == "inventory":
                return Reply("ok", body=dump_json(take_inventory(self._work, **args)))
            if request.op == "variables":
                self._variables.define(args["sizes"], request.body)
            else:
                self._answers.allowance = Allowance(**args["answer"])
                self._host.allowance = Allowance(**args["arguments"])
                self._figures.allowance = self._host.allowance
                send_displays(self._shell, self._figures.display, images=self._figures.allowance.rich)
                self._host.max_calls = args["limits"]["host_tool_calls"]
                self._variables.restore(args["reset"])
                self._tools.bind(args["tools"])
        return Reply("ok")

    def _execute(self, request: Request) -> Reply:
        with own_imports():
            self._variables.restore(request.args["reset"])
        self._tools.bind(request.args["tools"])
        _return_to_remade_folder(self._work)
        source = str(request.body, "utf-8", "surrogatepass")
        self._snapshots.surroundings.note(source)
        with self._host.open_for(request.id, request.args["concurrency"]):
            reply = self._actions.run(source)
        for name in self._tools.displaced():
            print(f"[{name} is a tool, so it has been put back. Keep your own values under other names.]")
        if figures := self._figures.take():
            return replace(reply, split=len(figures), body=figures + reply.body)
        return reply

    def _snapshot(self, reset: list[str], **options: Any) -> Reply:
        _return_to_remade_folder(self._work)
        with interruptible(), own_imports():
            self._variables.restore(reset)
        return Reply("ok", body=dump_json(self._snapshots.save(**options)))


def _return_to_remade_folder(work: Path) -> None:
    """If the code has deleted the folder that it was in, go back to the working folder."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with suppress(OSError):
            work.mkdir(exist_ok=True)
            os.chdir(work)
