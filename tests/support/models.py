import threading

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
