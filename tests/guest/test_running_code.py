"""An action behaves as it would in CPython, and whatever it does is something that a model can act on."""

import re
import sys

import pytest

from smolagents_briq import BriqExecutor, CodeError, ExecutionTimeout, KernelDied, Lifecycle, Limits
from support.helpers import agent_for, local_backend


@pytest.fixture(scope="module", params=["none", "local"])
def module_backend(request, unisolated):
    """What matters to a running action is whether it is isolated, and not how its request came."""
    return unisolated() if request.param == "none" else local_backend()


def failure(executor, code, kind=CodeError):
    with pytest.raises(kind) as caught:
        executor(code)
    return caught.value


@pytest.mark.parametrize(
    ("code", "output", "logs"),
    [
        ("3 ** 2", "9", ""),
        ("'text'", "'text'", ""),
        ("x = 1", None, ""),
        ("", None, ""),
        ("print('a', end='')\nNone", None, "a"),
        ("__name__", "'__main__'", ""),
        ("import ipykernel.ipkernel as k; isinstance(get_ipython().kernel, k.IPythonKernel)", "True", ""),
        (
            "import os, sys\nprint('a'); os.system('echo b'); os.write(1, b'c\\n'); print('d', file=sys.stderr)",
            None,
            "a\nb\nc\nd\n",
        ),
        ("import ctypes\n_ = ctypes.CDLL(None).puts(b'from C'); print('after')", None, "from C\nafter\n"),
        ("print('x' + chr(0xD83D))", None, "x\\ud83d\n"),
        ("import os\n_ = os.write(1, b'\\xff\\xe4')", None, "\\xff\\xe4"),
        ("class R:\n    def __repr__(self): return chr(0xD83D)\nR()", "\\ud83d", ""),
        ("import sys; sys.stdin.read()", "''", ""),
        ("breakpoint(); 1", "1", ""),
        ("print('a'); exit(); print('b')", None, "a\n"),
        ("import asyncio\nasync def f(): return 5\nasyncio.run(f())", "5", ""),
        ("import asyncio\nawait asyncio.sleep(0, 5)", "5", ""),
        ("import asyncio\nt = asyncio.create_task(asyncio.sleep(0, 2))\nawait t + asyncio.run(asyncio.sleep(0, 3))", "5", ""),
        ("import asyncio\nasyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 5))", "5", ""),
        ("import asyncio\nasyncio.get_event_loop().close()", None, ""),
        ("import multiprocessing\ndef neg(n): return -n\nwith multiprocessing.Pool(2) as p: r = p.map(neg, [-1, -2])\nr", "[1, 2]", ""),
        ("import os\nif pid := os.fork(): os.waitpid(pid, 0)\nprint(bool(pid))", None, "False\nTrue\n"),
        ("import os, sys\nif not (pid := os.fork()): sys.exit(3)\nos.waitpid(pid, 0)[1] >> 8", "3", ""),
        ("display({'a': 1})", None, "{'a': 1}\n"),
        ("import pandas as pd\ndisplay(pd.DataFrame({'a': [7]}))", None, "   a\n0  7\n"),
        ("!echo shell", None, "shell\n"),
        ("%matplotlib inline\n1", "1", ""),
        ("def g(): return 1\nimport inspect; print(inspect.getsource(g), end='')", None, "def g(): return 1\n"),
    ],
)  # fmt: skip
def test_output_and_logs(executor, code, output, logs):
    result = executor(code)
    assert (result.output, result.logs, result.is_final_answer) == (output, logs, False)


def test_logs_belong_to_their_own_action(executor):
    assert executor("print('one')").logs == "one\n"
    assert failure(executor, "print('two'").name == "SyntaxError"
    assert executor.state["_print_outputs"] == ""
    assert failure(executor, "print('three'); 1/0").logs == executor.state["_print_outputs"] == "three\n"


