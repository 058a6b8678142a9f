"""However a local sandbox ends, its processes and files end with it."""

import gc
import os
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from smolagents_briq import BriqExecutor, Lifecycle, LocalBackend, TransportError
from support.helpers import landlock_abi, require_isolation, start_script, wait_until


def is_gone(process):
    try:
        return not process.is_running() or process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["kill -9", "cleanup"])
@pytest.mark.parametrize("isolation", ["bubblewrap", "landlock", "none"], indirect=True)
def test_the_end_of_the_host_or_the_executor_leaves_nothing(isolation, ending, tmp_path):
    script = """
        import sys
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend(isolation=sys.argv[1])) as executor:
            executor("import os; os.system('setsid sleep 300 & mkdir -p a/b && chmod 0 a')")
            executor("for _ in range(1100): os.mkdir('deeper'); os.chdir('deeper')")
            print("started", flush=True)
            sys.stdin.read()
    """
    with start_script(script, isolation, stdin=subprocess.PIPE, env={"TMPDIR": str(tmp_path)}) as host:
        assert host.stdout.readline() == "started\n"
        wait_until(lambda: "sleep" in [each.name() for each in psutil.Process(host.pid).children(recursive=True)])
        family = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(signal.SIGKILL) if ending == "kill -9" else host.stdin.close()
        host.wait()
    wait_until(lambda: all(map(is_gone, family)))
    assert os.listdir(tmp_path) == []


def test_a_sandbox_whose_supervisor_is_killed_is_gone_and_cleaned_up(unisolated):
    with BriqExecutor(backend=unisolated(), recover=True) as executor:
        folder, pid = executor(
            "import os, subprocess; final_answer([os.getcwd(), subprocess.Popen(['sleep', '300']).pid])"
        ).output
        sleeper = psutil.Process(pid)
        with pytest.raises(TransportError, match="is gone"):
            executor("os.kill(os.getppid(), 9); import time; time.sleep(60)")
    assert executor.lifecycle is Lifecycle.DESTROYED and not os.path.exists(folder)
    wait_until(lambda: is_gone(sleeper))


def test_many_cycles_leave_no_descriptor_thread_process_or_folder(tmp_path, monkeypatch):
    require_isolation()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    isolations = ["none", "landlock" if landlock_abi() >= 2 else "auto", *["auto"] * 18]

    def cycle(n):
        with BriqExecutor(backend=LocalBackend(isolation=isolations[n % 20])) as executor:
            return executor.lifecycle

    def holdings():
        return set(os.listdir("/proc/self/fd")), set(threading.enumerate()), set(psutil.Process().children())

    gc.collect()
    before = holdings()
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(cycle, range(200 if os.environ.get("SOAK") else 20))) == {Lifecycle.READY}
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert os.listdir(tmp_path) == []
