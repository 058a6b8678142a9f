"""Restoring the same snapshot again forks a kernel that has it loaded, and ends as the first restore did."""

import signal
import sys

import psutil
import pytest
from smolagents import tool

from smolagents_briq import BriqBackend, BriqExecutor, KernelDied
from smolagents_briq._backends.briq.sandbox import BriqSandbox
from support.helpers import local_backend, save_coverage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only on Linux can the supervisor adopt a fork")


@tool
def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n


@pytest.fixture(scope="module")
def executor(module_backend):
    with BriqExecutor(backend=module_backend, recover=True, host_tools=["double"]) as executor:
        executor.send_tools({"double": double})
        yield executor, executor.snapshot()


@pytest.fixture
def clean(executor):
    executor[0].restore(executor[1])
    yield executor[0]
    save_coverage(executor[0])


def stamp(executor, library="stamps"):
    """Import an installed module that notes the time, so two kernels agree on it only if one load has served both."""
    executor(
        f"import pathlib, sysconfig; path = pathlib.Path(sysconfig.get_path('purelib'), '{library}.py')\n"
        f"if not path.exists(): path.write_text('import time; AT = time.time_ns()' + {EXTRAS[library]!r})\n"
        f"import importlib; importlib.invalidate_caches(); stamps = importlib.import_module('{library}')"
    )


EXTRAS = {
    "stamps": "",
    "with_a_thread": "\nimport threading; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "with_a_file": "\nfile = open(__file__)",
}


def test_a_repeated_restore_forks_the_first_and_leaves_nothing_of_the_last(clean):
    stamp(clean)
    clean(
        "import asyncio, os, random, numpy as np; np.random.rand(); rows = [1]; os.mkdir('d'); os.chdir('d'); open('f', 'w').write('old'); numbers = (n for n in 'a')"
    )
    saved = clean.snapshot()
    look = "await asyncio.sleep(0); final_answer([stamps.AT, rows, open('f').read(), os.listdir('..'), double(2), 'later' in globals(), random.random(), np.random.rand()])"
    results = []
    for _ in range(3):
        assert list(clean.restore(saved)) == ["numbers"]
        result = clean(look)
        assert "numbers: " in result.logs
        results.append(result.output)
        clean(
            "import shutil; rows.append(2); later = 1; os.chdir('..'); shutil.rmtree('d'); open('new', 'w').close()"
        )
        clean.snapshot()
        save_coverage(clean)
    assert [each[:6] for each in results] == [[results[0][0], [1], "old", ["d"], 4, False]] * 3
    assert len({number for each in results for number in each[6:]}) == 6
    clean.restore(saved)
    with pytest.raises(KernelDied):
        clean("rows.append(3); os._exit(1)")
    assert clean("rows").output == "[1]"


def test_seeded_numbers_carry_on_alike_each_time(clean):
    clean("import random, numpy as np; random.seed(1); np.random.seed(1)")
    saved, draw = clean.snapshot(), "random.random(), np.random.rand()"
    expected = clean(draw).output
    for _ in range(3):
        clean.restore(saved)
        assert clean(draw).output == expected


@pytest.mark.parametrize("module_backend", ["command"], indirect=True)
@pytest.mark.parametrize("cause", ["with_a_thread", "with_a_file", "a hook", "an install", "a kill"])
def test_a_load_is_done_again_where_a_fork_might_differ(clean, cause):
    stamp(clean, cause if cause in EXTRAS else "stamps")
    if cause == "a hook":
        clean("class A:\n    def __reduce__(self): return int, ()\na = A()")
    saved = clean.snapshot()
    clean.restore(saved)
    first = clean("stamps.AT").output
    if cause == "an install":
        clean("path.with_name('another.py').touch()")
    if cause == "a kill":
        kernel = psutil.Process(int(clean("import os; os.getpid()").output))
        for sibling in set(kernel.parent().children()) - {kernel}:
            sibling.send_signal(signal.SIGKILL)
    clean.restore(saved)
    assert clean("stamps.AT").output != first


def test_the_bytes_are_sent_once_and_again_after_a_cold_wake(cloud, monkeypatch):
    with BriqExecutor(backend=BriqBackend(client=cloud.client()), recover=True) as executor:
        executor("import os; data = os.urandom(100_000)")
        saved, sizes, exchange = executor.snapshot(), [], BriqSandbox.exchange
        monkeypatch.setattr(
            BriqSandbox,
            "exchange",
            lambda self, message, *args: sizes.append(len(message)) or exchange(self, message, *args),
        )
        executor.restore(saved)
        executor.restore(bytearray(saved.data))
        assert sum(size > 100_000 for size in sizes) == 1
        with pytest.raises(ValueError, match="damaged"):
            executor.restore(saved.data[:-1] + b"?")
        cloud.machine.wake_cold()
        executor.restore(saved)
        assert (executor("len(data)").output, sum(size > 100_000 for size in sizes)) == ("100000", 2)


def test_the_standby_is_given_up_before_the_code_is_starved():
    with BriqExecutor(backend=local_backend(memory_mb=400, total_memory_mb=400)) as executor:
        stamp(executor)
        executor("import os, time; data = bytearray(b'x') * 90 * 2**20")
        saved = executor.snapshot()
        executor.restore(saved)
        first = executor("stamps.AT").output
        executor("del data; more = bytearray(b'x') * 260 * 2**20; time.sleep(1.5)")
        assert executor("len(more) // 2**20").output == "260"
        executor.restore(saved)
        assert executor("stamps.AT").output != first
