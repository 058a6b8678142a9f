"""Showing a vision model the figures that its code has drawn."""

from __future__ import annotations

from smolagents import ActionStep, CodeAgent
from smolagents.memory import MemoryStep

from .._wire.text import FIGURE_SENT


def attach_figures(step: MemoryStep, agent: CodeAgent) -> None:
    """A step callback that adds the executor's `figures` to the step's `observations_images`.

    The executor needs `rich_values=True`. Raises `TypeError` if it is not one of this library's.
    """
    figures = getattr(getattr(agent, "python_executor", None), "figures", None)
    if figures is None:
        raise TypeError("attach_figures needs a CodeAgent whose executor is a BriqExecutor with rich_values=True.")
    # A step whose text held no code has run nothing, so the figures are an earlier step's.
    if figures and isinstance(step, ActionStep) and step.code_action is not None:
        step.observations_images = [*(step.observations_images or ()), *figures]
        if step.observations:
            step.observations = step.observations.replace(FIGURE_SENT, "is attached.")
