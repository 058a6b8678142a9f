"""The same program gives the same output and status as an action as it does as a script whose output is piped."""

import shutil
import sys

import pytest

from smolagents_briq import BriqExecutor, CodeError
from support.differential import as_action, as_script

PROGRAMS = {
    "no terminal": """
        import os, sys, shutil
        print([stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)], shutil.get_terminal_size())
        print([name for name in os.environ if any(word in name for word in ("COLOR", "TERM", "PAGER", "JPY", "IPY"))])
    """,
    "no notebook": """
        import builtins, sys, __main__
        print(hasattr(sys, "ps1"), hasattr(builtins, "__IPYTHON__"), hasattr(builtins, "get_ipython"), "ipykernel" in sys.modules)
        print(sys.excepthook is sys.__excepthook__, sys.displayhook is sys.__displayhook__, vars(__main__) is globals())
        print([name for name in ("In", "Out", "_", "exit", "open") if name in globals()], len(sys.argv))
    """,
    "tqdm and rich": """
        import tqdm.auto, tqdm.std, rich
        print(tqdm.std.tqdm in tqdm.auto.tqdm.__mro__, "tqdm.notebook" in __import__("sys").modules)
        rich.print("[bold red]plain[/]", {"a": 1})
    """,
    "a wide table": "import pandas as pd\nprint(pd.DataFrame({f'column {n}': range(3) for n in range(30)}))",
    "its own file": """
        import inspect, os, pathlib, sys
        class Shape:
            sides = 3
        def area(): return 1
        here = pathlib.Path(__file__).resolve().parent
        print(here == pathlib.Path.cwd(), "own marker" in open(__file__).read(), os.path.samefile(sys.argv[0], __file__))
        print(inspect.getsource(Shape), inspect.getsource(area), os.path.isfile(area.__code__.co_filename))
    """,
    "running its own file": """
        import subprocess, sys
        if sys.argv[1:]:
            print("child")
        else:
            subprocess.run([sys.executable, __file__, "again"])
    """,
    "pytest on its own file": """
        import subprocess, sys
        def test_it(): assert 1 + 1 == 2
        if __name__ == "__main__":
            options = ["-p", "no:cacheprovider", "--disable-plugin-autoload", "-q"]
            print(subprocess.run([sys.executable, "-m", "pytest", *options, __file__], capture_output=True).stdout.split(b" in ")[0])
    """,
    "unittest": """
        import unittest, io
        class Passing(unittest.TestCase):
            def test_it(self): print("ran")
        unittest.main(testRunner=unittest.TextTestRunner(io.StringIO()))
        print("not reached")
    """,
    "doctest": '''
        import doctest
        def double(n):
            """
            >>> double(2)
            4
            """
            return 2 * n
        print(doctest.testmod())
    ''',
    "argparse": "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('-n', default=1)\nprint(parser.parse_args())",
    "exit 0": "import sys\nprint('a')\ntry: sys.exit(0)\nfinally: print('b')\nprint('c')",
    "exit 2": "import sys\nprint('a')\nsys.exit(2)",
    "exit 0.0": "import sys, os\nos.close(2)\nsys.exit(0.0)",
    "a fork's exit": """
        import os, sys
        for status in (None, 3, "why"):
            if not (pid := os.fork()):
                sys.exit(status)
            print(os.waitpid(pid, 0)[1] >> 8)
        try: os.wait()
        except ChildProcessError: print("no other children")
    """,
    "an alarm": """
        import signal, time
        def ring(*args): raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try: time.sleep(60)
        except TimeoutError: print("rang")
    """,
    "no other threads": "import threading\nprint([thread.name for thread in threading.enumerate()])",
    "logging": "import logging\nprint(logging.root.handlers)\nlogging.basicConfig(level='INFO')\nlogging.info('seen')",
    "a pool of processes": """
        import multiprocessing
        def square(n): return n * n
        if __name__ == "__main__":
            print("once")
            with multiprocessing.Pool(2) as pool:
                print(pool.map(square, [1, 2, 3]))
    """,
    "pickling its own class": "import pickle\nclass Point: pass\nprint(type(pickle.loads(pickle.dumps(Point()))))",
}
if shutil.which("node", path="/usr/local/bin:/usr/bin"):
    PROGRAMS["node"] = (
        "import subprocess\nprint(subprocess.run(['node', '-p', '42'], capture_output=True, check=True).stdout)"
    )


