"""Host tool calls that run at once, and the transfers that a tool makes during its call."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from smolagents import ActionStep

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    CodeError,
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    Limits,
    ProtocolError,
    calling_executor,
)
from smolagents_briq._backends.briq.sandbox import BriqSandbox
from smolagents_briq._core.channel import Channel
from support.fake_briq import Held, dropped, over_spend_cap, unanswered
from support.forgery import forge
from support.helpers import PATIENCE, agent_for, wait_until
from support.tools import Host

pytestmark = pytest.mark.anyio

IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
def attempt(x):
    try:
        return host(x)
    except Exception as error:
        return repr(error)
def together(values):
    with ThreadPoolExecutor(len(values)) as threads:
        return list(threads.map(attempt, values))
"""


@pytest.fixture(scope="module")
def events():
    return []


@pytest.fixture(scope="module")
def shared(module_backend, events):
    options = {"host_tools": ["host"], "host_tool_concurrency": 4, "recover": True, "on_event": events.append}
    with BriqExecutor(backend=module_backend, limits=Limits(transfer_bytes=20 * 2**20), **options) as executor:
        yield executor


@pytest.fixture
def offer(shared):
    """Makes a function the host tool, and gives the executor."""

    def offer(function):
        shared.execution_timeout = 30
        shared.send_tools({"host": Host(function)})
        shared(IN_THREADS)
        return shared

    return offer


def toy(memory_cloud, function, **options):
    executor = BriqExecutor(client=memory_cloud.client(), host_tools=["note"], **options)
    executor.send_tools({"note": Host(function)})
    return executor


