"""Popular libraries, programs and CPython's own tests give the same results as in a script, under each isolation.

These are too large for the suite. `nox -s libraries` installs and runs them.
"""

import importlib.util
import itertools
import re
import shutil
import sys

import pytest

from smolagents_briq import BriqExecutor, LocalBackend
from support.differential import as_action, as_script
from support.helpers import require_isolation

LIBRARIES = {
    "pandas": """
        import pandas as pd
        pd.DataFrame({"shop": ["a", "b", "a"], "sold": [1, 2, 3]}).to_parquet("sales.parquet")
        sales = pd.read_parquet("sales.parquet")
        print(sales.groupby("shop").sold.sum(), sales.describe(), pd.DataFrame([range(60)] * 99))
    """,
    "polars": """
        import polars as pl
        pl.select(n=pl.int_range(10**6)).with_columns(group=pl.col("n") % 3).write_parquet("numbers.parquet")
        pl.scan_parquet("numbers.parquet").group_by("group").agg(pl.col("n").sum()).sort("group").sink_csv("sums.csv")
        print(pl.read_csv("sums.csv"), pl.thread_pool_size())
    """,
    "pyarrow": """
        import pyarrow as pa, pyarrow.dataset as ds
        ds.write_dataset(pa.table({"n": range(999), "part": [0, 1, 2] * 333}), "parts", format="parquet", partitioning=["part"])
        print(ds.dataset("parts").to_table().num_rows, pa.cpu_count())
    """,
    "duckdb": """
        import duckdb, pandas as pd
        frame = pd.DataFrame({"n": [1, 2]})
        duckdb.sql("select sum(n) from frame").show()
        print(duckdb.sql("select current_setting('enable_progress_bar'), current_setting('threads')").fetchall())
        with duckdb.connect("shop.duckdb", config={"memory_limit": "100MB"}) as shop:  # The sort spills to disk.
            shop.sql("create table sales as select md5(range::text) as id from range(2000000) order by id")
            shop.sql("copy sales to 'sales.parquet'")
            print(shop.sql("select count(*), min(id) from 'sales.parquet'").fetchall())
    """,
    "sqlite": """
        import multiprocessing, sqlite3
        def add(n):
            with sqlite3.connect("shop.db", timeout=60) as shop: shop.execute("insert into sales values (?)", [n])
        sqlite3.connect("shop.db").executescript("pragma journal_mode=wal; create table sales (n)").connection.close()
        with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(add, range(50))
        print(sqlite3.connect("shop.db").executescript("vacuum").execute("select sum(n) from sales").fetchall())
    """,
    "lightgbm": """
        import lightgbm
        from sklearn import datasets
        data = datasets.load_wine(return_X_y=True)
        model = lightgbm.train({"objective": "multiclass", "num_class": 3, "verbose": -1, "deterministic": True}, lightgbm.Dataset(*data), 5)
        model.save_model("model.txt")
        print(lightgbm.Booster(model_file="model.txt").predict(data[0][:2]).round(3))
    """,
    "psutil": """
        import psutil
        print(psutil.cpu_count(), psutil.cpu_count(logical=False), psutil.virtual_memory().total, psutil.swap_memory().total)
        print(psutil.boot_time(), sorted(psutil.Process().as_dict()), psutil.sensors_temperatures() is not None)
    """,
    "asyncio": """
        import asyncio
        async def main():
            async def echo(reader, writer): writer.write(await reader.readline()); writer.close()
            async with await asyncio.start_unix_server(echo, "echo.sock"):
                reader, writer = await asyncio.open_unix_connection("echo.sock")
                writer.write(b"hello\\n"); print(await reader.read()); writer.close()
            print(await (await asyncio.create_subprocess_shell("exit 3")).wait())
        asyncio.run(main())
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
    "sklearn in parallel": """
        import joblib, numpy
        from sklearn import cluster, datasets, ensemble, model_selection, tree
        data = datasets.make_classification(20000, random_state=0)  # Large enough for joblib to share it by a file.
        print(numpy.bincount(cluster.KMeans(2, n_init=1, random_state=0).fit(data[0]).labels_))
        print(ensemble.RandomForestClassifier(4, max_depth=3, n_jobs=-1, random_state=0).fit(*data).score(*data))
        print(ensemble.HistGradientBoostingClassifier(max_iter=5, random_state=0).fit(*data).score(*data))
        search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2]}, n_jobs=2)
        print(search.fit(*data).best_params_, joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True))
    """,
    "joblib": """
        import joblib
        @joblib.Memory("cache", verbose=0).cache
        def square(n):
            print("computed")
            return n * n
        print(square(3), square(3), joblib.Parallel(2)(joblib.delayed(lambda n: -n)(n) for n in range(3)))
    """,
    "numba": """
        import numba
        @numba.njit(cache=True, parallel=True)
        def total(count):
            result = 0
            for n in numba.prange(count): result += n
            return result
        print(total(10**6), numba.get_num_threads())
    """,
    "pydantic": "import pydantic\nclass Node(pydantic.BaseModel):\n    next: 'Node | None' = None\nprint(Node(next={}))",
    "pytest": """
        import pytest
        def test_it(): print("ran")
        if __name__ == "__main__":
            print(pytest.main(["-s", "-p", "no:terminal", "-p", "no:cacheprovider", __file__]))
    """,
}
COMMANDS = {
    "git": """
        git init -q -b main r && cd r && git config user.name a && git config user.email a@example.com
        seq 200 | xargs touch && echo a > f && git add . && git commit -qm one && echo b > f && git diff
        git stash -q && git gc -q && git clone -q . ../clone && git worktree add -q ../tree && git fsck --no-dangling
        git -C ../clone log --format=%s && git grep a
    """,
    "tar": """
        mkdir -p a/b && echo text > a/b/f && ln -s b/f a/link && ln a/b/f a/hard && chmod 751 a/b/f && touch -d @9 a/b/f
        tar czf a.tgz --owner 4321 --group 4321 a && mkdir out && tar xzf a.tgz -C out && cp -a out/a copy
        find copy -type f -printf '%p %m %n %T@\\n' | sort && rm -r out copy
    """,
    "node": """
        node -e 'console.log(42, {a: [1]}, process.stdout.isTTY, os.cpus().length, os.availableParallelism?.(), os.totalmem())'
        node -e 'fs.mkdirSync("a"); fs.writeFileSync("a/f", "text"); fs.cpSync("a", "b", {recursive: true}); console.log(child_process.execSync("cat b/f") + "")'
        node -e 'new worker_threads.Worker("console.log(process.memoryUsage().rss > 0)", {eval: true})'
    """,
    "npm": """
        mkdir dep && echo '{"name": "dep", "version": "1.0.0"}' > dep/package.json && echo 'exports.n = 7' > dep/index.js
        echo '{"scripts": {"test": "node -p \\"require(process.argv[1]).n\\" dep"}}' > package.json
        npm install --offline --silent --install-links ./dep && npm test --silent
    """,
    "python": """
        mkdir tests && for n in 1 2 3 4; do echo 'def test_it(tmp_path): (tmp_path / "f").touch()' > tests/test_$n.py; done
        python -m pytest -q -n 2 tests | tail -1 | cut -d ' ' -f 1,2
        python -m venv --without-pip env && env/bin/python -c 'print(1)' && python -m compileall -q tests
    """,
    "sqlite3": "sqlite3 shop.db 'pragma journal_mode=wal; create table t (n); insert into t values (1); select * from t'",
    "lscpu": "lscpu | grep -v MHz && nproc && getconf _NPROCESSORS_ONLN",
    "free": "free | awk '{print $1, $2}' && df . | wc -l && ps -o comm= -p $$ && uptime > /dev/null",
    "bash": "bash -c 'diff <(seq 3) <(seq 3) && cat <<< here && echo piped | cat /dev/stdin && f=$(mktemp) && mv $f moved && seq 9 | xargs -P 3 -n 1 true && timeout 0.1 sleep 9; echo $?'",
    "java": "java -version",
    "gcc": "echo 'int main() { return x; }' | gcc -x c - -o program || echo $?",
    "make": """
        echo 'int twice(int n) { return 2 * n; }' > twice.c && echo 'int twice(int); int main() { return twice(2); }' > main.c
        echo 'main: main.o twice.o' > Makefile && make -s -j 2 && make && (./main || echo $?)
    """,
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
    in_script = as_script(source, folder)
    assert in_script[0], in_script[1]
    imported = re.findall(r"^\s*(?:import|from) ([\w.]+)", source, re.MULTILINE)
    preload = [name for name in imported if importlib.util.find_spec(name.partition(".")[0])]
    in_actions = {}
    for isolation, modules in itertools.product(("bubblewrap", "landlock"), (None, preload)):
        require_isolation(isolation)
        with BriqExecutor(
            backend=LocalBackend(isolation=isolation, preload=modules), execution_timeout=200
        ) as executor:
            in_actions[isolation, modules is not None] = as_action(source, executor)
    assert in_actions == dict.fromkeys(in_actions, in_script)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library(name, tmp_path):
    compare(LIBRARIES[name], tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_program(name, tmp_path):
    if not shutil.which(name, path=f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin"):
        pytest.skip(f"{name} is not installed")
    compare(f"import subprocess\nsubprocess.run(['sh', '-ec', {COMMANDS[name]!r}], check=True)", tmp_path)


@pytest.mark.parametrize("name", CPYTHON_TESTS)
def test_a_test_module_of_cpython(name, tmp_path):
    try:
        assert importlib.util.find_spec(f"test.test_{name}")
    except (ImportError, AssertionError):
        pytest.skip("this Python does not come with that module")
    compare(RUN_CPYTHON_TESTS.format(f"test.test_{name}"), tmp_path)