@pytest.fixture(scope="module")
def module_backend(unisolated):
    return unisolated(memory_mb=8192)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_action_does_what_a_script_does(executor, name, tmp_path):
    assert as_action(PROGRAMS[name], executor) == as_script(PROGRAMS[name], tmp_path)
    assert not [name for name in executor.list_files() if name.endswith(".py")]


def test_the_users_terminal_settings_are_kept(unisolated):
    with BriqExecutor(backend=unisolated(env={"TERM": "dumb"})) as executor:
        assert executor("!echo $TERM").logs == "dumb\n"


def test_a_tool_class_and_a_plotly_figure_give_no_warning(executor):
    assert executor("from smolagents import Tool\nclass Mine(Tool): pass").logs == ""
    result = executor("import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1])).show()\n42")
    assert (
        result.output == "42" and result.logs.startswith("[The figure is not shown") and "write_html" in result.logs
    )


def test_a_users_file_is_not_taken_for_the_actions_own(executor):
    number = int(executor("__file__").output.removesuffix(".py'").rpartition("_")[2])
    executor.upload(b"mine", f"action_{number + 1}.py")
    executor("__file__")
    assert executor.download(f"action_{number + 1}.py") == b"mine"
    executor(f"import os; os.remove('action_{number + 1}.py')")


def test_an_uncaught_error_in_a_fork_is_printed(executor):
    logs = executor("import os\nif not (pid := os.fork()): 1/0\nprint(os.waitpid(pid, 0)[1] >> 8)").logs
    assert logs.endswith("ZeroDivisionError: division by zero\n1\n")


def test_an_earlier_class_is_never_given_a_later_actions_source(executor):
    executor("class Earlier: pass")
    with pytest.raises(CodeError, match="OSError"):
        executor("import inspect; inspect.getsource(Earlier)")


def test_a_traceback_names_the_action_and_not_its_file(executor):
    with pytest.raises(CodeError) as caught:
        executor("1/0")
    assert 'File "<action ' in caught.value.traceback and "action_" not in caught.value.traceback


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_processes_are_forked_by_default_and_the_code_may_still_choose(executor):
    code = "import multiprocessing as mp\nmp.set_start_method(None, force=True)\nmp.get_start_method()"
    assert executor(code).output == "'fork'"


def test_redraws_give_way_before_a_result_is_cut(executor):
    bar = "for n in range(3000): print(f'\\r{n:>5} ' + '#' * 60, end='')\nprint()\n"
    logs = executor(f"{bar}print('RESULT\\r')\n{bar}").logs
    last = f"\r 2999 {'#' * 60}\n"
    assert logs == f"{last}RESULT\r\n{last}\n[... 401,866 characters of redrawn lines cut ...]\n"
    assert executor("print('a\\rb\\rc')").logs == "a\rb\rc\n"


def test_nested_progress_bars_give_way_too(executor):
    code = """
from tqdm import tqdm
for outer in tqdm(range(2), mininterval=0):
    for inner in tqdm(range(2000), mininterval=0, miniters=1, leave=False): pass
    print("RESULT", outer)
"""
    logs = executor(code).logs
    assert "RESULT 0" in logs and "RESULT 1" in logs and len(logs) < 2000


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_any_start_method_finds_the_actions_definitions_and_runs_none_again(executor, method):
    executor("class Box:\n    def __init__(self, n): self.n = n\ndef start(n):\n    global offset; offset = n")
    code = f"""
import multiprocessing
print("once")
def add(box):
    try: 1/0
    except: return Box(box.n + offset)
with multiprocessing.get_context({method!r}).Pool(1, start, [10]) as pool:
    boxes = pool.map(add, [Box(1), Box(2)])
    pool.close(); pool.join()
[box.n for box in boxes if type(box) is Box]
"""
    result = executor(code)
    assert (result.output, result.logs) == ("[11, 12]", "once\n")
