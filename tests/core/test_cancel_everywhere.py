"""A whole life, cancelled at each checkpoint in turn, and with each request failing in each way."""

import asyncio
import contextlib
import itertools
import os
import threading
import types
from unittest import mock

import anyio
import psutil
import pytest

from smolagents_briq import AsyncBriqExecutor, ExecutorError, Lifecycle
from smolagents_briq._concurrency.tasks import Call
from support.fake_briq import BriqError, Cloud, dropped, forbidden, garbled, rate_limited, refused, unanswered
from support.helpers import until
from support.memory_machine import MemoryMachine
from support.tools import Host

pytestmark = pytest.mark.anyio
WAYS = [("asyncio", "scope"), ("trio", "scope"), ("asyncio", "task once"), ("asyncio", "task repeatedly")]


async def toy_life(executor, noted):
    async with executor:
        await executor.send_variables({"x": 1})
        await executor.send_tools({"note": Host(lambda tag: noted.append(tag) or tag)})
        await executor.upload(b"data", "file")
        assert (await executor.execute("call 1")).output == "1"
        assert (await executor.execute("answer 2")).output == "2"


async def real_life(executor):
    async with executor:
        await executor.send_variables({"x": 1})
        assert (await executor.execute("x")).output == "1"


@types.coroutine
def stepping(coroutine, before_suspending):
    resume, value = coroutine.send, None
    while True:
        try:
            message = resume(value)
        except StopIteration:
            return
        before_suspending()
        try:
            resume, value = coroutine.send, (yield message)
        except BaseException as error:
            resume, value = coroutine.throw, error


async def cancel_at(checkpoint, way, coroutine):
    """Cancel the coroutine when it and the owner's child tasks have suspended that often. Say whether they did."""
    steps, run_call = itertools.count(1), Call.run
    reached = is_over = False

    def before_suspending():
        nonlocal reached
        step = next(steps)
        if not is_over and (step == checkpoint or (step > checkpoint and way == "task repeatedly")):
            reached = True
            scope.cancel() if way == "scope" else task.cancel()

    async def run():
        nonlocal is_over
        try:
            await stepping(coroutine, before_suspending)
        finally:
            is_over = True

    async def run_stepping(call):
        await stepping(run_call(call), before_suspending)

    with (
        mock.patch.object(Call, "run", run_stepping),
        anyio.CancelScope() as scope,
    ):
        if way == "scope":
            await run()
        else:
            task = asyncio.create_task(run())
            await asyncio.wait([task])
            assert task.cancelled() if reached else task.result() is None
    return reached


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "smolagents-briq"}


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize(("anyio_backend", "way"), WAYS)
async def test_cancelling_anywhere_leaves_nothing(way, recover, quick_retries):
    threads, tasks = our_threads(), len(anyio.get_running_tasks())
    for checkpoint in range(1, 500):
        cloud, noted = Cloud(MemoryMachine, latency=0.002), []
        executor = AsyncBriqExecutor(client=cloud.client(), recover=recover, host_tools=["note"])
        reached = await cancel_at(checkpoint, way, toy_life(executor, noted))
        if way == "scope":
            assert not cloud.machines  # by the time that the block is left
        await until(lambda: our_threads() <= threads and len(anyio.get_running_tasks()) == tasks)
        assert executor.lifecycle is Lifecycle.DESTROYED and not cloud.machines and len(noted) <= 1
        if not reached:
            break
    assert 15 < checkpoint < 499 and noted == ["1"]


@pytest.mark.parametrize(("anyio_backend", "way"), WAYS)
async def test_a_cancelled_action_is_stopped_and_the_next_is_its_own(way, quick_retries):
    cloud = Cloud(MemoryMachine, latency=0.002)
    async with AsyncBriqExecutor(client=cloud.client(), recover=True, execution_timeout=600) as executor:
        threads = our_threads()
        for checkpoint in (1, 2):
            assert await cancel_at(checkpoint, way, executor.execute(f"spin {checkpoint}"))
            await until(lambda: our_threads() <= threads and not cloud.machine.spinning.is_set())
            assert (await executor.execute(f"echo {checkpoint}")).output == str(checkpoint)


@pytest.mark.parametrize(("anyio_backend", "way"), WAYS)
async def test_a_sample_with_real_kernels(way, backend, cloud):
    children, threads = set(psutil.Process().children()), our_threads()
    stride = 1 if os.environ.get("SOAK") else 7
    for checkpoint in range(1 + len(way) % stride, 200, stride):
        executor = AsyncBriqExecutor(backend=backend)
        reached = await cancel_at(checkpoint, way, real_life(executor))
        await until(lambda: our_threads() <= threads)
        assert executor.lifecycle is Lifecycle.DESTROYED
        assert not cloud.machines and set(psutil.Process().children()) <= children
        if not reached:
            break
    assert 4 < checkpoint < 190


def malformed(call, apply):
    return garbled(call, apply) if call.op == "exec" else unanswered(call, apply)


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize("fault", [refused, rate_limited, unanswered, dropped, forbidden, malformed])
async def test_each_request_fails_in_turn(fault, recover, quick_retries, caplog):
    for request in range(9):
        cloud, noted, error = Cloud(MemoryMachine), [], None
        cloud.inject(None, fault, skip=request)
        executor = AsyncBriqExecutor(client=cloud.client(), recover=recover, host_tools=["note"])
        try:
            await toy_life(executor, noted)
        except (ExecutorError, BriqError) as caught:
            error = caught
        is_exec = cloud.calls[request].op == "exec"
        is_repeatable = recover or request in (1, 6)  # the boot, and the host tool's result
        is_fatal = fault is forbidden or (
            is_exec and (fault is malformed or (fault in (unanswered, dropped) and not is_repeatable))
        )
        assert (error is not None) == is_fatal, (request, error)
        assert cloud.most_alive <= 1 and len(noted) <= 1
        for id in cloud.machines:
            assert id in error.__notes__[0] and id in caplog.text
        await executor.aclose()
        assert not cloud.machines
    assert cloud.calls[request].op == "destroy"


@pytest.mark.parametrize("request_number", range(1, 5))
def test_a_sample_of_failures_with_real_kernels(cloud, request_number):
    cloud.inject(None, unanswered, skip=request_number)
    with contextlib.closing(cloud):
        anyio.run(real_life, AsyncBriqExecutor(client=cloud.client(), recover=True))
        assert cloud.count() == 6 and not cloud.machines
