"""Memory at rest, and time and memory over 10,000 actions."""

import contextlib
import itertools
import os

import psutil
from baselines import docker_path, ours_behind_a_command, ours_locally, raw_kernel
from measure import goal, in_turns, megabytes


def enter(stack, opener):
    """What it gives, and the processes that it has started."""
    before = set(psutil.Process().children(recursive=True))
    executor = stack.enter_context(opener())
    executor("1 + 1")
    family = set(psutil.Process().children(recursive=True)) - before
    assert family
    return executor, family


def at_rest():
    with contextlib.ExitStack() as stack:  # all at once, so that they share library pages alike
        openers = {
            "bare kernel": raw_kernel,
            "ours": ours_locally,
            "ours under Landlock": lambda: ours_locally("landlock"),
            "ours behind a command": ours_behind_a_command,
            "Docker path": docker_path,
        }
        families = {name: enter(stack, opener)[1] for name, opener in openers.items()}
        sizes = {
            name: sum(each.memory_full_info().pss for each in family) / 2**20 for name, family in families.items()
        }
    print("\nIdle memory (PSS), no tools:", ", ".join(f"{name} {size:.0f} MiB" for name, size in sizes.items()))
    goal("ours / bare kernel", sizes["ours"] / sizes["bare kernel"], at_most=1.8)


def over_time():
    def act(executor):
        number = next(numbers)
        executor(f"def f(): return {number}\nprint(f()); {number}")

    def memory():
        return megabytes(os.getpid(), "VmRSS"), sum(megabytes(each.pid, "VmRSS") for each in family)

    with contextlib.ExitStack() as stack:
        numbers, sizes = itertools.count(), []
        (old, family), (new, _) = enter(stack, ours_locally), enter(stack, ours_locally)
        for _ in range(9):
            for _ in range(1000):
                act(old)
            sizes.append(memory())
        # In turns with a new executor, since the machine's own speed drifts over a minute.
        contestants = {"the first thousand": lambda: act(new), "the last thousand": lambda: act(old)}
        first, last = in_turns("10,000 actions, local", contestants, 100, burst=10).values()
        sizes.append(memory())
    goal("time, last / first", last / first, at_most=1.1)
    for name, early, late in zip(("host", "sandbox"), sizes[0], sizes[-1], strict=True):
        goal(f"growth of the {name} from {early:.1f} MB after the first thousand", late - early, at_most=2)


if __name__ == "__main__":
    at_rest()
    over_time()
