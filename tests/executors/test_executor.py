"""The contract of the async executor, with real kernels on both backends."""

import logging
import subprocess
import sysconfig

import anyio
import pytest
from smolagents import AgentLogger

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    BriqExecutor,
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    Limits,
    LocalBackend,
    SetupError,
    run_agent,
)
from support.helpers import PATIENCE, agent_for, until
from support.tools import double

pytestmark = pytest.mark.anyio
SLEEP = "import time\nprint('started')\ntime.sleep(60)"


def watch(executor):
    """What the executor's actions print, from now on."""
    pieces = []
    executor.on_output = pieces.append
    return pieces


async def test_a_whole_life(backend, caplog, capsys):
    caplog.set_level(logging.INFO, "smolagents_briq")
    executor = AsyncBriqExecutor(None, AgentLogger(), backend=backend)
    assert (executor.lifecycle, executor.sandbox) == (Lifecycle.CREATING, None)
    with pytest.raises(ExecutorUnusable, match="until started"):
        await executor.execute("1")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(executor.start)
        tasks.start_soon(executor.start)
    await executor.start()
    sandbox = executor.sandbox.id
    actions = [
        "total = sum(rows)",
        "total = double(total)",
        "final_answer({'total': total})",
        "final_answer(total)",
    ]
    agent = agent_for(executor.blocking, *actions, tools=[double])
    assert await run_agent(agent, "Add up.", additional_args={"rows": [1, 2]}) == {"total": 6}
    assert await run_agent(agent, "Again.") == 6
    await anyio.to_thread.run_sync(agent.cleanup)
    await executor.aclose()
    assert (executor.lifecycle, executor.sandbox) == ("destroyed", None)
    for call in (executor.start, executor.list_files):
        with pytest.raises(ExecutorUnusable, match=r"unusable.*closed"):
            await call()
    moves = ["creating -> ready", "closing", "destroyed"]
    assert caplog.messages[-3:] == [f"Sandbox {sandbox}: {move}" for move in moves]
    assert "poisoned" not in caplog.text
    assert "starting the kernel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "kind"), [("while True: pass", ExecutionTimeout), ("import os; os._exit(1)", KernelDied)]
)
async def test_a_mishap_poisons_by_default(backend, code, kind):
    async with AsyncBriqExecutor(backend=backend, execution_timeout=0.5) as executor:
        with pytest.raises(kind):
            await executor.execute(code)
        assert executor.lifecycle is Lifecycle.POISONED
        with pytest.raises(ExecutorUnusable, match=f"unusable.*{kind.__name__}"):
            await executor.execute("1")
        await executor.interrupt()


async def test_interrupt_and_cancellation_keep_the_variables_with_recover(backend):
    async with AsyncBriqExecutor(backend=backend, recover=True) as executor:
        await executor.interrupt()
        await executor.execute("kept = 1")

        async def interrupt(text):
            await executor.interrupt()

        executor.on_output = interrupt
        with pytest.raises(ExecutionInterrupted, match="Variables are kept") as caught:
            await executor.execute(SLEEP)
        assert caught.value.logs == "started\n"
        with anyio.CancelScope() as scope:
            executor.on_output = lambda text: anyio.from_thread.run_sync(scope.cancel, token=token)
            token = anyio.lowlevel.current_token()
            await executor.execute(SLEEP)
        assert scope.cancelled_caught
        assert (await executor.execute("kept")).output == "1"


async def test_a_new_kernel_gets_everything_back_and_the_model_is_told(backend):
    async with AsyncBriqExecutor(backend=backend, recover=True) as executor:
        await executor.send_tools({"double": double})
        await executor.send_variables({"given": [1]})
        pieces = watch(executor)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(executor.execute, "given.append(2); print('started'); sum(range(10**12))")
            await until(lambda: pieces)
            tasks.cancel_scope.cancel()
        result = await executor.execute("given, double(2)")
        assert result.output == "([1], 4)" and "kernel was restarted" in result.logs


async def test_calls_take_turns_and_a_waiting_one_can_be_cancelled(backend):
    async with AsyncBriqExecutor(backend=backend) as executor:
        await executor.execute("order = []")
        async with anyio.create_task_group() as tasks:
            for n in range(5):
                tasks.start_soon(executor.execute, f"order += [{n}]; order += [{n}]")
                await anyio.wait_all_tasks_blocked()
            with anyio.CancelScope() as scope:
                scope.cancel()
                await executor.execute("order = None")
        assert (await executor.execute("order")).output == "[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]"


async def test_closing_does_not_wait_for_an_action(backend):
    async def execute():
        with pytest.raises(ExecutorUnusable, match="closed"):
            await executor.execute("print('started')\nwhile True: pass")

    executor = AsyncBriqExecutor(backend=backend, execution_timeout=10 * PATIENCE)
    await executor.start()
    pieces = watch(executor)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(execute)
        tasks.start_soon(execute)
        await until(lambda: pieces)
        tasks.start_soon(executor.aclose)
    assert executor.lifecycle is Lifecycle.DESTROYED


async def test_twelve_start_together(backend):
    async def work(n):
        async with AsyncBriqExecutor(backend=backend, limits=Limits(boot_timeout=120)) as executor:
            await executor.execute(f"n = {n}")
            ready.append(n)
            await until(lambda: len(ready) == 12)
            results[n] = (await executor.execute("n")).output

    ready, results = [], {}
    async with anyio.create_task_group() as tasks:
        for n in range(12):
            tasks.start_soon(work, n)
    assert results == {n: str(n) for n in range(12)}


