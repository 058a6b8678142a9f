"""Tools that several tests hand to an executor."""

from typing import Literal, Optional

from smolagents import Tool, tool


@tool
def double(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    return 2 * x


class Host(Tool):
    name = "host"
    description = "Calls a function of the test's."
    inputs = {"x": {"type": "any", "description": "Anything.", "nullable": True}}
    output_type = "any"

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x=None):
        return self.function(x)


class Scale(Tool):
    name = "scale"
    description = "Multiplies."
    inputs = {"x": {"type": "integer", "description": "A number."}}
    output_type = "any"

    def __init__(self, k=1):
        super().__init__()
        self.k = k

    def forward(self, x):
        return self.k * x


class Required(Scale):
    def __init__(self, k):
        super().__init__(k)


@tool
def pick(items: list[int], mode: Literal["min", "max"] = "min", limit: Optional[int] = None) -> int:  # noqa: UP045
    """Picks one.

    Args:
        items: Numbers.
        mode: Which end.
        limit: How many to look at.
    """

    def signed(n):
        return n if mode == "min" else -n

    return min((n for n in items[:limit]), key=lambda n: signed(n))


def closure(k):
    @tool
    def scale(x: int) -> int:
        """Multiplies.

        Args:
            x: A number.
        """
        return k * x

    return scale
