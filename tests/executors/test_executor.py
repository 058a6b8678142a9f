"""The contract of the async executor, apart from what `backends/test_every_backend.py` runs on each backend."""

import logging
import subprocess
import sysconfig

import anyio
import pytest

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    BriqExecutor,
    ExecutionTimeout,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    Limits,
    LocalBackend,
    SetupError,
)
from support.helpers import agent_for, local_backend, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("anyio_backend", "make_backend", "code", "kind"),
    [
        ("asyncio", "local", "while True: pass", ExecutionTimeout),
        ("trio", "briq", "import os; os._exit(1)", KernelDied),
    ],
    indirect=["make_backend"],
)
async def test_a_mishap_poisons_by_default(backend, code, kind):
    async with AsyncBriqExecutor(backend=backend, execution_timeout=0.5) as executor:
        with pytest.raises(kind):
            await executor.execute(code)
        assert executor.lifecycle is Lifecycle.POISONED
        with pytest.raises(ExecutorUnusable, match=f"unusable.*{kind.__name__}"):
            await executor.execute("1")
        await executor.interrupt()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_twelve_start_together(cloud):
    async def work(n):
        backend = BriqBackend(client=cloud.client()) if n % 2 else local_backend()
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
