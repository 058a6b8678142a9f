"""Memory at rest, and time and memory over 10,000 actions."""

import contextlib
import os
import statistics

import psutil
from baselines import docker_path, ours_locally, raw_kernel
from measure import goal, megabytes, timed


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
        openers = {"bare kernel": raw_kernel, "ours": ours_locally, "Docker path": docker_path}
        families = {name: enter(stack, opener)[1] for name, opener in openers.items()}
        sizes = {
            name: sum(each.memory_full_info().pss for each in family) / 2**20 for name, family in families.items()
        }
    print("\nIdle memory (PSS), no tools:", ", ".join(f"{name} {size:.0f} MiB" for name, size in sizes.items()))
    goal("ours / bare kernel", sizes["ours"] / sizes["bare kernel"], at_most=1.8)


def over_time():
    with contextlib.ExitStack() as stack:
        executor, family = enter(stack, ours_locally)
        rows = []
        for _ in range(10):
            times = [timed(executor, f"def f(): return {n}\nprint(f()); {n}") for n in range(1000)]
            guest = sum(megabytes(each.pid, "VmRSS") for each in family)
            rows.append((statistics.median(times) * 1e3, megabytes(os.getpid(), "VmRSS"), guest))
    print("\n10,000 actions, local")
    for name, row in (("first", rows[0]), ("last", rows[-1])):
        print("  the {} thousand: {:.2f} ms; after it, host {:.1f} MB and sandbox {:.1f} MB".format(name, *row))
    goal("time, last / first", rows[-1][0] / rows[0][0], at_most=1.1)
    goal("growth of the host, MB", rows[-1][1] - rows[0][1], at_most=2)
    goal("growth of the sandbox, MB", rows[-1][2] - rows[0][2], at_most=2)


if __name__ == "__main__":
    at_rest()
    over_time()
