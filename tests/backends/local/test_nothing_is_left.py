"""However a local sandbox ends, its processes and files end with it."""

import gc
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from smolagents_briq import BriqExecutor, Lifecycle, LocalBackend, TransportError
from support.helpers import is_alive, landlock_abi, require_isolation, wait_until


def test_a_sandbox_whose_supervisor_is_killed_is_gone_and_cleaned_up(unisolated):
    with BriqExecutor(backend=unisolated(), recover=True) as executor:
        folder, pid = executor(
            "import os, subprocess; final_answer([os.getcwd(), subprocess.Popen(['sleep', '300']).pid])"
        ).output
        with pytest.raises(TransportError, match="is gone"):
            executor("os.kill(os.getppid(), 9); import time; time.sleep(60)")
    assert executor.lifecycle is Lifecycle.DESTROYED and not os.path.exists(folder)
    wait_until(lambda: not is_alive(pid))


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
        assert set(threads.map(cycle, range(200 if os.environ.get("SOAK") else 6))) == {Lifecycle.READY}
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert os.listdir(tmp_path) == []
