import asyncio
import contextvars
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.lowlevel
import pandas as pd
import pytest
from smolagents import MCPClient

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    CodeError,
    ExecutionInterrupted,
    ExecutorUnusable,
    Lifecycle,
    Limits,
)
from support.helpers import PATIENCE, ROOT, agent_for, until
from support.tools import Host, Required, closure, pick

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:host_tools names")]
REQUEST = contextvars.ContextVar("request")


@pytest.fixture(scope="module")
def hosting(module_backend):
    limits = Limits(host_tool_calls=30, value_bytes=10_000)
    names = ["host", "pick", "scale", "add", "helper", "final_answer_check"]
    with BriqExecutor(backend=module_backend, host_tools=names, limits=limits, recover=True) as executor:
        yield executor


def test_tools_that_the_sandbox_refuses_work(hosting):
    for scale in (Required(3), closure(3)):
        hosting.send_tools({"scale": scale})
        assert hosting("scale(5), scale(x=1), scale({'x': 2})").output == "(15, 3, 6)"


def test_a_tool_can_hold_a_connection_and_return_a_table(hosting):
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.executescript("create table t (n); insert into t values (1), (2)")
    hosting.send_tools({"host": Host(lambda query: pd.read_sql(query, connection))})
    assert hosting("int(host('select n from t').n.sum())").output == "3"
    connection.close()


def test_an_mcp_tool_works_only_on_the_host(hosting, executor):
    from mcp import StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=[str(ROOT / "tests/support/mcp_server.py")])
    with MCPClient(server, structured_output=False) as tools:
        assert agent_for(hosting, "final_answer([add(a=2, b=3), add(4)])", tools=tools).run("Add.") == ["5", "4"]
        with pytest.raises(ValueError, match=r"add cannot run in the sandbox(.|\n){,200}host_tools"):
            executor.send_tools({"add": tools[0]})


def test_a_managed_agent_runs_in_its_own_sandbox(hosting, executor):
    helper = agent_for(executor, "final_answer(n * 2)", name="helper", description="Doubles.")
    manager = agent_for(hosting, "final_answer(helper('Double it.', {'n': 21}))", managed_agents=[helper])
    assert manager.run("Delegate.").endswith("42")


def test_a_managed_agent_without_a_sandbox_is_warned_of(hosting):
    with pytest.warns(UserWarning, match="helper runs its generated code on the host"):
        hosting.send_tools({"helper": agent_for(None, name="helper", description="Helps.")})


def test_a_name_that_matches_no_tool_is_warned_of(hosting):
    with pytest.warns(UserWarning, match="host_tools names .*final_answer_check"):
        hosting.send_tools({})


class Rejected(PermissionError):
    pass


@pytest.mark.parametrize(
    ("error", "catch", "seen"),
    [
        (KeyError("k"), "KeyError", "('KeyError', \"'k'\")"),
        (Rejected("no"), "PermissionError", "('Rejected', 'no')"),
        (FileNotFoundError(2, "Gone", "f"), "FileNotFoundError", "('FileNotFoundError', \"[Errno 2] Gone: 'f'\")"),
        (SystemExit(3), "Exception", "('SystemExit', '3')"),
        (ExceptionGroup("g", [KeyError()]), "Exception", "('ExceptionGroup', 'g (1 sub-exception)')"),
    ],
)
def test_an_exception_crosses_without_its_traceback(hosting, error, catch, seen):
    def private_function(x):
        raise error

    hosting.send_tools({"host": Host(private_function)})
    assert hosting(f"try: host()\nexcept {catch} as e: r = type(e).__name__, str(e)\nr").output == seen
    with pytest.raises(CodeError) as caught:
        hosting("host()")
    assert "private_function" not in str(caught.value) and "test_host_tools" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("pick('12')", "items must be array of integer"),
        ("pick([1, '2'])", "items must be array of integer"),
        ("pick([True])", "items must be array of integer"),
        ("pick([1], 'middle')", r"mode must be \['min', 'max'\]"),
        ("pick([1], sanitize_inputs_outputs=True)", "no argument 'sanitize_inputs_outputs'"),
        ("pick([1], items=[2])", "two values"),
        ("pick([1], 'min', 1, 2)", "takes 3 arguments"),
        ("pick()", "missing 1 required"),
        ("pick([print])", "is a builtin_function"),
        ("pick([1] * 10_000)", "value_bytes"),
        ("pick(__import__('numpy').arange(2))", "Return arrays as lists"),
    ],
)
def test_arguments_are_checked(hosting, call, words):
    hosting.send_tools({"pick": pick})
    with pytest.raises(CodeError, match=words):
        hosting(call)
    assert hosting("pick([2, 1], limit=None)").output == "1"


def test_audio_is_data_and_never_a_path_on_the_host(hosting):
    listener = Host(len)
    listener.inputs = {"x": {"type": "audio", "description": "A sound."}}
    hosting.send_tools({"host": listener})
    assert hosting("host((16_000, [0.0]))").output == "2"
    for path in ("'speech.wav'", "__import__('pathlib').Path('speech.wav')"):
        with pytest.raises(CodeError, match="x must be audio"):
            hosting(f"host({path})")


def test_a_result_that_cannot_cross_is_an_error_in_the_action(hosting):
    hosting.send_tools({"host": Host(lambda x: {"lock": threading.Lock()})})
    with pytest.raises(CodeError, match=r"result of host\['lock'\] is a lock"):
        hosting("host()")


