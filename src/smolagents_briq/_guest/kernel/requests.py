"""The kernel's side of each request."""

from __future__ import annotations

import importlib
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
from .. import processes
from . import spawning, standby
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
        self._state = state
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

    def handle(self, data: bytes) -> bytes | None:
        request = messages.unpack_command(data)
        assert isinstance(request, Request)
        try:
            reply = self._perform(request)
        except BaseException as error:
            reply = messages.error_reply(error)
        return None if reply is None else messages.pack(replace(reply, id=request.id))

    def _perform(self, request: Request) -> Reply | None:
        self._path_files.read_new()
        if request.op == "execute":
            return self._execute(request)
        if request.op == "snapshot":
            return self._snapshot(**request.args)
        if request.op == "restore":
            return self._restore(**request.args)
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

    def _restore(self, wants_standby: bool, **options: Any) -> Reply | None:
        """Return None in a standby, when it has become the kernel."""
        if not wants_standby:
            return Reply("ok", body=dump_json(self._snapshots.load(**options)))
        with socket.socket(fileno=socket.recv_fds(self._host.supervisor, 1, 1)[1][0]) as control:
            self._actions.close_loop()
            descriptors = processes.open_descriptors()
            outcome = self._snapshots.load(**options)
            has_leftovers = processes.open_descriptors() != descriptors or processes.has_children()
            if outcome["can_repeat"] and not has_leftovers:
                if standby.fork(control):
                    self._stand_by(control, outcome["is_seeded"])
                    return None
                outcome["has_standby"] = not standby.has_other_threads()
        return Reply("ok", body=dump_json(outcome))

    def _stand_by(self, control: socket.socket, is_seeded: bool) -> None:
        try:
            self._shell.kernel.stop_listening_in_fork()
            self._host.supervisor.close()
            folder = os.getcwd()
            self._host.connect(standby.wait_for_turn(control, is_seeded))
            os.chdir(self._state)
            self._shell.kernel.listen()
            os.chdir(folder)  # It may have been removed and made again.
            importlib.invalidate_caches()
        except BaseException:  # The supervisor then starts another kernel, which loads the snapshot.
            os._exit(1)


def _return_to_remade_folder(work: Path) -> None:
    """If the code has deleted the folder that it was in, go back to the working folder."""
    try:
        os.getcwd()
    except FileNotFoundError:
        with suppress(OSError):
            work.mkdir(exist_ok=True)
            os.chdir(work)
