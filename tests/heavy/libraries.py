"""Popular libraries, programs and CPython's own tests give the same results in an action as in a script.

These are too large for the suite. `nox -s libraries` installs and runs them.
"""

import importlib.util
import shutil

import pytest

from smolagents_briq import BriqExecutor
from support.differential import as_action, as_script
from support.helpers import local_backend

LIBRARIES = {
    "pandas": """
        import pandas as pd
        pd.DataFrame({"shop": ["a", "b", "a"], "sold": [1, 2, 3]}).to_parquet("sales.parquet")
        sales = pd.read_parquet("sales.parquet")
        print(sales.groupby("shop").sold.sum(), sales.describe(), pd.DataFrame([range(60)] * 99))
    """,
    "polars": "import polars as pl\nprint(pl.DataFrame({'a': [1, 2]}).lazy().select(pl.col('a').sum()).collect())",
    "duckdb": """
        import duckdb, pandas as pd
        frame = pd.DataFrame({"n": [1, 2]})
        duckdb.sql("select sum(n) from frame").show()
        print(duckdb.sql("select current_setting('enable_progress_bar')").fetchall())
    """,
    "scipy": "from scipy import optimize, stats\nprint(round(optimize.brentq(lambda x: x * x - 2, 0, 2), 9), stats.norm.cdf(0))",
    "sympy": "import sympy\nsympy.init_printing()\nx = sympy.Symbol('x')\nsympy.pprint(sympy.integrate(sympy.exp(-x**2), x))",
    "plotly": "import plotly.express as px\npx.bar(y=[1]).write_html('chart.html')\nprint('Plotly' in open('chart.html').read())",
    "seaborn": "import seaborn, os\nseaborn.histplot([1, 2, 2]).figure.savefig('chart.png')\nprint(os.path.getsize('chart.png'))",
    "openpyxl": """
        import openpyxl
        book = openpyxl.Workbook(); book.active["A1"] = 7; book.save("book.xlsx")
        print(openpyxl.load_workbook("book.xlsx").active["A1"].value)
    """,
    "sklearn": """
        from sklearn import datasets, linear_model, model_selection
        model = linear_model.RidgeClassifier()
        print(model, model_selection.cross_val_score(model, *datasets.load_iris(return_X_y=True), n_jobs=2).round(2))
    """,
    "joblib": """
        import joblib
        @joblib.Memory("cache", verbose=0).cache
        def square(n):
            print("computed")
            return n * n
        print(square(3), square(3), joblib.Parallel(2)(joblib.delayed(lambda n: -n)(n) for n in range(3)))
    """,
    "numba": "import numba\n@numba.njit(cache=True)\ndef add(a, b): return a + b\nprint(add(1, 2))",
    "pydantic": "import pydantic\nclass Node(pydantic.BaseModel):\n    next: 'Node | None' = None\nprint(Node(next={}))",
    "pytest": """
        import pytest
        def test_it(): print("ran")
        if __name__ == "__main__":
            print(pytest.main(["-s", "-p", "no:terminal", "-p", "no:cacheprovider", __file__]))
    """,
}
COMMANDS = {
    "git": "git init -q -b main r && cd r && echo a > f && git add f && git -c user.name=a -c user.email=a@example.com commit -qm one && echo b > f && git diff && git log --format=%s",
    "node": "node -e 'console.log(42, {a: [1]}, process.stdout.isTTY)'",
    "java": "java -version",
    "gcc": "echo 'int main() { return x; }' | gcc -x c - -o program; echo $?",
    "make": "printf 'all:\\n\\techo made\\n' | make -f -",
    "ls": "ls --color=auto -d /usr/bin",
}
# Each of these tests something that the kernel touches or could disturb.
CPYTHON_TESTS = [
    *("json", "dataclasses", "contextlib", "context", "exceptions", "functools", "gc", "inspect", "linecache"),
    *("copy", "queue", "sched", "tempfile", "threading_local", "traceback", "warnings", "thread", "fork1"),
    *("asyncio.test_timeouts", "asyncio.test_threads", "concurrent_futures.test_thread_pool"),
]
RUN_CPYTHON_TESTS = """
    import contextlib, io, unittest
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = unittest.TextTestRunner(io.StringIO()).run(unittest.defaultTestLoader.loadTestsFromName({!r}))
    print(result.testsRun, sorted(test.id() for test, _ in result.failures + result.errors))
"""


def compare(source, folder):
    with BriqExecutor(backend=local_backend(), execution_timeout=200) as executor:
        in_action = as_action(source, executor)
    in_script = as_script(source, folder)
    assert in_script[0] and in_action == in_script


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library(name, tmp_path):
    compare(LIBRARIES[name], tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_program(name, tmp_path):
    if not shutil.which(name, path="/usr/local/bin:/usr/bin:/bin"):
        pytest.skip(f"{name} is not installed")
    compare(f"import subprocess\nsubprocess.run({COMMANDS[name]!r}, shell=True, check=True)", tmp_path)


@pytest.mark.parametrize("name", CPYTHON_TESTS)
def test_a_test_module_of_cpython(name, tmp_path):
    try:
        assert importlib.util.find_spec(f"test.test_{name}")
    except (ImportError, AssertionError):
        pytest.skip("this Python does not come with that module")
    compare(RUN_CPYTHON_TESTS.format(f"test.test_{name}"), tmp_path)