@pytest.mark.parametrize(
    ("code", "name", "parts"),
    [
        ("d = {}\nd['k']", "KeyError", ["line 2", "d['k']", "KeyError: 'k'"]),
        ("assert 1 == 2", "AssertionError", ["line 1", "assert 1 == 2"]),
        ("try: 1/0\nexcept Exception as b: raise KeyError('A') from b", "KeyError", ["While handling ZeroDivisionError"]),
        ("import json\njson.loads('{')", "JSONDecodeError", ["line 2", "decoder.py"]),
        ("import asyncio\nawait asyncio.sleep(0)\n1/0", "ZeroDivisionError", ["line 3"]),
        ("x = (", "SyntaxError", ["line 1", "x = ("]),
        ("return 1", "SyntaxError", ["outside function"]),
        ("'\ud83d'", "UnicodeEncodeError", ["surrogates"]),
        ("raise ValueError(chr(0xD83D))", "ValueError", ["\\ud83d"]),
        ("input('name? ')", "EOFError", []),
        ("import pdb; pdb.set_trace(); 1", "BdbQuit" if sys.version_info < (3, 14) else "SystemExit", []),
        ("import sys; sys.exit(3)", "SystemExit", ["SystemExit: 3"]),
        ("exit('why')", "SystemExit", ["SystemExit: why"]),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", []),
        ("def f(): f()\nf()", "RecursionError", [" times]"]),
        ("class E(Exception):\n    def __str__(self): 1/0\nraise E", "E", []),
        ("class R:\n    def __repr__(self): 1/0\nR()", "ZeroDivisionError", ["__repr__"]),
        ("raise ExceptionGroup('g', [OSError('inner')])", "ExceptionGroup", ["inner"]),
    ],
)  # fmt: skip
def test_errors_have_a_plain_traceback_and_keep_the_variables(executor, code, name, parts):
    executor("kept = 42")
    error = failure(executor, code)
    assert error.name == name
    assert all(part in str(error) for part in parts), str(error)
    assert not re.search(r"\x1b|_guest|IPython|ipykernel|base_events|ast\.py", error.traceback)
    assert executor("kept").output == "42"


def test_an_error_never_skips_the_next_action(executor):
    for _ in range(50):
        failure(executor, "1/0")
        assert executor("6*7").output == "42"


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.close()",
        "import sys, io; sys.stdout = io.StringIO()",
        "import sys, io; sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "import os; os.close(1)",
        "import sys; sys.setrecursionlimit(40)",
        "import signal; _ = signal.signal(signal.SIGINT, signal.SIG_IGN)",
    ],
)
def test_an_action_cannot_blind_the_next(executor, code):
    executor(code)
    assert executor("print('seen')").logs == "seen\n"


def test_a_flood_keeps_both_ends_and_says_how_much_was_cut(executor):
    logs = executor("for i in range(20000): print(i, flush=True)\nprint('END')").logs
    head, cut, tail = re.fullmatch(r"(.*)\n\[\.\.\. ([\d,]+) characters cut \.\.\.\]\n(.*)", logs, re.S).groups()
    whole = "".join(f"{i}\n" for i in range(20000)) + "END\n"
    assert whole.startswith(head) and whole.endswith(tail) and min(len(head), len(tail)) > 30_000
    assert len(head) + int(cut.replace(",", "")) + len(tail) == len(whole)
    assert len(logs) <= 65_536


def test_logs_and_the_result_share_one_budget(executor):
    assert executor("print('x' * 70000); 42").output == "42"
    result = executor("print('語' * 70000); 'y' * 70000")
    assert 65_000 < len(result.logs) + len(result.output) <= 65_536
    assert "characters cut" in result.logs and "characters cut" in result.output
    assert len(str(failure(executor, "raise ValueError('z' * 10**6)"))) <= 65_536
    assert executor("print('x' * 65535)").logs == "x" * 65535 + "\n"


def test_late_text_is_in_the_next_logs(executor):
    executor(
        "import threading\ngo, done = threading.Event(), threading.Event()\n"
        "threading.Thread(target=lambda: (go.wait(), print('late'), done.set())).start()"
    )
    assert executor("1+1").output == "2"
    assert executor("go.set(); done.wait()").logs == "late\n"


def test_a_child_that_keeps_printing_delays_nothing(executor):
    executor("import subprocess\nchild = subprocess.Popen(['yes'])")
    assert executor("1+1").output == "2"
    executor("child.kill(); child.wait()")


def test_a_figure_is_explained_and_does_not_replace_the_value(executor):
    result = executor("import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]); plt.show(); 42")
    assert result.output == "42"
    assert "not shown" in result.logs and "savefig" in result.logs


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os; os._exit(9)", "status 9"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os.kill(os.getpid(), 9)", "memory"),
    ],
)
def test_a_dead_kernel_is_named_and_replaced(executor, code, words):
    executor.send_variables({"given": 1})
    error = failure(executor, f"mine = 2; print('so far', end='')\n{code}", KernelDied)
    assert words in str(error) and "are gone" in str(error)
    assert error.logs == "so far"
    result = executor("given, 'mine' in globals()")
    assert (result.output, result.logs) == ("(1, False)", "")


