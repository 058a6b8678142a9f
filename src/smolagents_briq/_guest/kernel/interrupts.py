"""SIGINT raises KeyboardInterrupt in the code, and never in the kernel's own machinery."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    def __init__(self) -> None:
        self.is_open = True
        self.arrived = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.arrived = True
        if self.is_open:
            raise KeyboardInterrupt


@contextmanager
def interruptible() -> Iterator[Interrupts]:
    handler = Interrupts()
    try:
        signal.signal(signal.SIGINT, handler)
        yield handler
    finally:
        handler.is_open = False
        signal.signal(signal.SIGINT, handler)  # the code may have set its own