def test_calls_run_at_once_up_to_the_limit_and_each_gets_its_own_outcome(offer):
    barrier, running, counts = threading.Barrier(4, timeout=PATIENCE), set(), []

    def divide(x):
        running.add(x)
        barrier.wait()
        counts.append(len(running))
        running.remove(x)
        return 24 // x

    answer = offer(divide)("final_answer(together(range(8)))").output
    assert answer[0].startswith("ZeroDivisionError") and answer[1:] == [24 // x for x in range(1, 8)]
    assert len(counts) == 8 and max(counts) == 4


def test_a_slow_call_holds_up_neither_later_calls_nor_their_large_results(offer):
    began, release = threading.Event(), threading.Event()

    def host(x):
        if x == "slow":
            began.set()
            return release.wait(PATIENCE)
        return began.wait(PATIENCE) and (release.set() if x == "release" else x * 2)

    code = """
with ThreadPoolExecutor() as threads:
    slow = threads.submit(host, 'slow')
    values = [letter * 400_000 for letter in 'abc']
    results = [host(1), together(values) == [value * 2 for value in values], slow.done(), host('release')]
final_answer([*results, slow.result()])
"""
    assert offer(host)(code).output == [2, True, False, None, True]


def test_an_interrupt_with_calls_under_way_mismatches_nothing(offer):
    barrier, release = threading.Barrier(4, timeout=PATIENCE), threading.Event()

    def host(x):
        if x < 4:
            if barrier.wait() == 0:
                executor.interrupt()
            release.wait(PATIENCE)
        return x

    executor = offer(host)
    with pytest.raises(ExecutionInterrupted):
        executor("together(range(4))")
    release.set()
    assert executor(IN_THREADS + "together(range(4, 12))").output == str(list(range(4, 12)))


def test_a_call_that_outlasts_its_action_still_gets_its_result(offer):
    def host(x):
        calling_executor().upload(b"", "called")
        wait_until(lambda: "ended" in calling_executor().list_files())
        return x

    executor = offer(host)
    executor(
        "import os, time\nlate = ThreadPoolExecutor().submit(host, 7)\n"
        "while not os.path.exists('called'): time.sleep(0.01)\nopen('ended', 'w').close()"
    )
    assert executor("late.result()").output == "7"


def test_the_actions_clock_runs_again_after_the_calls(offer):
    executor = offer(lambda x: x)
    executor.execution_timeout = 0.5
    with pytest.raises(ExecutionTimeout):
        executor("together(range(4))\nwhile True: pass")


def test_tools_move_files_during_their_calls(offer, events, tmp_path):
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def shout(path):
        barrier.wait()
        assert calling_executor() is executor
        calling_executor().download(path, to=tmp_path / path)
        executor.upload((tmp_path / path).read_bytes().upper(), f"loud/{path}")
        return path in executor.list_files("loud")

    executor = offer(shout)
    executor("open('a', 'w').write('a' * 9_000_000); open('b', 'w').write('b')")
    assert executor("together('ab'), set(open('loud/a').read()), open('loud/b').read()").output == (
        "([True, True], {'A'}, 'B')"
    )
    wait_until(lambda: any(event.details.get("path") == "loud/a" for event in events))


def test_transfers_keep_their_limits_and_other_calls_are_refused(offer):
    attempts = [
        lambda: calling_executor().download("/etc/passwd"),
        lambda: calling_executor().download("absent"),
        lambda: calling_executor().upload(bytes(21 * 2**20), "large"),
        lambda: calling_executor().send_variables({"x": 1}),
    ]
    answer = offer(lambda x: attempts[x]())("final_answer(together(range(4)))").output
    names = ["ValueError", "FileNotFoundError", "ValueError", "ExecutorUnusable"]
    assert [text.partition("(")[0] for text in answer] == names and "transfer_bytes" in answer[2]


def test_a_kernel_that_dies_during_a_call_ends_the_action(offer):
    release = threading.Event()
    executor = offer(lambda x: release.wait(PATIENCE) if x else None)
    with pytest.raises(KernelDied):
        executor("import os\nThreadPoolExecutor().submit(host, 1)\nhost(0)\nos._exit(1)")
    release.set()
    assert executor("host(1)").output == "True"


def test_by_default_calls_take_turns(memory_cloud):
    lock = threading.Lock()

    def alone(x):
        assert lock.acquire(blocking=False)
        calling_executor().upload(b"", x)
        lock.release()
        return x

    with toy(memory_cloud, alone) as executor:
        assert executor("call a b c d").output == "a b c d"


def test_calls_that_wait_together_share_requests(memory_cloud, monkeypatch):
    monkeypatch.setattr(BriqSandbox, "poll_interval", 10)  # so that a loaded machine does not split a batch
    barrier = threading.Barrier(8, timeout=PATIENCE)
    with toy(memory_cloud, lambda x: (barrier.wait(), x)[1], host_tool_concurrency=8) as executor:
        before = memory_cloud.count("exec")
        assert executor("call 1 2 3 4 5 6 7 8").output == "1 2 3 4 5 6 7 8"
        assert memory_cloud.count("exec") - before <= 3


def test_each_call_has_its_own_deadline(memory_cloud):
    release = threading.Event()
    options = {"host_tool_concurrency": 2, "limits": Limits(host_tool_timeout=1)}
    with toy(memory_cloud, lambda x: release.wait(PATIENCE) if x == "stuck" else x, **options) as executor:
        with pytest.raises(CodeError, match=r"note did not return in 1 s .* a b$"):
            executor("call stuck a b")
        release.set()


def test_one_agent_that_is_called_twice_at_once_takes_turns(memory_cloud):
    helper = agent_for(None, "echo 1", "answer one", "echo 2", "answer two", name="note", description=".")
    lengths = []
    helper.step_callbacks.register(ActionStep, lambda step: lengths.append(len(helper.memory.steps)))
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"], host_tool_concurrency=2) as executor:
        executor.send_tools({"note": helper})
        report = executor("call a b").output
    assert "one" in report and "two" in report and lengths == [1, 2, 1, 2]


async def test_the_calling_executor_is_of_the_tools_kind(memory_cloud):
    seen = []

    async def awaiting(x):
        seen.append(calling_executor())
        await calling_executor().upload(b"data", x)
        return (await calling_executor().download(x)).decode()

    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        await executor.send_tools({"note": Host(awaiting)})
        assert (await executor.execute("call file")).output == "data"
        await executor.send_tools({"note": Host(lambda x: seen.append(calling_executor()))})
        await executor.execute("call 1")
    assert seen == [executor, executor.blocking]
    with toy(memory_cloud, awaiting) as blocking:
        assert await anyio.to_thread.run_sync(lambda: blocking("call file").output) == "data"


def test_a_tools_threads_can_use_its_executor_and_are_waited_for(memory_cloud):
    held, uploads = Held(), []

    def host(x):
        upload = calling_executor().upload
        assert list(threads.map(upload, [b"1", b"2"], "ab")) == [None, None]
        memory_cloud.inject("exec", held)
        uploads.append(threads.submit(upload, b"3", "c"))
        assert held.arrived.wait(PATIENCE)
        threads.submit(held.released.set)

    with ThreadPoolExecutor() as threads, toy(memory_cloud, host) as executor:
        executor("call 1")
        assert uploads[0].result() is None and executor.download("c") == b"3"


def test_outside_a_call_there_is_no_calling_executor(memory_cloud):
    contexts = []

    def host(x):
        contexts.append(contextvars.copy_context())
        if x == "second":
            with pytest.raises(ExecutorUnusable, match="own host tool"):
                contexts[0].run(executor.upload, b"", "late")

    with toy(memory_cloud, host) as executor:
        executor("call first second")
    for context in (contextvars.Context(), *contexts):
        with pytest.raises(RuntimeError, match="only inside a host tool"):
            context.run(calling_executor)


async def test_a_transfer_that_races_an_interrupt_opens_no_job_of_its_own(memory_cloud, monkeypatch):
    async def after(ticks, function, *args):
        for _ in range(ticks):
            await anyio.lowlevel.checkpoint()
        await function(*args)

    async def host(x):
        async with anyio.create_task_group() as group:
            group.start_soon(after, 0, executor.interrupt)
            group.start_soon(after, int(x), executor.download, "file")

    opened, run = [], Channel.run
    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["note"], recover=True) as executor:
        await executor.send_tools({"note": Host(host)})
        await executor.upload(b"", "file")
        monkeypatch.setattr(Channel, "run", lambda self, job, *rest: opened.append(job.op) or run(self, job, *rest))
        for ticks in list(range(6)) * 5:
            with pytest.raises(ExecutionInterrupted):
                await executor.execute(f"call {ticks}")
    assert set(opened) == {"execute"}


