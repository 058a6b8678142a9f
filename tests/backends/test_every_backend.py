"""What every backend must do. A fault that is mended on one of them gets its test here, so that it is on all."""

import datetime
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import zoneinfo

import anyio
import numpy as np
import psutil
import pytest
from PIL import Image
from smolagents import AgentLogger

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    CodeError,
    CommandBackend,
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorUnusable,
    KernelDied,
    Lifecycle,
    LocalBackend,
    run_agent,
)
from support.fake_briq import COVERAGE, Cloud
from support.helpers import PATIENCE, agent_for, is_alive, require_isolation, start_script, until, wait_until
from support.tools import Host, double
from support.wheels import make_wheel

pytestmark = pytest.mark.anyio

# Each backend runs on one event loop, and each transport on both, but briq's, which the lifecycle machine covers.
LOOPS = {"briq": "trio", "command": "asyncio", "bubblewrap": "asyncio", "landlock": "trio", "none": "asyncio"}
SECRET = 'it\'s "$(a secret)"\n; é'
SLEEP = "import time\nprint('started')\ntime.sleep(60)"
LITTER = """
import os
os.system('setsid sleep 300 & mkdir -p a/b && chmod 0 a')
for _ in range(1100): os.mkdir('deeper'); os.chdir('deeper')
os.chdir('/')
"""


@pytest.fixture(scope="module", params=LOOPS)
def kind(request):
    if request.param not in ("briq", "command"):
        require_isolation(request.param)
    return request.param


@pytest.fixture(scope="module")
def anyio_backend(kind):
    return LOOPS[kind]


def backend_of(kind, cloud, env=(), **options):
    if kind == "briq":
        return BriqBackend(client=cloud.client(), env=dict(env), **options)
    if kind == "command":
        return CommandBackend(["env"], python=sys.executable, env=COVERAGE | dict(env), **options)
    return LocalBackend(isolation=kind, env=(COVERAGE if kind == "none" else {}) | dict(env), **options)


@pytest.fixture(scope="module")
def shared_cloud():
    cloud = Cloud()
    yield cloud
    cloud.close()


