"""For testing agents without a model."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

import smolagents

__all__ = ["ScriptedModel"]


class ScriptedModel(smolagents.Model):  # type: ignore[misc]
    """A model that answers with the given code actions, in order. A planning step spends none.

    `calls` counts every call. Raises `RuntimeError` when it is called with no action left.
    """

    def __init__(self, *actions: str) -> None:
        super().__init__(model_id="scripted")
        self.calls = 0
        self._actions = deque(actions)

    def generate(
        self,
        messages: list[Any],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, Any] | None = None,
        tools_to_call_from: list[Any] | None = None,
        **kwargs: Any,
    ) -> smolagents.ChatMessage:
        """The next action, as a message. Raises `RuntimeError` if there is none."""
        text = self._next_text(stop_sequences or [], response_format)
        usage = smolagents.TokenUsage(input_tokens=0, output_tokens=0)
        return smolagents.ChatMessage(role=smolagents.MessageRole.ASSISTANT, content=text, token_usage=usage)

    def generate_stream(self, *args: Any, **kwargs: Any) -> Iterator[smolagents.ChatMessageStreamDelta]:
        """The next action, line by line. Raises `RuntimeError` if there is none."""
        for line in self.generate(*args, **kwargs).content.splitlines(keepends=True):
            yield smolagents.ChatMessageStreamDelta(content=line)

    def _next_text(self, stop_sequences: list[str], response_format: dict[str, Any] | None) -> str:
        self.calls += 1
        if "<end_plan>" in stop_sequences:
            return "Follow the script."
        if not self._actions:
            raise RuntimeError(f"The ScriptedModel has run out of actions, at call {self.calls}.")
        code = self._actions.popleft()
        if response_format:
            return json.dumps({"thought": "The next action.", "code": code})
        opening, closing = ("<code>", "</code>") if "</code>" in stop_sequences else ("```python", "```")
        return f"Thought: the next action.\n{opening}\n{code}\n{closing}"
