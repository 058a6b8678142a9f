"""The module from which code written for 0.1.0 imports the executor."""

from ._executors.public import BriqExecutor

__all__ = ["BriqExecutor"]
