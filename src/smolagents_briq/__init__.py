"""Run a smolagents `CodeAgent`'s code in a sandboxed Jupyter kernel, on briq or on this machine."""

from ._agents import hosting as _hosting  # noqa: F401 (it registers the stand-ins for agents as host tools)
from ._agents.callbacks import attach_figures, stop_when_poisoned
from ._agents.running import run_agent, stream_agent
from ._agents.sandboxing import sandboxed
from ._backends.briq.backend import BriqBackend
from ._backends.briq.sweep import sweep
from ._backends.command.backend import CommandBackend
from ._backends.local.backend import LocalBackend
from ._backends.usage import Usage
from ._backends.variables import Secret
from ._core.events import Event
from ._core.lifecycle import Lifecycle
from ._errors import (
    CodeError,
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorError,
    ExecutorUnusable,
    KernelDied,
    OutputLimitError,
    PoolTimeout,
    ProtocolError,
    SetupError,
    TransportError,
)
from ._executors.public import AsyncBriqExecutor, BriqExecutor, calling_executor
from ._limits import Limits
from ._operations.review.changes import Changes
from ._operations.snapshots import Snapshot
from ._pool.ledger import PoolStats
from ._pool.pool import ExecutorPool

__all__ = [
    "AsyncBriqExecutor",
    "BriqBackend",
    "BriqExecutor",
    "Changes",
    "CodeError",
    "CommandBackend",
    "Event",
    "ExecutionInterrupted",
    "ExecutionTimeout",
    "ExecutorError",
    "ExecutorPool",
    "ExecutorUnusable",
    "KernelDied",
    "Lifecycle",
    "Limits",
    "LocalBackend",
    "OutputLimitError",
    "PoolStats",
    "PoolTimeout",
    "ProtocolError",
    "Secret",
    "SetupError",
    "Snapshot",
    "TransportError",
    "Usage",
    "attach_figures",
    "calling_executor",
    "run_agent",
    "sandboxed",
    "stop_when_poisoned",
    "stream_agent",
    "sweep",
]
