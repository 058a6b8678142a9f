"""A managed agent as a host tool. Importing this module teaches `_tools`, which knows no agent, to call one."""

from __future__ import annotations

from typing import Any

from smolagents import MultiStepAgent

from .._tools.host import call_tool
from .runs import Run


@call_tool.register(MultiStepAgent)
async def _call_agent(agent: MultiStepAgent, arguments: dict[str, Any]) -> Any:
    run = Run(agent)  # Unlike a plain thread, a run can be stopped.
    await run.start(lambda: agent(**arguments))
    return await run.result()