def test_calls_are_capped_for_each_action(hosting):
    calls = []
    hosting.send_tools({"host": Host(calls.append)})
    with pytest.raises(CodeError, match=r"30 times \(host_tool_calls\)"):
        hosting("for n in range(99): host(n)")
    hosting("host(30)")
    assert calls == list(range(31))


def test_threads_can_call_and_processes_are_told_that_they_cannot(hosting):
    hosting.send_tools({"host": Host(lambda x: x * x)})
    code = "from concurrent.futures import ThreadPoolExecutor as T\nwith T(8) as t: r = list(t.map(host, range(16)))\nr"
    assert hosting(f"{code} == [n * n for n in range(16)]").output == "True"
    with pytest.raises(CodeError, match="child process cannot call"):
        hosting("import multiprocessing as m\ndef f(n): return host(n)\nwith m.Pool(1) as p: p.map(f, [1])")


def test_a_tool_that_is_no_longer_offered_is_gone(hosting):
    hosting.send_tools({"host": Host(str)})
    hosting("alias = host")
    hosting.send_tools({})
    for name in ("host", "alias"):
        with pytest.raises(CodeError, match="NameError"):
            hosting(f"{name}(1)")


async def test_tools_run_in_the_right_thread_with_the_callers_context(backend):
    async def on_loop(x):
        await anyio.lowlevel.checkpoint()
        return [threading.get_ident(), REQUEST.get()]

    async with AsyncBriqExecutor(backend=backend, host_tools=[Host(None)]) as executor:
        REQUEST.set("r1")
        await executor.send_tools({"host": Host(on_loop)})
        assert (await executor.execute("final_answer(host())")).output == [threading.get_ident(), "r1"]
        await executor.send_tools({"host": Host(lambda x: anyio.run(on_loop, x))})
        thread, request = (await anyio.to_thread.run_sync(executor.blocking, "final_answer(host())")).output
        assert thread != threading.get_ident() and request == "r1"


async def test_the_actions_clock_stops_and_the_tool_has_its_own(backend):
    release = threading.Event()
    limits = Limits(host_tool_timeout=1.5)
    async with AsyncBriqExecutor(
        backend=backend, host_tools=["host"], limits=limits, execution_timeout=1
    ) as executor:
        await executor.send_tools({"host": Host(lambda x: release.wait(PATIENCE))})
        with pytest.raises(CodeError, match=r"TimeoutError: host did not return in 1.5 s"):
            await executor.execute("host()")
        release.set()
        assert (await executor.execute("host()")).output == "True"


async def test_an_action_can_be_interrupted_or_cancelled_during_a_call(backend):
    calls, release = [], threading.Event()
    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], recover=True) as executor:
        await executor.send_tools({"host": Host(lambda x: (calls.append(x), release.wait(PATIENCE), x)[2])})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(executor.execute, "kept = 1; host('cancelled')")
            await until(lambda: calls)
            tasks.cancel_scope.cancel()
        release.set()
        assert (await executor.execute("kept, host('next')")).output == "(1, 'next')"
        await executor.send_tools({"host": Host(lambda x: executor.interrupt())})
        with pytest.raises(ExecutionInterrupted, match="Variables are kept"):
            await executor.execute("host(); import time; time.sleep(60)")


def test_a_tool_cannot_call_its_own_executor_but_can_close_it(backend):
    with BriqExecutor(backend=backend, host_tools=["host"]) as executor:
        executor.send_tools({"host": Host(executor)})
        with pytest.raises(CodeError, match="own host tool or on_output cannot call it"):
            executor("host('1')")
        executor.send_tools({"host": Host(lambda x: executor.cleanup())})
        with pytest.raises(ExecutorUnusable, match="closed"):
            executor("host()")
    assert executor.lifecycle is Lifecycle.DESTROYED


def test_a_call_that_races_with_an_interrupt_is_not_made(memory_cloud):
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"], recover=True) as executor:
        executor.send_tools({"note": Host((calls := []).append)})
        with ThreadPoolExecutor() as threads:
            action = threads.submit(executor, "spin_then_call 1")
            memory_cloud.machine.spinning.wait()
            executor.interrupt()
        assert isinstance(action.exception(), ExecutionInterrupted) and not calls


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio has no cancelled futures
async def test_a_tools_or_callbacks_own_cancellation_is_not_the_callers(backend):
    async def await_cancelled(x):
        future = asyncio.Future()
        future.cancel()
        await future

    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], on_output=await_cancelled) as executor:
        await executor.send_tools({"host": Host(await_cancelled)})
        with pytest.raises(CodeError, match="awaited something that had been cancelled"):
            await executor.execute("print(1); host()")
        assert executor.lifecycle is Lifecycle.READY


async def test_cancelling_the_caller_cancels_an_async_tool(backend):
    async def give_up(x):
        scope.cancel()
        await anyio.sleep_forever()

    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], recover=True) as executor:
        await executor.send_tools({"host": Host(give_up)})
        with anyio.CancelScope() as scope:
            await executor.execute("went_on = False\ntry: host()\nexcept Exception: went_on = True")
        assert scope.cancelled_caught and (await executor.execute("went_on")).output == "False"


def test_a_numpy_array_fits_an_array_input(backend):
    with BriqExecutor(backend=backend, host_tools=["pick"], rich_values=True) as executor:
        executor.send_tools({"pick": pick})
        assert executor("import numpy; pick(numpy.array([3, 2]))").output == "2"
