"""Deciding how each tool reaches the code, and refusing those that would not behave as they do here."""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from smolagents import CodeAgent, FinalAnswerTool, LocalPythonExecutor, MultiStepAgent, Tool

from .._core.session import Session
from .._errors import ProtocolError, Refused
from .._operations.packages import need_of_module
from .._runs import ungated
from .._threads import in_thread
from .._wire.fingerprints import DESCRIPTION, fingerprint
from .._wire.messages import Request
from .._wire.parsing import Malformed, expect, parse_json, printable
from .host import HostTools, inputs_of
from .source import NotPortable, ToolSource


@dataclass
class PackedTool:
    """A tool, packed for the sandbox."""

    definition: dict[str, Any]
    needs: list[list[str]] = field(default_factory=list)
    fingerprint: dict[str, str | None] = field(default_factory=dict)  # which the sandbox's copy must match
    set_by_setup: dict[str, bool] = field(default_factory=dict)  # by attribute, whether `setup` also reads it

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.definition).encode()).hexdigest()[:32]


class Toolbox:
    """An executor's tools. A set of them takes effect whole, or is refused and changes nothing."""

    def __init__(self, session: Session, host_tools: Iterable[object]) -> None:
        self.on_host = HostTools(session)
        self._session = session
        self._host_names = _names_of(host_tools)
        self._fingerprints: dict[str, dict[str, Any]] = {}  # of the tools built in the sandbox, by digest

    async def send(self, tools: Mapping[str, Any]) -> None:
        tools = dict(tools)
        on_host = {name: tool for name, tool in tools.items() if name in self._host_names}
        _warn(on_host, self._host_names)
        packed_tools = await in_thread(_pack_all, tools, on_host)
        await self._define([packed for packed in packed_tools.values() if packed.digest not in self._fingerprints])
        for name, packed in packed_tools.items():
            _compare(name, packed, self._fingerprints[packed.digest])
        replaced = tools.keys() | self.on_host.offered.keys()
        kept = {name: digest for name, digest in self._session.tools.items() if name not in replaced}
        self._session.tools = kept | {name: packed.digest for name, packed in packed_tools.items()}
        self.on_host.offer(on_host)

    async def _define(self, packed_tools: list[PackedTool]) -> None:
        if not packed_tools:
            return
        session, limits = self._session, self._session.limits
        needs = [need for packed in packed_tools for need in packed.needs]
        args = {"definitions": {packed.digest: packed.definition for packed in packed_tools}, "needs": needs}
        timeout = limits.transfer_timeout + (limits.install_timeout if needs else 0)
        reply = await session.request(Request("tools", args, timeout))
        if reply.status != "ok":
            names = ", ".join(packed.definition["name"] for packed in packed_tools if packed.needs or not needs)
            raise _refusal(
                names,
                f"its packages could not be installed. List the distributions that provide "
                f"{', '.join(dict.fromkeys(module or each for module, each in needs))} in additional_imports. "
                f"{session.install_error(reply)}\n"
                if reply.failure == "install"
                else session.detail(reply.result),
            )
        try:
            reports = expect(parse_json(reply.body), dict)
            for packed in packed_tools:
                report = reports.get(packed.digest)
                if isinstance(report, str):
                    reason = f"building it there raised {session.detail(printable(report))}"
                    raise _refusal(packed.definition["name"], reason)
                self._fingerprints[packed.digest] = expect(report, dict)
        except Malformed as error:
            raise ProtocolError(f"The sandbox's report on the tools is malformed: {error}.") from None


def _names_of(host_tools: Iterable[object]) -> frozenset[str]:
    if isinstance(host_tools, str) or not isinstance(host_tools, Iterable):
        raise TypeError(
            f"host_tools is a list of names or tools: write [{getattr(host_tools, 'name', host_tools)!r}]"
        )
    names = [getattr(each, "name", each) for each in host_tools]
    if not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise TypeError(f"host_tools must hold tools, managed agents or their names, not {names!r}")
    return frozenset(map(str, names))


