import asyncio
import gc
import importlib.metadata
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from smolagents import CodeAgent
from smolagents.local_python_executor import PythonExecutor

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, ExecutionInterrupted, ExecutorUnusable, Lifecycle
from smolagents_briq.testing import ScriptedModel
from support.fake_briq import forbidden
from support.helpers import (
    IN_MEMORY,
    PATIENCE,
    agent_for,
    run_script,
    start_script,
    until,
    wait_until,
)


def test_it_has_the_arguments_of_the_async_executor():
    assert inspect.signature(BriqExecutor) == inspect.signature(AsyncBriqExecutor)


def test_the_wrapper_has_each_method_and_attribute_of_the_async_executor(memory_cloud):
    renamed = {"execute": "run_code_raise_errors", "aclose": "cleanup"}
    with BriqExecutor(client=memory_cloud.client()) as wrapper:
        wrapped = AsyncBriqExecutor(client=memory_cloud.client())
        names = {name for name in dir(wrapped) if not name.startswith("_")} - {"start", "blocking"}
        wrapper_names = {name for name in dir(wrapper) if not name.startswith("_")}
        assert wrapper_names == {renamed.get(name, name) for name in names} | {"state", "allow_pickle", "delete"}
        for name in names:
            if inspect.ismethod(method := getattr(wrapped, name)):
                twin = getattr(wrapper, renamed.get(name, name))
                assert inspect.signature(twin, eval_str=True) == inspect.signature(method, eval_str=True)


def test_the_entry_point_takes_what_smolagents_gives_a_remote_executor(memory_cloud):
    (entry_point,) = importlib.metadata.entry_points(group="smolagents.executors", name="briq")
    agent = CodeAgent([], ScriptedModel(), additional_authorized_imports=["csv"])
    arguments = (agent.additional_authorized_imports, agent.logger)
    with entry_point.load()(*arguments, client=memory_cloud.client()) as executor:
        assert isinstance(executor, PythonExecutor) and executor.lifecycle == "ready"
        assert (executor.additional_imports, executor.logger) == arguments


def test_calls_from_many_threads_get_their_own_results(memory_cloud):
    with BriqExecutor(client=memory_cloud.client()) as executor, ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda n: executor.run_code_raise_errors(f"echo {n}").output, range(24)))
    assert outputs == [str(n) for n in range(24)]


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop(unisolated):
    with BriqExecutor(backend=unisolated()) as executor:
        assert agent_for(executor, "x = 2", "final_answer(x)").run("As in a notebook.") == 2


def test_interrupt_works_from_another_thread(unisolated):
    started = threading.Event()
    with (
        BriqExecutor(backend=unisolated(), on_output=lambda text: started.set()) as executor,
        ThreadPoolExecutor() as pool,
    ):
        action = pool.submit(executor, "print('started')\nwhile True: pass")
        started.wait()
        executor.interrupt()
        assert isinstance(action.exception(), ExecutionInterrupted)
        assert executor.state["_print_outputs"] == "started\n" and executor.lifecycle is Lifecycle.POISONED


@pytest.mark.parametrize("recover", [False, True])
def test_ctrl_c_stops_the_code_and_comes_out_as_itself(recover):
    script = """
        import sys
        from support.helpers import on_one_loop_each, agent_for
        from smolagents_briq import BriqExecutor, LocalBackend, stop_when_poisoned

        backend, recover = LocalBackend(isolation="none"), sys.argv[1] == "True"
        with BriqExecutor(backend=backend, recover=recover, on_output=lambda text: print("started", flush=True)) as executor:
            agent = agent_for(executor, "x = 1; print(x)\\nwhile True: pass", step_callbacks=[stop_when_poisoned])
            try:
                agent.run("Spin.")
            except KeyboardInterrupt:
                print(executor.lifecycle, recover and executor("x").output)
    """
    with start_script(script, recover) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate()[0].splitlines()[-1] == ("ready 1" if recover else "poisoned False")


