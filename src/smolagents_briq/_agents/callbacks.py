"""Step callbacks: showing a vision model its figures, and ending a run whose executor is poisoned."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from smolagents import ActionStep, CodeAgent, FinalAnswerStep, MultiStepAgent
from smolagents.memory import CallbackRegistry, MemoryStep

from .._wire.text import FIGURE_SENT
from .runs import poison_of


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


def stop_when_poisoned(step: MemoryStep, agent: MultiStepAgent) -> None:
    """A step callback that ends the run once the agent's executor is poisoned, with no further model call.

    Raises the error that poisoned it, or briq's refusal of the action. The failed step stays in the agent's memory.
    """
    cause = _cause_to_stop(step, agent)
    if cause is None:
        return
    # This is what the agent would do next, if we did not raise.
    if isinstance(step, ActionStep):
        agent.monitor.update_metrics(step)
    agent.memory.steps.append(step)
    raise cause


def _cause_to_stop(step: MemoryStep, agent: MultiStepAgent) -> Exception | None:
    """The error that poisoned the agent's executor, unless the run is ending with this step anyway."""
    is_unwinding = not isinstance(sys.exception(), Exception | None)  # Callbacks run in a `finally`.
    has_answer = isinstance(step, FinalAnswerStep) or getattr(step, "is_final_answer", False)
    return None if is_unwinding or has_answer else poison_of(agent, step)


class StoppingCallbacks(CallbackRegistry):  # type: ignore[misc]
    """An agent's own step callbacks, after which a poisoned executor ends the run."""

    def __init__(self, own: CallbackRegistry) -> None:
        self._own = own

    def register(self, step_cls: type[MemoryStep], callback: Callable[..., object]) -> None:
        self._own.register(step_cls, callback)

    def callback(self, memory_step: MemoryStep, **kwargs: Any) -> None:
        self._own.callback(memory_step, **kwargs)
        if cause := _cause_to_stop(memory_step, kwargs["agent"]):
            kwargs["agent"].memory.steps.append(memory_step)
            raise cause
