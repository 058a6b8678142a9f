"""The CPU that a start takes, and the time that a new kernel takes after a crash."""

import contextlib
import subprocess
import sys
import time
from functools import partial

from baselines import ours_behind_a_command, raw_kernel
from measure import cpu_seconds, goal, in_turns

from smolagents_briq import BriqExecutor, KernelDied, LocalBackend

IMPORT_ALONE = "import sys; sys.modules.update(debugpy=None, jedi=None); import ipykernel.kernelapp"
OPENERS = {
    "bubblewrap": partial(BriqExecutor, backend=LocalBackend(isolation="bubblewrap")),
    "Landlock": partial(BriqExecutor, backend=LocalBackend(isolation="landlock")),
    "CommandBackend behind env": ours_behind_a_command,
}


def cpu_of_the_import():
    before = cpu_seconds()
    subprocess.run([sys.executable, "-c", IMPORT_ALONE], check=True)
    return cpu_seconds() - before


def cpu_to_first_result(opener):
    before = cpu_seconds()
    with opener() as executor:
        executor("1 + 1")
        return cpu_seconds() - before


def raw_start():
    started = time.perf_counter()
    with raw_kernel() as run:
        run("1 + 1")
        return time.perf_counter() - started


def restart(executor):
    """From the error that reports a crash to the result of the next action."""
    with contextlib.suppress(KernelDied):
        executor("import os; os._exit(1)")
    started = time.perf_counter()
    executor("1 + 1")
    return time.perf_counter() - started


def compare(title, baseline, contestants, at_most):
    base, *times = in_turns(title, baseline | contestants, 15, self_timed=True).values()
    for name, seconds in zip(contestants, times, strict=True):
        goal(f"{name} / {next(iter(baseline))}", seconds / base, at_most=at_most)


if __name__ == "__main__":
    compare(
        "CPU of all processes, from the start to the first result",
        {"one import of ipykernel.kernelapp": cpu_of_the_import},
        {name: partial(cpu_to_first_result, opener) for name, opener in OPENERS.items()},
        at_most=1.35,
    )
    with contextlib.ExitStack() as stack:
        compare(
            "A new kernel after a crash",
            {"a raw kernel's start": raw_start},
            {name: partial(restart, stack.enter_context(opener(recover=True))) for name, opener in OPENERS.items()},
            at_most=0.15,
        )