@pytest.fixture(scope="module")
async def shared(kind, shared_cloud):
    backend = backend_of(kind, shared_cloud, {"STAGE": "a b"}, secret_env={"KEY": SECRET})
    executor = AsyncBriqExecutor(backend=backend, recover=True, rich_values=True, host_tools=["host"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "sk-host")
        await executor.start()
    yield executor
    await executor.aclose()


@pytest.fixture
async def executor(shared):
    """The one sandbox of this backend, for the tests whose subject is not its start or its end."""
    shared.execution_timeout, shared.on_output = PATIENCE, None
    await shared.execute("pass")  # takes any late text, and any news of a restart
    return shared


async def output(executor, code):
    return (await executor.execute(code)).output


async def crash(executor):
    with pytest.raises(KernelDied, match="status 1"):
        await executor.execute("__import__('os')._exit(1)")


def watch(executor):
    """What the executor's actions print, from now on."""
    pieces = []
    executor.on_output = pieces.append
    return pieces


async def test_only_the_variables_that_are_named_go_in_and_no_secret_is_in_argv(executor):
    variables = await output(executor, "import os; final_answer(dict(os.environ))")
    assert (variables["STAGE"], variables["KEY"]) == ("a b", SECRET) and "sk-host" not in str(variables)
    assert "a secret" not in str([each.info for each in psutil.process_iter(["cmdline"])])
    with pytest.raises(CodeError, match=r"OSError: \*\*\*"):
        await executor.execute("raise OSError(os.environ['KEY'])")


async def test_the_kernel_has_no_port(executor):
    code = """
import contextlib, os, socket
families = set()
for descriptor in os.listdir('/dev/fd'):
    with contextlib.suppress(OSError):
        probe = socket.socket(fileno=int(descriptor))
        families.add(probe.family.name)
        probe.detach()
families
"""
    assert await output(executor, code) == "{'AF_UNIX'}"


async def test_home_and_the_working_folder_are_apart_from_our_state(executor, kind):
    code = """
import sys
from pathlib import Path
folders = [Path.home(), Path.cwd(), Path(sys.prefix)]
final_answer([a.is_relative_to(b) for a in folders[:2] for b in folders if a is not b])
"""
    if kind == "briq":
        code = code.replace("folders[:2]", "folders[1:2]")  # There the whole machine is the code's, and so is home.
    assert not any(await output(executor, code))


async def test_calls_take_turns_and_a_waiting_one_can_be_cancelled(executor):
    await executor.execute("order = []")
    async with anyio.create_task_group() as tasks:
        for n in range(5):
            tasks.start_soon(executor.execute, f"order += [{n}]; order += [{n}]")
            await anyio.wait_all_tasks_blocked()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await executor.execute("order = None")
    assert await output(executor, "order") == "[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]"


async def test_a_timeout_an_interrupt_and_a_cancellation_keep_the_variables(executor):
    async def interrupt(text):
        await executor.interrupt()

    async def cancel(text):
        scope.cancel()

    await executor.interrupt()
    await executor.execute("kept = 1")
    executor.on_output = interrupt
    with pytest.raises(ExecutionInterrupted, match="Variables are kept") as caught:
        await executor.execute(SLEEP)
    assert caught.value.logs == "started\n"
    with anyio.CancelScope() as scope:
        executor.on_output = cancel
        await executor.execute(SLEEP)
    assert scope.cancelled_caught
    executor.execution_timeout, executor.on_output = 0.1, None
    with pytest.raises(ExecutionTimeout, match="Variables are kept"):
        await executor.execute("while True: pass")
    executor.execution_timeout = PATIENCE
    assert await output(executor, "kept") == "1"


async def test_a_new_kernel_gets_everything_back_and_the_model_is_told(executor):
    await executor.send_tools({"double": double, "host": Host(str)})
    await executor.send_variables({"given": [1]})
    await executor.upload(b"kept", "file")
    pieces = watch(executor)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(executor.execute, "given.append(2); print('started'); sum(range(10**12))")
        await until(lambda: pieces)
        tasks.cancel_scope.cancel()
    result = await executor.execute("given, double(2), open('file').read()")
    assert result.output == "([1], 4, 'kept')" and "kernel was restarted" in result.logs


async def test_text_on_every_descriptor_never_shifts_the_answers(executor):
    scribble = """
import os, time
for descriptor in range(3, 21):
    try:
        os.write(descriptor, b'some text that belongs to no message')
    except OSError:
        pass
time.sleep(60)
"""
    with pytest.raises(KernelDied, match="new kernel"):
        await executor.execute(scribble)
    assert await output(executor, "final_answer('first')") == "first"
    assert await output(executor, "final_answer('second')") == "second"


async def test_usage_counts_a_child_that_has_exited(executor, kind, shared_cloud):
    code = """
import os, time
if not os.fork():
    memory = b'x' * (200 * 2**20)
    while time.process_time() < 1: pass
    os._exit(0)
os.wait()
"""
    before = executor.usage()
    await executor.execute(code)
    requests, after = shared_cloud.count(), executor.usage()
    assert 0.95 <= after.cpu_seconds - before.cpu_seconds < 1.25  # A loaded machine makes our own share vary.
    assert 200 < after.peak_memory_mb < 600 and after.seconds > before.seconds + 1
    assert after.actions == before.actions + 1 and (after.cost_cents is None) == (kind != "briq")
    assert shared_cloud.count() == requests


async def test_the_applications_random_numbers_are_left_alone(executor):
    state = random.getstate()
    await executor.execute("import time; time.sleep(0.3)")  # The host's meter looks several times meanwhile.
    assert random.getstate() == state


async def test_none_of_our_code_imports_from_the_working_folder(executor, kind, shared_cloud, tmp_path):
    libraries = [
        "IPython",
        "PIL",
        "cloudpickle",
        "ipykernel",
        "numpy",
        "packaging",
        "pip",
        "smolagents",
        "uv",
        "zmq",
    ]
    names = [f"{name}.py" for name in (*sys.stdlib_module_names, *libraries, "sitecustomize")]
    for name in names:
        (tmp_path / name).write_text("open(__file__ + '.ran', 'w'); raise SystemError(__file__)")
    wheel = make_wheel(tmp_path, "extra", "extra")
    await executor.upload(tmp_path, ".")
    try:
        used = executor.usage().cpu_seconds
        await crash(executor)
        if kind == "briq":
            shared_cloud.machine.wake_cold()
        noon = datetime.datetime(2030, 1, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
        await executor.send_tools({"double": double, "host": Host(lambda _: [noon, Image.new("L", (2, 2))])})
        assert (await output(executor, "final_answer(host(double(1)))"))[0] == noon
        assert await executor.restore(await executor.snapshot()) == {}
        assert executor.usage().cpu_seconds > used  # It carries over to a new kernel, and to a new boot.
        await executor.send_variables({"array": np.arange(3)})
        with pytest.raises(CodeError, match="'語' / 0"):
            await executor.execute("1 + '語' / 0")
        assert (await executor.execute("!echo shell")).logs == "shell\n"
        await executor.install_packages([f"./{wheel.name}"])
        assert await output(executor, "import extra; final_answer([extra.VERSION, *array.tolist()])") == [
            "1.0",
            0,
            1,
            2,
        ]
        assert [name for name in await executor.list_files() if name.endswith(".ran")] == []
    finally:
        await executor.execute(f"import os\nfor name in {names}: os.remove(name)")


async def test_a_whole_life_leaves_nothing(kind, cloud, tmp_path, monkeypatch, caplog, capsys):
    async def execute_until_closed():
        with pytest.raises(ExecutorUnusable, match="closed"):
            await executor.execute("print('started')\nwhile True: pass")

    caplog.set_level(logging.INFO, "smolagents_briq")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    backend = backend_of(kind, cloud, {"TMPDIR": str(tmp_path)} if kind == "command" else {})
    executor = AsyncBriqExecutor(None, AgentLogger(), backend=backend, execution_timeout=10 * PATIENCE)
    earlier = set(psutil.Process().children(recursive=True))
    assert (executor.lifecycle, executor.sandbox) == (Lifecycle.CREATING, None)
    assert (executor.usage().seconds, executor.usage().cpu_seconds) == (0, 0)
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
    await executor.execute(LITTER if kind != "briq" else "pass")  # briq destroys the whole machine.
    family = set(psutil.Process().children(recursive=True)) - earlier

    pieces = watch(executor)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(execute_until_closed)
        tasks.start_soon(execute_until_closed)
        await until(lambda: pieces)
        tasks.start_soon(executor.aclose)
    await anyio.to_thread.run_sync(agent.cleanup)
    assert (executor.lifecycle, executor.sandbox) == ("destroyed", None)
    assert not (os.listdir(tmp_path) or cloud.machines)
    await until(lambda: not any(is_alive(each.pid) for each in family))

    for call in (executor.start, executor.list_files):
        with pytest.raises(ExecutorUnusable, match=r"unusable.*closed"):
            await call()
    usage = executor.usage()
    assert usage == executor.blocking.usage() and usage.actions == 6 and usage.cpu_seconds > 0
    moves = ["creating -> ready", "closing", "destroyed"]
    assert caplog.messages[-3:] == [f"Sandbox {sandbox}: {move}" for move in moves]
    assert "poisoned" not in caplog.text and "installing what is missing" in capsys.readouterr().out


def test_a_killed_host_leaves_nothing_even_if_it_has_forked(kind, tmp_path):
    if kind == "briq":
        pytest.skip("A briq sandbox outlives its host, until a sweep.")
    script = """
        import os, sys
        from smolagents_briq import BriqExecutor, CommandBackend, LocalBackend

        if sys.argv[1] == "command":
            backend = CommandBackend(["env"], python=sys.executable, env={"TMPDIR": os.environ["TMPDIR"]})
        else:
            backend = LocalBackend(isolation=sys.argv[1])
        executor = BriqExecutor(backend=backend)
        executor(sys.argv[2])
        if not os.fork():
            print(os.getpid(), flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with start_script(script, kind, LITTER, stdin=subprocess.PIPE, env={"TMPDIR": str(tmp_path)}) as host:
        fork, children = psutil.Process(int(host.stdout.readline())), psutil.Process(host.pid).children
        wait_until(lambda: "sleep" in [each.name() for each in children(recursive=True)])
        family = set(children(recursive=True)) - {fork}
        host.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(is_alive(each.pid) for each in family))
        assert is_alive(fork.pid) and os.listdir(tmp_path) == []