@pytest.mark.parametrize("fault", [dropped, unanswered])
def test_a_transfer_during_a_call_outlasts_a_lost_reply(memory_cloud, fault):
    def host(x):
        memory_cloud.inject("exec", fault)
        calling_executor().upload(b"data", x)
        return calling_executor().download(x).decode()

    with toy(memory_cloud, host) as executor:
        assert executor("call file").output == "data"


def test_a_refused_transfer_is_the_tools_error_and_leaves_the_action_running(memory_cloud):
    def host(x):
        memory_cloud.inject("exec", over_spend_cap)
        calling_executor().upload(b"data", x)

    with toy(memory_cloud, host) as executor, pytest.raises(CodeError, match="spend cap"):
        executor("call file")


@pytest.mark.parametrize("fault", [forge(type="Running"), forge(b"{}"), forge(id=0)])
def test_a_forged_reply_to_a_transfer_poisons_even_if_the_tool_catches_it(memory_cloud, fault):
    def host(x):
        memory_cloud.inject("exec", fault)
        with pytest.raises(Exception):  # noqa: B017 (which one depends on who finds the fault)
            calling_executor().list_files()

    with toy(memory_cloud, host, recover=True) as executor:
        with pytest.raises((ProtocolError, ExecutorUnusable)):
            executor("call 1")
        assert executor.lifecycle is Lifecycle.POISONED


@pytest.mark.parametrize("limit", ["host_tool_timeout", "transfer_timeout"])
def test_a_stuck_transfer_ends_at_either_deadline(memory_cloud, limit):
    errors, has_failed = [], threading.Event()

    def host(x):
        memory_cloud.inject("exec", lambda call, apply: has_failed.wait(PATIENCE) and apply())
        try:
            calling_executor().upload(b"", x)
        except Exception as error:
            errors.append(type(error))
            has_failed.set()
            raise

    with toy(memory_cloud, host, limits=Limits(**{limit: 1})) as executor:
        with pytest.raises(CodeError, match=limit):
            executor("call file")
        assert executor("echo on").output == "on"
    assert errors == [ExecutionTimeout if limit == "transfer_timeout" else ExecutorUnusable]


@pytest.mark.parametrize("count", [0, 1.5, True, None])
def test_a_bad_concurrency_is_refused(count):
    with pytest.raises(ValueError, match="host_tool_concurrency must be a whole number"):
        AsyncBriqExecutor(host_tool_concurrency=count)
