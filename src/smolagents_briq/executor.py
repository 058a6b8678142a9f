"""The module from which code written for 0.1.0 imports the executor."""

from ._blocking import BriqExecutor

__all__ = ["BriqExecutor"]
