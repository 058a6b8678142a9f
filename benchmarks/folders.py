"""Streamed files and folders: the growth of the host's peak memory, and the time beside tar's."""

import filecmp
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from baselines import ours_locally, ours_on_briq
from measure import goal, in_turns, peak_growth

from smolagents_briq import Limits

LARGE_MB = 1000
SMALL_FILES = 10_000


def large_file(title, executor, folder):
    print(f"\nA file of {LARGE_MB:,} MB, {title}")
    source, copy = folder / "large", folder / "copy"
    steps = {"in": lambda: executor.upload(source, "large"), "out": lambda: executor.download("large", to=copy)}
    for direction, step in steps.items():
        seconds, (growth,) = peak_growth([os.getpid()], step)
        goal(f"{direction} in {seconds:.1f} s; growth of the host, MB", growth, at_most=100)
    assert filecmp.cmp(source, copy, shallow=False)
    copy.unlink()
    executor("import os; os.remove('large')")


def small_files(title, executor, folder):
    def through_tar():
        for source, target in (("small", "there"), ("there", "back")):
            subprocess.run(
                f"mkdir {target} && tar cC {source} . | tar xC {target}", shell=True, cwd=folder, check=True
            )
        shutil.rmtree(folder / "there")
        shutil.rmtree(folder / "back")

    def through_the_sandbox():
        executor.upload(folder / "small", "small")
        executor.download("small", to=folder / "back")
        executor("import shutil; shutil.rmtree('small')")
        shutil.rmtree(folder / "back")

    contestants = {"tar into tar, twice": through_tar, f"ours, {title}": through_the_sandbox}
    in_turns(f"{SMALL_FILES:,} files of 500 bytes, there and back, and deleted", contestants, rounds=3)


def make_sources(folder):
    with open(folder / "large", "wb") as file:
        for _ in range(LARGE_MB):
            file.write(random.randbytes(10**6))
    for number in range(SMALL_FILES):
        path = folder / f"small/{number // 100}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.randbytes(500))


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # or memory freed by one measurement would hide the next
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**20)})
    limits = Limits(transfer_bytes=2 * 10**9, transfer_timeout=1200)
    with tempfile.TemporaryDirectory() as name:
        make_sources(Path(name))
        for title, make in (("local", ours_locally), ("briq stand-in, whose buffers count too", ours_on_briq)):
            with make(limits=limits) as executor:
                large_file(title, executor, Path(name))
                small_files(title, executor, Path(name))
