"""Putting a sandbox's description in an agent's system prompt.

It changes the finished text. The agent's templates and its list of imports stay, since `agent.save()` records them.
"""

from __future__ import annotations

from collections.abc import Callable

from smolagents import MultiStepAgent

from .._errors import ExecutorUnusable
from .._executors.blocking import BlockingExecutor, describe_settings

_RULE_ON_IMPORTS = "You can use imports in your code, but only from the following list of modules: "
_ANY_PACKAGE = "You can import from any package you want."  # what smolagents puts for the list, if that has "*"
_LAST_LINE = "Now Begin!"


def with_description(agent: MultiStepAgent, executor: BlockingExecutor) -> Callable[[], str]:
    """A stand-in for `initialize_system_prompt`, which smolagents calls once at the start of each run."""
    render = agent.initialize_system_prompt

    def render_with_description() -> str:
        prompt = _without_rule_on_imports(render(), getattr(agent, "authorized_imports", None))
        try:
            description = executor.describe()
        except ExecutorUnusable:  # This is the event loop's thread, or else the run will be refused next.
            description = describe_settings(executor)
        body, last_line, rest = prompt.rpartition(_LAST_LINE)
        if last_line and not rest.strip():
            return f"{body}{description}\n\n{last_line}{rest}"
        return f"{prompt}\n\n{description}"

    return render_with_description


def _without_rule_on_imports(prompt: str, imports: list[str] | None) -> str:
    if not imports:
        return prompt
    listed = _ANY_PACKAGE if "*" in imports else str(imports)
    prompt = prompt.replace(_RULE_ON_IMPORTS + listed, "You can import any module that is installed.")
    return prompt.replace(str(imports), "any module that is installed")  # A custom template has its own sentence.
