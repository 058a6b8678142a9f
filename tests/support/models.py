import threading

from smolagents import ChatMessage, Model

from smolagents_briq.testing import ScriptedModel
from support.helpers import PATIENCE


class StuckModel(ScriptedModel):
    """Its first call waits to be released."""

    def __init__(self, *actions):
        super().__init__(*actions)
        self.entered, self.release = threading.Event(), threading.Event()

    def generate(self, *args, **kwargs):
        self.entered.set()
        assert self.release.wait(PATIENCE)
        return super().generate(*args, **kwargs)


class CallsTools(Model):
    """For a ToolCallingAgent: makes the calls in one step, and answers with what they gave."""

    def __init__(self, *calls):
        super().__init__()
        self.calls = calls

    def generate(self, messages, **options):
        answer = [("final_answer", {"answer": messages[-1].content[0]["text"]})]
        calls = [
            {"id": str(number), "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(self.calls if messages[-1].role == "user" else answer)
        ]
        return ChatMessage("assistant", tool_calls=calls)
