"""Sandboxes that are forks of a template, beside cold starts. An argument names the isolation."""

import contextlib
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
from measure import goal, in_turns
from service_load import load

from smolagents_briq import BriqExecutor, LocalBackend

ACTION = "import pandas as pd; int(pd.DataFrame({'n': [1, 2]}).n.sum())"
ISOLATION = sys.argv[1] if sys.argv[1:] else "bubblewrap"


def start(stack, backend):
    """The seconds until the first result."""
    started = time.perf_counter()
    executor = stack.enter_context(BriqExecutor(backend=backend))
    assert executor(ACTION).output == "3"
    return time.perf_counter() - started


def start_and_close(backend):
    with contextlib.ExitStack() as stack:
        return start(stack, backend)


def memory_mb():
    """The proportional set size of all our descendants, in which a shared page counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def further_memory(backend, count=4):
    with contextlib.ExitStack() as stack:
        start(stack, backend)
        before = memory_mb()
        for _ in range(count):
            start(stack, backend)
        return (memory_mb() - before) / count


def one_hundred(backend):
    rounds = []
    for _ in range(5):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(20) as threads:
            times = list(threads.map(lambda _: start(stack, backend), range(20)))
            rounds.append(f"{statistics.median(times):.2f} s and {memory_mb():.0f} MiB")
    print("\n100 sandboxes, 20 at once. Each round's median start, and the memory of all:", "; ".join(rounds))


if __name__ == "__main__":
    cold, forked = LocalBackend(isolation=ISOLATION), LocalBackend(isolation=ISOLATION, preload=["pandas"])
    contestants = {"cold": lambda: start_and_close(cold), "from a template": lambda: start_and_close(forked)}
    slow, fast = in_turns("Start and a first action with pandas", contestants, 7, self_timed=True).values()
    goal("from a template / cold", fast / slow, at_most=0.1)
    large, small = further_memory(cold), further_memory(forked)
    goal(f"a further sandbox's memory, {small:.0f} MiB / {large:.0f} MiB", small / large, at_most=0.3)
    alone = memory_mb()
    one_hundred(forked)
    last = statistics.median(start_and_close(forked) for _ in range(7))
    print(f"  A start alone: {fast * 1e3:.0f} ms before, {last * 1e3:.0f} ms after.")
    print(f"  The template alone: {alone:.0f} MiB before, {memory_mb():.0f} MiB after.")
    without, with_one = (
        anyio.run(lambda preload=preload: load("kernels", 40, local={"isolation": ISOLATION, "preload": preload}))
        for preload in (None, [])
    )
    goal(f"the service's runs a second, {with_one:.1f} / {without:.1f}", with_one / without, at_least=4)