def _warn(on_host: Mapping[str, Any], named: frozenset[str]) -> None:
    if missing := sorted(named - on_host.keys()):
        warnings.warn(f"host_tools names {', '.join(missing)}, which the agent does not have.", stacklevel=1)
    agents = [tool for tool in on_host.values() if isinstance(tool, MultiStepAgent)]
    for agent in agents:
        agents += [each for each in agent.managed_agents.values() if each not in agents]
        if isinstance(agent, CodeAgent) and isinstance(ungated(agent.python_executor), LocalPythonExecutor):
            warnings.warn(
                f"The managed agent {agent.name} runs its generated code on the host, outside any sandbox. "
                "Give it an executor of its own.",
                stacklevel=1,
            )


def _pack_all(tools: Mapping[str, Any], on_host: Mapping[str, Any]) -> dict[str, PackedTool]:
    packed_tools = {}
    for name, tool in tools.items():
        try:
            if name in on_host or not (name == "final_answer" and _is_stock_answer(tool)):  # which is built in
                packed_tools[name] = _pack(name, tool, name in on_host)
        except NotPortable as reason:
            raise _refusal(name, str(reason)) from None
    return packed_tools


def _pack(name: str, tool: Any, is_on_host: bool) -> PackedTool:
    if not isinstance(tool, Tool | MultiStepAgent):
        raise Refused(f"{name} is a {type(tool).__name__}, not a smolagents Tool. Make it one with @tool.")
    attributes = {each: getattr(tool, each, None) for each in DESCRIPTION} | {"inputs": inputs_of(tool)}
    definition = {"name": name, "attributes": json.loads(json.dumps(attributes, default=_json_default))}
    if is_on_host:
        return PackedTool({**definition, "kind": "host", "helpers": []})
    if isinstance(tool, MultiStepAgent):
        raise NotPortable("it is a managed agent")
    kind = type(tool)
    is_function = kind.__qualname__ == "tool.<locals>.SimpleTool"
    if not is_function and (required := _required_arguments(kind)):
        raise NotPortable(f"its constructor needs {', '.join(required)}, and arguments are never copied in")
    if is_function and "forward" in vars(tool):
        raise NotPortable("its forward has been replaced")
    source = ToolSource(tool, tool.forward.__wrapped__ if is_function else kind)
    definition |= {
        "kind": "function" if is_function else "class",
        "source": source.text,
        "target": source.target,
        "helpers": list(source.helpers),
    }
    needs = [need_of_module(module) for module in sorted(source.modules)]
    if is_function:
        return PackedTool(definition, needs, fingerprint(None, source.helpers))
    return PackedTool(definition, needs, fingerprint(tool, source.helpers), _set_by_setup(source.text))


def _json_default(value: object) -> object:
    """For schemas that hold more than JSON, as MCP's lazy references do."""
    return dict(value) if isinstance(value, Mapping) else str(value)


def _is_stock_answer(tool: object) -> bool:
    """By its code, since the copy in an agent loaded from a folder is a class without source."""
    code = getattr(getattr(getattr(tool, "forward", None), "__func__", None), "__code__", None)
    stock = FinalAnswerTool.forward.__code__
    return (
        code is not None
        and (code.co_code, code.co_varnames) == (stock.co_code, stock.co_varnames)
        and all(getattr(type(tool), method) is getattr(Tool, method) for method in ("__call__", "setup"))
    )


def _required_arguments(kind: type[Any]) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]


def _set_by_setup(source: str) -> dict[str, bool]:
    setups = [
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef) and node.name == "setup"
    ]
    nodes = [node for setup in setups for node in ast.walk(setup)]
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    read = {node.attr for node in attributes if isinstance(node.ctx, ast.Load) or node in updated}
    return {node.attr: node.attr in read for node in attributes if isinstance(node.ctx, ast.Store)}


def _compare(name: str, packed: PackedTool, theirs: Mapping[str, Any]) -> None:
    ours = packed.fingerprint
    differing = {each for each in {*ours, *theirs} if ours.get(each) is None or ours[each] != theirs.get(each)}
    # Ours may have been set up, and the copy has not. That is no difference, unless setup builds on the old value.
    differing -= {each for each, is_read in packed.set_by_setup.items() if not (is_read and each in theirs)}
    if differing:
        raise _refusal(
            name,
            f"a new one made there with no arguments may differ in {printable(', '.join(sorted(differing))[:150])} "
            "(attributes are never copied in)",
        )


def _refusal(name: str, reason: str) -> Refused:
    return Refused(
        f"The tool {name} cannot run in the sandbox, because {reason.rstrip()}\n"
        f"To run it in this process instead, pass host_tools=[{name!r}] to the executor."
    )
