"""A trivial action, a further run, a start and a warm lease, each beside its baselines."""

import contextlib
import statistics
import sys
import time
from functools import partial

import anyio
from baselines import (
    docker_path,
    manner_of_0_1_0,
    ours_behind_a_command,
    ours_locally,
    ours_on_briq,
    raw_kernel,
    stand_in,
)
from measure import goal, in_turns
from smolagents import FinalAnswerTool, LocalPythonExecutor, tool

from smolagents_briq import AsyncBriqExecutor, BriqBackend, BriqExecutor, ExecutorPool, LocalBackend
from support.fake_briq import Cloud

FLOOR, DOCKER, LOCAL = "raw jupyter_client (the floor)", "smolagents' Docker path", "ours, local"
BRIQ, BRIQ_50 = "ours, briq stand-in at 0 ms a request", "ours, briq stand-in at 50 ms a request"
OLD, OLD_50 = "the manner of 0.1.0, stand-in at 0 ms", "the manner of 0.1.0, stand-in at 50 ms"
AUDITED = "ours, local, with on_event"
LANDLOCK = "ours, local under Landlock"
COMMAND = "ours, CommandBackend behind env"
UNISOLATED = "LocalPythonExecutor (no isolation)"
OPENERS = {
    FLOOR: raw_kernel,
    LOCAL: ours_locally,
    LANDLOCK: partial(ours_locally, "landlock"),
    COMMAND: ours_behind_a_command,
    BRIQ: ours_on_briq,
    BRIQ_50: partial(ours_on_briq, 0.05),
    DOCKER: docker_path,
    OLD: manner_of_0_1_0,
    OLD_50: partial(manner_of_0_1_0, 0.05),
    UNISOLATED: lambda: contextlib.nullcontext(LocalPythonExecutor([])),
}


@tool
def double(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    return 2 * x


def three_steps(executor):
    """What `agent.run` asks of its executor."""
    executor.send_variables({"rows": [1, 2]})
    # A new final_answer each time, since the Docker path breaks one that it is given twice.
    executor.send_tools({"double": double, "final_answer": FinalAnswerTool()})
    executor("a = sum(rows)")
    executor("b = double(a)")
    assert executor("final_answer(b)").output == 6


def steady():
    with contextlib.ExitStack() as stack:
        executors = {name: stack.enter_context(opener()) for name, opener in OPENERS.items()}
        executors[UNISOLATED].send_tools({})
        _, sandbox = stack.enter_context(stand_in())
        empty = "one exec of an empty python -I -S"
        actions = {name: partial(executor, "1 + 1") for name, executor in executors.items()}
        times = in_turns(
            "A trivial action",
            {**actions, empty: lambda: sandbox.exec([sys.executable, "-I", "-S", "-c", ""])},
            10,
            burst=5,
        )
        goal("local / floor", times[LOCAL] / times[FLOOR], at_most=0.35)
        goal("briq / (floor + one exec)", times[BRIQ] / (times[FLOOR] + times[empty]), at_most=0.9)
        goal("briq / Docker path", times[BRIQ] / times[DOCKER], at_most=1)
        runs = {
            name: partial(three_steps, executors[name])
            for name in (DOCKER, LOCAL, LANDLOCK, COMMAND, BRIQ, BRIQ_50, UNISOLATED)
        }
        times = in_turns("A further three-step run, with a tool and a variable", runs, 20)
        goal("Docker path / local", times[DOCKER] / times[LOCAL], at_least=4)


def audited():
    with (
        BriqExecutor(backend=LocalBackend()) as plain,
        BriqExecutor(backend=LocalBackend(), on_event=[].append) as with_events,
    ):
        actions = {LOCAL: partial(plain, "1 + 1"), AUDITED: partial(with_events, "1 + 1")}
        times = in_turns("A trivial action, with an audit trail", actions, 200, burst=5)
    goal("with on_event / without", times[AUDITED] / times[LOCAL], at_most=1.05)


def start():
    def first_result(opener):
        started = time.perf_counter()
        with opener() as executor:
            executor("1 + 1")
            return time.perf_counter() - started

    starts = {
        name: partial(first_result, OPENERS[name])
        for name in (FLOOR, LOCAL, LANDLOCK, COMMAND, BRIQ, BRIQ_50, DOCKER, OLD)
    }
    times = in_turns("From the start to the first result, packages present", starts, 9, self_timed=True)
    goal("local / raw kernel", times[LOCAL] / times[FLOOR], at_most=1.3)
    goal("briq / raw kernel", times[BRIQ] / times[FLOOR], at_most=1.3)


async def warm_lease(name, backend, limit):
    leases, actions = [], []
    async with ExecutorPool(lambda: AsyncBriqExecutor(backend=backend), warm=1, limit=limit) as pool:
        for _ in range(15):
            while not pool.stats().warm:  # noqa: ASYNC110
                await anyio.sleep(0.05)
            started = time.perf_counter()
            async with pool.lease() as executor:
                await executor.execute("1 + 1")
                leases.append(time.perf_counter() - started)
                while pool.stats().starting:  # noqa: ASYNC110
                    await anyio.sleep(0.05)
                for _ in range(5):
                    started = time.perf_counter()
                    await executor.execute("1 + 1")
                    actions.append(time.perf_counter() - started)
    lease, action = statistics.median(leases), statistics.median(actions)
    refill = "while the pool refills" if limit > 1 else "with no refill"
    goal(
        f"{name}, {refill}: {lease * 1e3:.1f} ms / {action * 1e3:.1f} ms",
        lease / action,
        at_most=1.2 if name == BRIQ_50 else 2,
    )


if __name__ == "__main__":
    steady()
    audited()
    start()
    print("\nA warm lease and its first action / a steady action (15 rounds)")
    for limit in (1, 2):
        anyio.run(warm_lease, LOCAL, LocalBackend(), limit)
        anyio.run(warm_lease, LANDLOCK, LocalBackend(isolation="landlock"), limit)
        for name, latency in ((BRIQ, 0), (BRIQ_50, 0.05)):
            anyio.run(warm_lease, name, BriqBackend(client=Cloud(latency=latency).client()), limit)
