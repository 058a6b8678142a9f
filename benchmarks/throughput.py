"""Floods of output, large tables and large files: time, and the growth of peak memory."""

import os
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
from baselines import ours_locally, ours_on_briq
from measure import goal, in_turns, peak_growth

from smolagents_briq import Limits

FLOOD = "line = 'x' * 99\nfor _ in range({lines}): print(line)"


def cpython_into_a_pipe(code):
    source = f"import sys; sys.stdout.reconfigure(line_buffering=True, write_through=False)\n{code}"
    subprocess.run([sys.executable, "-c", source], stdout=(cat := _cat()).stdin, check=True)
    cat.communicate()


def _cat():
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def flood(lines, rounds):
    code = FLOOD.format(lines=lines)
    with ours_locally(execution_timeout=600) as executor:
        executor("pass")
        (supervisor,) = psutil.Process().children()[0].children()
        _, (host, guest) = peak_growth([os.getpid(), supervisor.pid], lambda: executor(code))
        contestants = {
            "line-buffered CPython into a pipe": lambda: cpython_into_a_pipe(code),
            "ours, local": lambda: executor(code),
        }
        floor, ours = in_turns(f"{lines // 10_000} MB printed in {lines:,} lines", contestants, rounds).values()
    goal("ours / CPython", ours / floor, at_most=3)
    goal("growth of the host, MB", host, at_most=20)
    goal("growth of the supervisor, MB", guest, at_most=20)


def table(rows):
    numbers = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "amount": numbers.random(rows),
            "when": pd.date_range("2020", periods=rows, freq="s", tz="UTC"),
            "kind": pd.Categorical(numbers.choice(["a", "b", "c"], rows)),
            "note": [f"note {n}" for n in range(rows)],
        }
    )


def report(name, size, function):
    seconds, (growth,) = peak_growth([os.getpid()], function)
    goal(f"{name} ({size:.0f} MB) in {seconds:.2f} s; host peak / payload", growth / size, at_most=4)


def transfers(title, executor):
    print(f"\nTransfers, {title}")
    executor.send_variables({"frame": table(10)})
    executor("final_answer(frame)")
    for rows in (500_000, 1_000_000):
        frame = table(rows)
        size = frame.memory_usage(deep=True).sum() / 1e6
        report(f"{rows:,} rows in", size, lambda frame=frame: executor.send_variables({"frame": frame}))
        report(f"{rows:,} rows out", size, lambda: executor("final_answer(frame)"))
    for size in (50, 100):
        data = random.randbytes(size * 10**6)
        report("a file in", size, lambda data=data: executor.upload(data, "file"))
        report("a file out", size, lambda: executor.download("file"))


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # or memory freed by one measurement would hide the next
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**20)})
    flood(10**6, rounds=5)
    flood(10**7, rounds=1)
    options = {"rich_values": True, "limits": Limits(value_bytes=100 * 2**20)}
    with ours_locally(**options) as local:
        transfers("local", local)
    with ours_on_briq(**options) as briq:
        transfers("briq stand-in at 0 ms a request (whose own buffers count as the host's)", briq)