def test_ctrl_c_during_the_create_leaves_no_sandbox():
    script = """
import os, signal, time
def interrupt(call, apply):
    os.kill(os.getpid(), signal.SIGINT)
    threading.main_thread().join()
    return apply()
cloud.inject("create_sandbox", interrupt)
try:
    BriqExecutor(client=cloud.client())
except KeyboardInterrupt:
    atexit.register(lambda: print("destroys", cloud.count("destroy")))
"""
    assert run_script(IN_MEMORY + script)[0] == "destroys 1\nleft 0\n"


def test_a_forgotten_executor_warns_and_touches_nothing(memory_cloud):
    threads = set(threading.enumerate())
    executor = BriqExecutor(client=memory_cloud.client())
    with pytest.warns(ResourceWarning, match=executor.sandbox.id):
        del executor
        wait_until(lambda: gc.collect() >= 0 and {each.name for each in set(threading.enumerate()) - threads} == {"memory-machine"})  # fmt: skip
    assert memory_cloud.count("destroy") == 0


def test_neither_a_forgotten_executor_nor_an_abandoned_request_delays_the_exit():
    script = """
executor = BriqExecutor(client=cloud.client())
cloud.inject("exec", lambda call, apply: (arrived.set(), threading.Event().wait()))
arrived = threading.Event()
threading.Thread(target=executor, args=["echo 1"], daemon=True).start()
arrived.wait()
"""
    stdout, stderr = run_script(IN_MEMORY + script, env={"PYTHONWARNINGS": "default::ResourceWarning"})
    assert stdout == "left 1\n" and "bq_000001 was not destroyed" in stderr


def test_cleanup_works_from_an_atexit_handler():
    assert run_script(IN_MEMORY + "atexit.register(BriqExecutor(client=cloud.client()).cleanup)")[0] == "left 0\n"


@pytest.mark.parametrize("library", ["asyncio", "trio", "a stopped asyncio loop"])
def test_blocking_outlives_its_loop_only_to_clean_up(library, memory_cloud):
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with asyncio.Runner() as runner:
        runner.run(executor.start()) if " " in library else anyio.run(executor.start, backend=library)
        with pytest.raises(ExecutorUnusable, match="loop that started it has ended"):
            executor.blocking("echo 1")
    with pytest.raises(ExecutorUnusable, match="outside the event loop that started it"):
        anyio.run(executor.execute, "echo 1")
    executor.blocking.delete()
    assert not memory_cloud.machines and executor.blocking.sandbox is None


def test_a_failed_cleanup_comes_out_beside_the_bodys_error_and_can_be_retried(memory_cloud):
    memory_cloud.inject("destroy", forbidden, times=2)
    with pytest.raises(ExceptionGroup) as caught, BriqExecutor(client=memory_cloud.client()) as executor:
        raise KeyError("body")
    assert [type(error).__name__ for error in caught.value.exceptions] == ["KeyError", "BriqError"]
    with pytest.raises(KeyboardInterrupt) as caught, executor:
        raise KeyboardInterrupt
    assert executor.sandbox.id in caught.value.__notes__[0]
    executor.cleanup()
    executor.delete()
    assert memory_cloud.count("destroy") == 3 and not memory_cloud.machines


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_a_call_that_its_loop_ends_under_raises_our_error(library, memory_cloud, caplog):
    async def main():
        await executor.start()
        requests = memory_cloud.count()
        call = thread.submit(executor.blocking, "spin")
        await until(lambda: memory_cloud.count() > requests)
        return call

    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with ThreadPoolExecutor(1) as thread:
        error = anyio.run(main, backend=library).exception(PATIENCE)
    executor.blocking.cleanup()
    assert isinstance(error, ExecutorUnusable) and "unhandled exception" not in caplog.text


def test_a_forked_child_is_refused_and_the_parent_goes_on():
    source = """
import os
with BriqExecutor(client=cloud.client()) as executor:
    if not os.fork():
        try:
            executor("echo 1")
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    print(executor("answer 2").output)
"""
    stdout, _ = run_script(IN_MEMORY + source)
    assert stdout.endswith("left behind by a fork.\n2\nleft 0\n")
