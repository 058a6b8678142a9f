"""Host tools and managed agents that the code calls from threads, beside smolagents' default executor."""

import sys
import time
from contextlib import ExitStack, closing

from measure import goal, in_turns
from smolagents import CodeAgent, LocalPythonExecutor, tool

from smolagents_briq import BriqBackend, BriqExecutor, CommandBackend, LocalBackend
from smolagents_briq.testing import ScriptedModel
from support.fake_briq import Cloud

ROUNDS = 2
IN_THREADS = "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(8) as threads:\n    {}"
CALLS = IN_THREADS.format("assert list(threads.map(slow, range(8))) == list(range(8))")
AGENTS = IN_THREADS.format("[each.result() for each in [threads.submit(agent, 'Work.') for agent in (a, b, c)]]")


@tool
def slow(number: int) -> int:
    """Takes a second.

    Args:
        number: What it gives back.
    """
    time.sleep(1)
    return number


class SlowModel(ScriptedModel):
    def generate(self, *args, **kwargs):
        time.sleep(1)
        return super().generate(*args, **kwargs)


def tools():
    agents = {
        name: CodeAgent(
            [], SlowModel(*["final_answer(1)"] * (ROUNDS + 1)), name=name, description=".", verbosity_level=-1
        )
        for name in "abc"
    }
    return {"slow": slow, **agents}


def main():
    with ExitStack() as stack:
        cloud = stack.enter_context(closing(Cloud(latency=0.05)))
        backends = {
            "local": LocalBackend(isolation="auto"),
            "CommandBackend": CommandBackend(["env"], python=sys.executable),
            "briq stand-in, 50 ms": BriqBackend(client=cloud.client()),
        }
        executors = {"LocalPythonExecutor": LocalPythonExecutor(["concurrent.futures"])}
        for name, backend in backends.items():
            executor = BriqExecutor(backend=backend, host_tools=["slow", *"abc"], host_tool_concurrency=8)
            executors[name] = stack.enter_context(executor)
        for executor in executors.values():
            executor.send_tools(tools())
        for title, code in (("Eight calls of 1 s", CALLS), ("Three agents whose model takes 1 s", AGENTS)):
            before = cloud.count("exec")
            contestants = {name: lambda each=each, code=code: each(code) for name, each in executors.items()}
            baseline, *ours = in_turns(title, contestants, ROUNDS).values()
            print(f"  requests to briq: {(cloud.count('exec') - before) / (ROUNDS + 1):.1f}")
            if code is CALLS:
                goal("the slowest backend, over the default executor", max(ours) / baseline, at_most=1.5)


if __name__ == "__main__":
    main()
