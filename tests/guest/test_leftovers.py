"""Nothing that one action patches, arms, writes or leaves running changes how a later one ends."""

import os
import signal

import pytest

from smolagents_briq import BriqExecutor, CodeError, ExecutionTimeout, LocalBackend
from support.helpers import run_as_nobody

PRELUDE = """
import asyncio, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
go, done = threading.Event(), threading.Event()
def answer_late():
    go.wait()
    try: final_answer('old')
    finally: done.set()
"""


@pytest.fixture(scope="module")
def module_backend(unisolated):
    return unisolated()


@pytest.mark.parametrize(
    "leftover",
    [
        "threading.Timer(0, answer_late).start()",
        "threading.Thread(target=lambda: (go.wait(), threading.Thread(target=answer_late).start())).start()",
        "pool = ThreadPoolExecutor(1); pool.submit(answer_late)",
        "pool = ThreadPoolExecutor(1); pool.submit(go.wait); pool.submit(answer_late)",
        "threading.Thread(target=lambda: (go.wait(), ThreadPoolExecutor().submit(answer_late))).start()",
        "go.set(); asyncio.get_event_loop().call_soon(answer_late)",
        "import _thread; _thread.start_new_thread(answer_late, ())",
    ],
)
def test_what_an_earlier_action_left_cannot_answer(executor, leftover):
    executor(PRELUDE + leftover)
    assert executor("go.set()\nawait asyncio.to_thread(done.wait)\nfinal_answer('new')").output == "new"


@pytest.mark.parametrize(
    "code",
    [
        "pool.submit(final_answer, 1).result()",
        "thread = threading.Thread(target=final_answer, args=[1]); thread.start(); thread.join()",
        "await asyncio.to_thread(final_answer, 1)",
        "await asyncio.get_running_loop().run_in_executor(pool, final_answer, 1)",
    ],
)
def test_an_actions_own_thread_or_job_answers_even_in_an_old_pool(executor, code):
    executor(PRELUDE + "pool = ThreadPoolExecutor(1); pool.submit(int).result()")
    result = executor(code)
    assert (result.output, result.is_final_answer, result.logs) == (1, True, "")


def test_an_answer_stands_when_the_action_then_waits_past_its_timeout(unisolated):
    with BriqExecutor(backend=unisolated(), execution_timeout=0.5) as executor:
        code = "with ThreadPoolExecutor() as pool:\n    pool.submit(answer_late)\n    final_answer(1)"
        assert executor(PRELUDE + code).output == 1
        assert executor("go.set(); done.wait(); final_answer(2)").output == 2


@pytest.mark.parametrize(
    "code",
    ["try: time.sleep(60)\nexcept KeyboardInterrupt: final_answer(1)", "os.system('sleep 60'); final_answer(1)"],
)
def test_an_answer_after_the_timeout_does_not_count(executor, code):
    executor(PRELUDE)
    executor.execution_timeout = 0.2
    with pytest.raises(ExecutionTimeout):
        executor(code)


@pytest.mark.parametrize(
    "patch",
    [
        "json.dumps = functools.partial(json.dumps, indent=2)",
        "json.dumps = json.loads = None",
        "time.monotonic = time.time = os.getpid = os.dup2 = signal.signal = ast.parse = None",
        "builtins.print = builtins.compile = builtins.eval = builtins.open = None",
        "asyncio.set_event_loop = asyncio.all_tasks = None",
    ],
)
def test_an_actions_patches_do_not_reach_us(executor, patch):
    executor(
        "import ast, asyncio, builtins, functools, json, os, signal, time\n"
        "saved = [(module, dict(vars(module))) for module in (ast, asyncio, builtins, json, os, signal, time)]\n"
        + patch
    )
    assert executor("1 + 1").output == "2"
    assert executor("final_answer({'a': [1]})").output == {"a": [1]}
    with pytest.raises(CodeError, match="ZeroDivisionError"):
        executor("1/0")
    executor("for module, names in saved: vars(module).update(names)")


def test_an_alarm_ends_with_its_action(executor):
    executor(PRELUDE + "signal.alarm(30)")
    assert executor("signal.alarm(0)").output == "0"


def test_a_handler_runs_in_later_actions_and_not_between_them(executor):
    code = "def handler(*args): raise OSError('handled')\nsignal.signal(signal.SIGUSR1, handler)\nos.getpid()"
    os.kill(int(executor(PRELUDE + code).output), signal.SIGUSR1)
    executor.send_variables({"handled_by_now": 1})
    with pytest.raises(CodeError, match="handled"):
        executor("signal.raise_signal(signal.SIGUSR1)")


def test_a_profile_function_sees_later_actions_and_not_what_comes_between(executor):
    executor(PRELUDE + "seen = set(); sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))")
    code = "def mine(): pass\nmine(); sys.setprofile(None); 'mine' in seen, 'unpack_command' in seen"
    assert executor(code).output == "(True, False)"


def test_a_blocked_interrupt_is_unblocked(executor):
    executor(PRELUDE + "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
    executor.execution_timeout = 0.2
    with pytest.raises(ExecutionTimeout, match="Variables are kept"):
        executor("time.sleep(60)")


def test_the_working_folder_on_pythonpath_shadows_nothing_of_ours(unisolated, tmp_path):
    for name in ("types", "json", "zmq"):
        (tmp_path / f"{name}.py").write_text("raise SystemError('shadowed')")
    (tmp_path / "mine.py").write_text("VALUE = 1")
    # coverage starts before our code, and would import from there itself.
    backend = LocalBackend(isolation="none", workdir=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    with BriqExecutor(backend=backend) as executor:
        assert executor("import mine; mine.VALUE").output == "1"


@pytest.mark.parametrize("remake", ["os.mkdir(here)", "pass"])
def test_an_upload_is_found_after_the_code_deleted_its_folder(executor, remake):
    executor(f"import os, shutil\nhere = os.getcwd(); shutil.rmtree(here); {remake}")
    executor.upload(b"found", "new.txt")
    assert executor("open('new.txt').read()").output == "'found'"


def test_an_interrupt_is_heard_while_a_background_job_holds_the_process_cap():
    script = """
        from smolagents_briq import BriqExecutor, ExecutionInterrupted, LocalBackend
        with BriqExecutor(backend=LocalBackend(), recover=True) as executor:
            executor('''import subprocess, threading, time
        children, is_full = [], threading.Event()
        def fill():
            for _ in range(1000):
                try: children.append(subprocess.Popen(["sleep", "60"]))
                except BlockingIOError: is_full.set(); time.sleep(0.05)
        threading.Thread(target=fill).start()
        assert is_full.wait(25)''')
            executor.on_output = lambda text: executor.interrupt()
            try:
                executor("print('started'); time.sleep(600)")
            except ExecutionInterrupted as error:
                print(error)
    """
    assert run_as_nobody(script) == "The action was interrupted. Variables are kept.\n"