MARKED = "import os, subprocess, threading, time, asyncio\nprint('half')\n"
SLEEPERS = "[p for p in __import__('psutil').Process().parent().children(True) if p.name() == 'sleep' and p.status() != 'zombie']"


@pytest.mark.parametrize(
    ("code", "is_kept"),
    [
        ("time.sleep(60)", True),
        ("await asyncio.sleep(60)", True),
        ("asyncio.run(asyncio.sleep(60))", True),
        ("subprocess.run('sleep 99', shell=True)", True),
        ("os.system('trap \"\" INT; sleep 99')", True),
        ("os.system('setsid sleep 99 &'); time.sleep(60)", True),
        ("try: time.sleep(60)\nexcept KeyboardInterrupt: pass", True),
        ("sum(range(10**12))", False),
        ("while True:\n    try: time.sleep(60)\n    except BaseException: pass", False),
        ("threading.Thread(target=time.sleep, args=[60]).start(); time.sleep(60)", False),
    ],
)
def test_a_timeout_stops_the_code_for_good(executor, code, is_kept):
    executor("mine = 1")
    executor.execution_timeout = 0.5
    error = failure(executor, MARKED + code, ExecutionTimeout)
    executor.execution_timeout = 30
    assert error.logs.startswith("half\n")
    assert ("Variables are kept" if is_kept else "are gone") in str(error)
    assert executor(f"'mine' in globals(), {SLEEPERS}").output == f"({is_kept}, [])"


def test_a_timeout_stops_a_job_in_an_earlier_actions_thread_pool(executor):
    executor("import asyncio, time\nawait asyncio.to_thread(int)")
    executor.execution_timeout = 0.5
    assert "are gone" in str(failure(executor, "await asyncio.to_thread(time.sleep, 60)", ExecutionTimeout))


def test_a_failed_actions_tasks_do_not_answer_for_the_next(executor):
    executor("import asyncio\ngo = asyncio.Event()\nasync def late():\n    await go.wait()\n    final_answer(1)")
    failure(executor, "task = asyncio.ensure_future(late())\nawait asyncio.sleep(0)\n1/0")
    result = executor("go.set()\nawait asyncio.wait([task])\ntask.cancelled()")
    assert (result.output, result.is_final_answer) == ("True", False)


def test_a_long_line_is_whole_after_stdout_was_made_non_blocking(executor):
    executor("import os; os.set_blocking(1, False)")
    assert executor("print('y' * 5_000_000 + 'END')").logs.endswith("END\n")


def test_a_timeout_spares_what_earlier_actions_started(executor):
    executor("import subprocess; server = subprocess.Popen(['sleep', '99'])")
    executor.execution_timeout = 0.2
    failure(executor, "while True: pass", ExecutionTimeout)
    executor.execution_timeout = 30
    assert executor("alive = server.poll() is None; server.kill(); server.wait(); alive").output == "True"


def test_an_agent_survives_whatever_its_actions_do(executor, capsys):
    actions = [
        "print('[/bold] ' + chr(0xD83D)); raise ValueError('[/red]' + chr(0xD83D))",
        "10 ** 5000",
        "final_answer(10 ** 5000)",
        "final_answer(chr(0xD83D))",
        "import os; os._exit(1)",
        "final_answer('done')",
    ]
    agent = agent_for(executor, *actions, verbosity_level=2)
    assert agent.run("Try things.") == "done"
    assert [step.error is not None for step in agent.memory.steps[1:]] == [True] * 5 + [False]
    assert capsys.readouterr().out.encode()


def test_small_limits_hold(backend):
    with BriqExecutor(backend=backend, limits=Limits(code_bytes=100, output_chars=10)) as executor:
        with pytest.raises(ValueError, match=r"101 bytes.*100 \(code_bytes\)"):
            executor("#" * 101)
        result = executor("print('x' * 99); 42")
        assert result.output == "42" and len(result.logs) <= 8
        assert executor.lifecycle is Lifecycle.READY


def test_code_larger_than_one_request_runs(executor):
    assert executor(f"len({'é' * 2_000_000!r})").output == "2000000"
