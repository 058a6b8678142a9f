"""The errors. CodeAgent shows the model only `str(error)`, so each text must be enough to act on."""

from __future__ import annotations


class ExecutorError(RuntimeError):
    """The base of this library's errors. `logs` is what the action printed, where that is known."""

    logs = ""

    def __init__(self, message: str = "", *, logs: str = "") -> None:
        super().__init__(message)
        self.logs = logs


class CodeError(ExecutorError):
    """The code raised the exception `name`, or its answer was refused. The executor is still ready."""

    def __init__(self, message: str = "", *, name: str = "", traceback: str = "", logs: str = "") -> None:
        super().__init__(message, logs=logs)
        self.name = name
        self.traceback = traceback


class OutputLimitError(CodeError):
    """A final answer, or the arguments of a host tool, went over a limit. Long logs are cut instead."""


class ExecutionTimeout(ExecutorError, TimeoutError):
    """An action outlived `execution_timeout`, or a transfer `transfer_timeout`, and was stopped."""


class ExecutionInterrupted(ExecutorError):
    """`interrupt()` stopped the action. A cancelled caller gets its cancellation instead."""


class KernelDied(ExecutorError):
    """The kernel exited or was killed, or the sandbox lost it in a sleep or restart."""


class TransportError(ExecutorError):
    """A reply was lost, or the sandbox is gone or stays unreachable."""


class ProtocolError(ExecutorError, ValueError):
    """A reply was malformed, oversize or forged. Nothing more from that sandbox is believed."""


class SetupError(ExecutorError):
    """The sandbox or its kernel could not be set up, or packages could not be installed."""


class ExecutorUnusable(ExecutorError):
    """The executor or pool cannot take this call: it is not started, or is poisoned or closed."""


class PoolTimeout(ExecutorError, TimeoutError):
    """No executor became free within the `timeout` of a lease."""


def raise_with_cleanup(first: BaseException | None, cleanup: Exception) -> None:
    """Report a failed cleanup without hiding `first`. If this returns, the caller re-raises `first`."""
    if first is None:
        raise cleanup
    if isinstance(first, Exception):
        raise ExceptionGroup("cleanup failed after another error", [first, cleanup]) from None
    # In a group, a cancellation would go unrecognised by asyncio.timeout.
    first.add_note("\n".join([f"Cleanup failed as well: {cleanup!r}", *getattr(cleanup, "__notes__", ())]))
