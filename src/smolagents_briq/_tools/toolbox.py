"""Deciding how each tool reaches the code, and refusing those that would not behave as they do on the host."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from smolagents import Tool

from .._backends.protocol import Backend
from .._concurrency.tasks import run_together
from .._concurrency.threads import in_thread
from .._core.owner import SandboxOwner
from .._errors import ProtocolError
from .._wire.messages import Request
from .._wire.parsing import Malformed, expect, parse_json
from .._wire.text import printable
from .environment import ToolEnvironment
from .host import HostTools
from .packing import PackedTool, is_stock_answer, pack_proxy, pack_source
from .stand_ins import StandIn, stand_in_for
from .syntax import Locator, NotPortable


class Toolbox:
    """The tools of one executor. A set of them takes effect whole, or is refused and replaces none."""

    def __init__(
        self, owner: SandboxOwner, backend: Backend, host_tools: Iterable[object], concurrency: int
    ) -> None:
        self.on_host = HostTools(owner.session, concurrency)
        self.environment = ToolEnvironment(owner.session)
        self._owner = owner
        self._backend = backend
        self._session = owner.session
        self._host_names = names_of(host_tools)
        self._stand_ins: dict[int, StandIn] = {}  # by the id of the tool, which its stand-in keeps alive
        self._fingerprints: dict[str, dict[str, Any]] = {}  # of the copies built in the sandbox, by digest

    async def send(self, tools: Mapping[str, Any], requested_packages: list[str]) -> None:
        """Raises one `ValueError` that names every tool that cannot run in the sandbox."""
        tools = {name: self._adapt(name, tool) for name, tool in tools.items()}
        on_host = {name: tool for name, tool in tools.items() if name in self._host_names}
        _warn_of_unknown_names(self._host_names - on_host.keys())
        packed, reasons = await in_thread(self._pack, tools)
        reasons |= await self.environment.prepare(packed, requested_packages)
        reasons |= await self._build({name: tool for name, tool in packed.items() if name not in reasons})
        if reasons:
            raise _refusal({name: reasons[name] for name in tools if name in reasons})
        await self._prepare_stand_ins(on_host.values())
        replaced = tools.keys() | self.on_host.offered.keys()
        kept = {name: digest for name, digest in self._session.tools.items() if name not in replaced}
        self._session.tools = kept | {name: tool.digest for name, tool in packed.items()}
        self.on_host.offer(on_host)

    def _adapt(self, name: str, tool: Any) -> Any:
        """The tool, or its stand-in if calling it in this process would run a model's code here."""
        if isinstance(tool, Tool) and name not in self._host_names:
            return tool
        if stand_in := stand_in_for(tool, self._owner, self._backend):
            return self._stand_ins.setdefault(id(tool), stand_in)
        if not isinstance(tool, Tool):
            raise ValueError(f"{name} is a {type(tool).__name__}, not a smolagents Tool. Make it one with @tool.")
        return tool

    async def _prepare_stand_ins(self, offered: Iterable[object]) -> None:
        """Start the sandboxes of those that are offered, and give up the others'."""
        wanted = {tool for tool in offered if isinstance(tool, StandIn)}
        await run_together([stand_in.prepare for stand_in in wanted])
        for key in [key for key, stand_in in self._stand_ins.items() if stand_in not in wanted]:
            self._stand_ins.pop(key).withdraw()

    def _pack(self, tools: Mapping[str, Any]) -> tuple[dict[str, PackedTool], dict[str, str]]:
        """The tools that can be packed, and the reason for each that cannot."""
        packed, reasons, locator = {}, {}, Locator()
        for name, tool in tools.items():
            if name in self._host_names:
                packed[name] = pack_proxy(name, tool)
            elif isinstance(tool, StandIn):
                reasons[name] = f"it is {tool.kind}"
            elif not (name == "final_answer" and is_stock_answer(tool)):  # The kernel has the stock one built in.
                try:
                    packed[name] = pack_source(name, tool, locator)
                except NotPortable as reason:
                    reasons[name] = str(reason)
        return packed, reasons

    async def _build(self, tools: dict[str, PackedTool]) -> dict[str, str]:
        """Have the sandbox build the tools that are new to it, and return why a copy is not to be used."""
        new = {tool.digest: tool.definition for tool in tools.values() if tool.digest not in self._fingerprints}
        failures = await self._define(new) if new else {}
        reasons = {}
        for name, tool in tools.items():
            if tool.digest in failures:
                reasons[name] = f"building it there raised {self._session.detail(failures[tool.digest])}"
            elif differences := tool.differences(self._fingerprints[tool.digest]):
                listed = printable(", ".join(differences)[:150])
                reasons[name] = (
                    f"a new one made there with no arguments may differ in {listed} "
                    "(attributes are never copied in)"
                )
        return reasons

    async def _define(self, definitions: dict[str, Any]) -> dict[str, str]:
        """Keep the fingerprint of each tool that was built, and return the errors of the rest, by digest."""
        session = self._session
        reply = await session.request(
            Request("tools", {"definitions": definitions}, session.limits.transfer_timeout)
        )
        if reply.status != "ok":
            return dict.fromkeys(definitions, f"{reply.name}: {reply.result}")
        failures = {}
        try:
            reports = expect(parse_json(reply.body), dict)
            for digest in definitions:
                report = reports.get(digest)
                if isinstance(report, str):
                    failures[digest] = printable(report)
                else:
                    self._fingerprints[digest] = expect(report, dict)
        except Malformed as error:
            raise ProtocolError(f"The sandbox's report on the tools is malformed: {error}.") from None
        return failures


def names_of(host_tools: Iterable[object]) -> frozenset[str]:
    if isinstance(host_tools, str) or not isinstance(host_tools, Iterable):
        raise TypeError(
            f"host_tools is a list of names or tools: write [{getattr(host_tools, 'name', host_tools)!r}]"
        )
    names = [getattr(each, "name", each) for each in host_tools]
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise TypeError(f"host_tools must hold tools, managed agents or their names, not {names!r}")
    return frozenset(map(str, names))


def _warn_of_unknown_names(names: Iterable[str]) -> None:
    if listed := ", ".join(sorted(names)):
        warnings.warn(f"host_tools names {listed}, which the agent does not have.", stacklevel=1)


def _refusal(reasons: dict[str, str]) -> ValueError:
    """One line for each reason, and then the remedy for all of them."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    lines = [
        f"The tool {' and the tool '.join(names)} cannot run in the sandbox, because {reason.rstrip()}"
        for reason, names in names_by_reason.items()
    ]
    pronoun = "it" if len(reasons) == 1 else "them"
    lines.append(f"To run {pronoun} in this process instead, pass host_tools={list(reasons)!r} to the executor.")
    return ValueError("\n".join(lines))
