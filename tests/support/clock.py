"""A clock for retries and for the stand-in's outages, on which waiting takes no real time."""

import time

import anyio.lowlevel


class VirtualClock:
    """Real time, plus all the pauses that were skipped."""

    def __init__(self):
        self._skipped = 0.0

    def now(self):
        return time.monotonic() + self._skipped

    def skip(self, seconds):
        self._skipped += seconds

    def wait(self, seconds, wake):
        if not wake.is_set():
            self.skip(seconds)

    async def sleep(self, seconds):
        self.skip(seconds)
        await anyio.lowlevel.checkpoint()


CLOCK = VirtualClock()
