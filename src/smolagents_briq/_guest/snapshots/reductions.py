"""Writing what pickle calls a reduction: a call that makes an object, and then the steps that fill it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import rebuilders

Reduction = Any
Step = tuple[Callable[[Any, Any], Any], Any]  # one of `rebuilders.SETTERS`, and the state to give it


class Call:
    """Is loaded as the result of calling the function."""

    __slots__ = ("reduction",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = (function, arguments)


def in_steps(value: object, create: Any, arguments: tuple[Any, ...], steps: Sequence[Step]) -> Reduction:
    """Each step is taken before the next one's state is loaded, so a cycle finds the earlier ones done."""
    if not steps:
        return create, arguments
    setter, state = steps[0]
    if len(steps) > 1 or state is None:
        setter, state = rebuilders.finish, [Call(setter, value, state) for setter, state in steps]
    return create, arguments, state, None, None, setter