async def test_misuse_is_an_error_and_not_a_deadlock(memory_cloud):
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        with pytest.raises(TypeError, match=r"executor\.blocking"):
            agent_for(executor)
        with pytest.raises(TypeError, match=r"executor\.blocking"):
            executor("1")
        for call in (executor.blocking.cleanup, lambda: agent_for(executor.blocking).run("On the loop.")):
            with pytest.raises(ExecutorUnusable, match="run_agent"):
                call()
        with pytest.raises(TypeError, match="code must be a str"):
            await executor.execute(b"1")
        assert executor and executor.lifecycle is Lifecycle.READY


@pytest.mark.parametrize(
    ("startup", "words"),
    [("raise SystemExit('no kernel today')", "no kernel today"), ("import time; time.sleep(60)", "boot_timeout")],
)
def test_a_kernel_that_cannot_start_leaves_nothing(startup, words, tmp_path, cloud, unisolated):
    (tmp_path / "ipykernel.py").write_text(startup)
    env = {"PYTHONPATH": str(tmp_path)}
    for backend in (BriqBackend(client=cloud.client(), env=env), unisolated(env=env)):
        with pytest.raises(SetupError, match=words):
            BriqExecutor(backend=backend, limits=Limits(boot_timeout=2))
    assert not cloud.machines


def test_the_kernel_has_no_port_and_none_of_the_hosts_environment(backend, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-host")
    with BriqExecutor(backend=backend) as executor:
        sockets = """import contextlib, os, socket
families = set()
for descriptor in os.listdir('/dev/fd'):
    with contextlib.suppress(OSError):
        probe = socket.socket(fileno=int(descriptor))
        families.add(probe.family.name)
        probe.detach()
families"""
        assert executor(sockets).output == "{'AF_UNIX'}"
        assert "sk-host" not in executor("import os; dict(os.environ)").output


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "30", None, True, 10**400])
def test_a_bad_timeout_is_refused(seconds, memory_cloud):
    with pytest.raises(ValueError, match="execution_timeout"):
        BriqExecutor(client=memory_cloud.client(), execution_timeout=seconds)
    with pytest.raises(ValueError, match="boot_timeout"):
        Limits(boot_timeout=seconds)
    executor = AsyncBriqExecutor()
    with pytest.raises(ValueError, match="execution_timeout"):
        executor.blocking.execution_timeout = seconds
    assert executor.blocking.execution_timeout == 30 and not memory_cloud.calls


class AsyncClient:
    async def create_sandbox(self): ...


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: BriqExecutor(backend=LocalBackend(), image="python:3.12-slim"), TypeError, "beside backend"),
        (lambda: BriqExecutor(backend=LocalBackend), TypeError, "backend must be"),
        (lambda: BriqExecutor("pandas"), TypeError, r"write \['pandas'\]"),
        (lambda: BriqExecutor([1]), TypeError, "named by a str"),
        (lambda: BriqExecutor(["--index-url=https://user:secret@x"]), ValueError, "'--index-url' is not a req"),
        (lambda: BriqExecutor(None, logging.getLogger()), TypeError, "AgentLogger"),
        (lambda: BriqExecutor(None, None, None), TypeError, "positional"),
        (lambda: BriqExecutor(LocalBackend()), TypeError, "other arguments by name"),
        (lambda: BriqExecutor(host_tools="search"), TypeError, r"write \['search'\]"),
        (lambda: BriqExecutor(host_tools=[print]), TypeError, "their names"),
        (lambda: BriqExecutor(on_output=[]), TypeError, "on_output"),
        (lambda: BriqExecutor(recover="no"), TypeError, "recover"),
        (lambda: BriqExecutor(limits={}), TypeError, "limits"),
        (lambda: BriqExecutor(client=AsyncClient()), TypeError, "sync briq_cloud.Briq"),
        (lambda: BriqExecutor(sleep="1m"), ValueError, "sleep"),
        (lambda: BriqExecutor(image=""), ValueError, "image"),
        (lambda: BriqExecutor(size=2), ValueError, "size"),
        (lambda: Limits(output_chars=1.5), ValueError, "output_chars"),
        (lambda: BriqBackend(env={"A": "1"}, secret_env={"A": "2"}), ValueError, "in both"),
        (lambda: BriqBackend(env=["A"]), TypeError, "mapping"),
        (lambda: LocalBackend(env={"A=B": "1"}), ValueError, "name"),
        (lambda: LocalBackend(env={"A": 1}), TypeError, "must be a str"),
        (lambda: LocalBackend(secret_env={"A": "\0"}), ValueError, "NUL"),
        (lambda: LocalBackend(isolation=None), ValueError, "isolation"),
        (lambda: LocalBackend(network="no"), TypeError, "network"),
        (lambda: LocalBackend(memory_mb=0), ValueError, "memory_mb"),
        (lambda: BriqExecutor(backend=LocalBackend(python="/no/python")), SetupError, "does not run as Python"),
    ],
)
def test_a_bad_argument_is_refused(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


def test_the_command_reports_a_missing_sdk():
    result = subprocess.run(
        ["smolagents-briq", "check"], capture_output=True, text=True, env={"PATH": sysconfig.get_path("scripts")}
    )
    assert result.returncode == 1 and "FAILED" in result.stdout
    assert "LocalBackend(isolation='auto')" in result.stderr and "Traceback" not in result.stderr
    assert result.stderr.endswith("run: smolagents-briq check --isolation auto\n")
