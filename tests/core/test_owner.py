"""The task that owns a sandbox: its calls, its end, and what happens around them."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio
from smolagents import AgentLogger

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    ExecutorError,
    ExecutorUnusable,
    Lifecycle,
    Limits,
    TransportError,
)
from support.clock import CLOCK
from support.fake_briq import Held, dropped
from support.forgery import forge
from support.helpers import IN_MEMORY, PATIENCE, run_script, until, wait_until


def test_a_blocking_action_on_the_local_backend_starts_no_thread(unisolated, monkeypatch):
    started = []
    with BriqExecutor(backend=unisolated()) as executor, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", started.append)
        assert [executor(str(n)).output for n in range(20)] == [str(n) for n in range(20)]
    assert not started


@pytest.mark.anyio
async def test_calls_made_during_the_start_wait_for_it_in_order(memory_cloud):
    memory_cloud.inject("create_sandbox", held := Held())
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(executor.start)
        await until(held.arrived.is_set)
        for n in range(3):
            tasks.start_soon(executor.execute, f"echo {n}")
            await anyio.wait_all_tasks_blocked()
        held.released.set()
    assert memory_cloud.machine.ran == ["echo 0", "echo 1", "echo 2"]
    await executor.aclose()


def test_a_blocking_call_that_has_raised_never_runs_later(memory_cloud):
    async def queue_behind_an_action():
        await executor.start()
        memory_cloud.inject("exec", held)
        first = asyncio.create_task(executor.execute("echo first"))
        await until(held.arrived.is_set)
        tasks = len(asyncio.all_tasks())
        late = thread.submit(executor.blocking, "echo late")
        await until(lambda: len(asyncio.all_tasks()) > tasks)
        return first, late

    async def go_on():
        held.released.set()
        await first
        await executor.execute("echo last")

    executor, held = AsyncBriqExecutor(client=memory_cloud.client()), Held()
    with asyncio.Runner() as runner, ThreadPoolExecutor(1) as thread:
        first, late = runner.run(queue_behind_an_action())
        assert isinstance(late.exception(PATIENCE), ExecutorUnusable)
        runner.run(go_on())
        assert memory_cloud.machine.ran == ["echo first", "echo last"]
        runner.run(executor.aclose())


def test_a_forked_child_neither_closes_its_parents_sandbox_nor_warns_of_it():
    script = """
        import os, sys
        from smolagents_briq import BriqExecutor, LocalBackend

        with BriqExecutor(backend=LocalBackend(isolation="none")) as executor:
            if not os.fork():
                sys.exit()
            os.wait()
            print(executor("1 + 1").output)
    """
    assert run_script(script, env={"PYTHONWARNINGS": "ignore,default::ResourceWarning:smolagents_briq._core.owner"}) == ("2\n", "")  # fmt: skip


def test_the_interpreter_exits_although_a_create_never_returns():
    script = """
from smolagents_briq import Limits, SetupError
cloud.inject("create_sandbox", lambda call, apply: threading.Event().wait())
try:
    BriqExecutor(client=cloud.client(), limits=Limits(create_timeout=0.1, cleanup_timeout=1))
except SetupError as error:
    print(error)
"""
    stdout, stderr = run_script(IN_MEMORY + script)
    assert "create_timeout" in stdout and "may still exist" in stderr


def test_closing_again_joins_the_destroy_that_is_under_way(memory_cloud):
    executor = BriqExecutor(client=memory_cloud.client(), limits=Limits(cleanup_timeout=0.05))
    memory_cloud.inject("destroy", held := Held())
    for _ in range(3):
        with pytest.raises(ExecutorError, match="cleanup_timeout"):
            executor.cleanup()
    assert held.arrived.wait(PATIENCE) and memory_cloud.count("destroy") == 1
    held.released.set()
    wait_until(lambda: executor.lifecycle is Lifecycle.DESTROYED)


def test_a_host_that_is_short_of_descriptors_is_told_so():
    script = """
        import os, resource, threading
        from smolagents_briq import BriqExecutor, LocalBackend, SetupError

        backend = LocalBackend(isolation="none")
        BriqExecutor(backend=backend).cleanup()  # so that no import is left to do
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for free in range(5):
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join()  # The last executor's event loop still has descriptors to close.
            taken = [os.dup(0) for _ in range(64 - len(os.listdir("/proc/self/fd")) + 1 - free)]
            try:
                BriqExecutor(backend=backend)
            except SetupError as error:
                print("Too many open files" in str(error))
            for descriptor in taken:
                os.close(descriptor)
    """
    assert run_script(script)[0].split() == ["True"] * 5


def test_it_has_the_attributes_of_smolagents_remote_executors(memory_cloud):
    logger = AgentLogger(level=-1)
    with BriqExecutor(iter(["json", "os.path"]), logger, client=memory_cloud.client()) as executor:
        assert (executor.additional_imports, executor.logger) == (["json", "os.path"], logger)
        assert executor.allow_pickle is False


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_closing_under_a_callbacks_nursery_gives_the_caller_our_error(unisolated):
    async def on_output(text):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            inside.set()

    async def execute():
        with pytest.raises(ExecutorUnusable, match="closed"):
            await executor.execute("print(1); import time; time.sleep(60)")

    inside = trio.Event()
    async with (
        AsyncBriqExecutor(backend=unisolated(), on_output=on_output) as executor,
        trio.open_nursery() as tasks,
    ):
        tasks.start_soon(execute)
        await inside.wait()
        await executor.aclose()


def test_a_guest_that_answers_only_the_last_repeat_cannot_stretch_a_job(memory_cloud):
    def stall(call, apply):
        CLOCK.skip(100)
        if next(requests) % 2:
            return dropped(call, apply)
        return forge(type="Running")(call, apply)

    requests = itertools.count()
    with BriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject("exec", stall, times=100)
        with pytest.raises(TransportError, match="lost"):
            executor("echo 1")
        memory_cloud.heal()
    assert next(requests) < 6
