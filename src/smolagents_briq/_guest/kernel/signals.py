"""Signals reach the code while it runs, and never the kernel's own machinery."""

from __future__ import annotations

import faulthandler
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType
from typing import Any

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_NAMES = ("ALRM", "VTALRM", "PROF", "CHLD", "USR1", "USR2", "TERM", "HUP", "QUIT", "PIPE", "IO", "XCPU")
_SIGNALS = [signal.Signals[f"SIG{name}"] for name in _NAMES]


class Interrupts:
    """The handler of SIGINT. It raises KeyboardInterrupt until it is closed, and always notes the arrival."""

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
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        yield handler
    finally:
        handler.is_open = False
        signal.signal(signal.SIGINT, handler)  # the code may have set its own


class Hooks:
    """The code's signal handlers and trace functions, which are set aside between its actions."""

    def __init__(self) -> None:
        self.handlers: dict[signal.Signals, Any] = {}
        self._trace: Any = None
        self._profile: Any = None

    def resume(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if self._trace:
            sys.settrace(self._trace)
        if self._profile:
            sys.setprofile(self._profile)

    def suspend(self) -> None:
        """Timers are cancelled instead: an action's alarm must not go off in a later one."""
        for timer in _TIMERS:
            signal.setitimer(timer, 0)
        faulthandler.cancel_dump_traceback_later()
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self.handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
        for number in self.handlers:
            signal.signal(number, _ignore)
        self._trace, self._profile = _if_python(sys.gettrace()), _if_python(sys.getprofile())
        if self._trace:
            sys.settrace(None)
        if self._profile:
            sys.setprofile(None)


def _ignore(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not inherited by child processes, and lets them be waited for."""


def _if_python(hook: object) -> object:
    """A hook that is written in C, as cProfile's, cannot be put back, and does no harm."""
    return hook if isinstance(hook, FunctionType | MethodType) else None
