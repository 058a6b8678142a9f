"""cpu_seconds and disk_mb. Every load here ends by itself, so a broken cap fails a test and harms nothing."""

import os
import subprocess

import psutil
import pytest

from smolagents_briq import (
    BriqExecutor,
    CodeError,
    ExecutionTimeout,
    ExecutorUnusable,
    LocalBackend,
    TransportError,
)
from smolagents_briq._backends.local import disk
from smolagents_briq._guest import processes
from smolagents_briq._guest.metering import Meter
from support.helpers import is_alive, require_isolation, run_as_nobody, run_script, wait_until
from support.tools import Host

BURN = """
import os, signal, threading, time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
def burn_in_child(seconds):
    if not (pid := os.fork()):
        burn(seconds)
        os._exit(0)
    return pid
"""
FILL = """
import os, tempfile, time
def fill(file, megabytes=300):
    for _ in range(megabytes):
        os.write(file.fileno(), bytes(2**20))
        time.sleep(0.002)
"""


def start(isolation, **options):
    require_isolation(isolation)
    return BriqExecutor(backend=LocalBackend(isolation=isolation, **options), recover=True, host_tools=["host"])


@pytest.mark.parametrize("isolation", ["landlock", "none"])
def test_a_child_that_burns_cpu_between_actions_is_ended(isolation):
    earlier = set(psutil.Process().children(recursive=True))
    with start(isolation, cpu_seconds=4) as executor:
        assert "4 s of CPU time" in executor.describe()
        executor(BURN + "burn_in_child(20)")
        family = set(psutil.Process().children(recursive=True)) - earlier
        wait_until(lambda: not any(is_alive(each.pid) for each in family))
        with pytest.raises(TransportError, match=r"4 s of CPU time \(cpu_seconds\)"):
            executor("1")
        with pytest.raises(ExecutorUnusable, match="cpu_seconds"):
            executor.list_files()


def test_a_busy_loop_is_capped_while_a_thread_is_in_a_host_tool():
    earlier = set(psutil.Process().children(recursive=True))
    with start("bubblewrap", cpu_seconds=3) as executor:
        family = set(psutil.Process().children(recursive=True)) - earlier
        ended = []
        wait = Host(lambda _: ended.append(wait_until(lambda: not any(is_alive(each.pid) for each in family))))
        executor.send_tools({"host": wait})
        with pytest.raises(TransportError, match="cpu_seconds"):
            executor(BURN + "threading.Thread(target=host, args=[1]).start(); burn(20)")
        assert ended


def test_a_busy_loop_uses_up_the_timeout_while_a_thread_is_in_a_host_tool(tmp_path):
    with start("none", workdir=tmp_path) as executor:
        executor.send_tools({"host": Host(lambda _: wait_until((tmp_path / "stopped").exists))})
        executor(BURN)
        executor.execution_timeout = 0.3
        with pytest.raises(ExecutionTimeout):
            executor(
                "threading.Thread(target=host, args=[1]).start()\ntry: burn(90)\nfinally: open('stopped', 'w')"
            )


def test_without_proc_the_meter_reads_ps(monkeypatch):
    expected = Meter(os.getpid())
    expected.count()
    monkeypatch.setattr(processes, "HAS_PROC", False)
    monkeypatch.setattr(processes, "_LISTS_CHILDREN", False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        meter = Meter(os.getpid())
        meter.count()
    assert meter.family[child.pid].parent == os.getpid()
    assert meter.family[os.getpid()].cpu == pytest.approx(expected.family[os.getpid()].cpu, abs=2)


def test_a_meter_inside_the_sandbox_leaves_out_its_own_work():
    script = """
        import os, time
        from smolagents_briq._guest import metering

        class Costly(metering.Meter):
            def _weigh_family(self):
                end = time.thread_time() + 0.1
                while time.thread_time() < end: pass
                totals.append(self.cpu_seconds)
                if len(totals) == 11: self._stopped.set()

        meter, totals = Costly(os.getpid()), []
        with meter.attending():
            meter.run()
        print(totals[-1] - totals[0])
    """
    assert float(run_script(script)[0]) < 0.5  # of the second that it burned


def test_the_supervisors_own_watching_uses_up_no_cpu_seconds():
    with start("landlock", memory_mb=160) as executor:  # So near the limit, it looks at the memory all the time.
        warden = max(psutil.Process().children(), key=psutil.Process.create_time)
        spent, before = warden.cpu_times(), executor.usage().cpu_seconds
        wait_until(lambda: sum(warden.cpu_times()[:2]) > sum(spent[:2]) + 0.1)
        assert executor.usage().cpu_seconds < before + 0.07


def test_children_that_nobody_waits_for_are_counted():
    with start("bubblewrap") as executor:
        executor(BURN + "import contextlib; signal.signal(signal.SIGCHLD, signal.SIG_IGN)")
        for children, seconds in ((1, 0.5), (50, 0.02)):
            before = executor.usage().cpu_seconds
            wait = "with contextlib.suppress(OSError): os.wait()"
            executor(f"for _ in range({children}):\n  burn_in_child({seconds})\n  {wait}\ntime.sleep(0.2)")
            assert executor.usage().cpu_seconds - before > 0.7 * children * seconds  # The short ones are sampled.


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def small(request):
    with start(request.param, disk_mb=30) as executor:
        executor(FILL)
        yield executor


@pytest.mark.parametrize(
    "file", ["open('big', 'wb')", "open(os.path.expanduser('~/big'), 'wb')", "tempfile.TemporaryFile()"]
)
def test_writes_fail_past_disk_mb_and_work_again_once_there_is_room(small, file):
    with pytest.raises(CodeError, match="OSError") as caught:
        small(f"file = {file}; fill(file)")
    assert "disk_mb" in f"{caught.value}{caught.value.logs}" and "30 MiB of files" in small.describe()
    assert 25 * 2**20 < int(small("file.tell()").output) < 290 * 2**20
    small("file.close()\nif isinstance(file.name, str): os.remove(file.name)")
    assert "disk_mb" not in small("with tempfile.TemporaryFile() as file: fill(file, 5)").logs


def test_landlock_bounds_its_folder_by_memory_mb_and_ends_code_that_lifts_the_limit(monkeypatch):
    monkeypatch.setattr(disk, "_LEAST_MARGIN", 0)
    with start("landlock", memory_mb=200) as executor:
        folder = executor(FILL + "final_answer(os.getcwd())").output
        with pytest.raises(CodeError, match="File too large"):
            executor("file = open('big', 'wb'); fill(file, 400)")
        code = """
import contextlib, resource
for _ in range(400):
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    with contextlib.suppress(OSError): fill(file, 1)
time.sleep(20)
"""
        with pytest.raises(TransportError, match=r"far more than the limit of 200 MiB \(disk_mb\)"):
            executor(code)
        wait_until(lambda: not os.path.exists(folder))


def test_disk_mb_bounds_how_much_a_workdir_grows(isolation, tmp_path):
    (tmp_path / "mine").write_bytes(bytes(40 * 2**20))
    with start(isolation, disk_mb=30, workdir=tmp_path) as executor:
        executor(FILL + "fill(open('small', 'wb'), 20)")
        with pytest.raises(CodeError, match="File too large"):
            executor("fill(open('big', 'wb'))")
    assert (tmp_path / "mine").stat().st_size == 40 * 2**20


def test_a_folder_that_the_code_has_locked_still_counts():
    require_isolation("landlock")
    script = f"""
        from smolagents_briq import BriqExecutor, CodeError, LocalBackend
        with BriqExecutor(backend=LocalBackend(isolation="landlock", disk_mb=30)) as executor:
            try:
                executor({FILL!r} + "os.mkdir('locked', 0o300); fill(open('locked/big', 'wb'))")
            except CodeError as error:
                print(error.name)
    """
    assert run_as_nobody(script) == "OSError\n"


@pytest.mark.parametrize(
    "options",
    [{"cpu_seconds": 0}, {"cpu_seconds": "60"}, {"disk_mb": 1.5}, {"disk_mb": 100, "isolation": "none"}],
)
def test_a_bad_cap_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LocalBackend(**options)
