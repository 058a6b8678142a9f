"""What `changes` costs beside the upload, when the code has changed three files of many."""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from baselines import ours_locally
from measure import goal, timed

from smolagents_briq import BriqExecutor, Limits
from support.fake_briq import Cloud

LIMITS = Limits(transfer_timeout=600)
IGNORED = "__pycache__/\n*.py[cod]\n.venv/\n.env\n/build/\n*.egg-info/\n*.log\n"
EDITS = "import os; print(1, file=open('repo/0/0', 'a')); os.remove('repo/0/1'); open('repo/new', 'w').close()"


def make_repository(folder, files):
    for number in range(files):
        path = folder / f"{number // 100}/{number}"
        path.parent.mkdir(exist_ok=True)
        path.write_text(random.randbytes(250).hex("\n", 25))
    (folder / ".gitignore").write_text(IGNORED)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


def measure(title, executor, folder, calls=None):
    upload = timed(executor.upload, folder, "repo", True)
    executor(EDITS)
    before = len(calls or ())
    assert repr(executor.changes("repo")) == "1 modified, 1 added, 1 deleted"
    requests = len(calls or ()) - before
    changes = statistics.median(timed(executor.changes, "repo") for _ in range(3))
    print(f"\n{title}: the upload {upload:.2f} s, changes {changes:.2f} s")
    goal("changes over the upload", changes / upload, at_most=0.25)
    if calls:
        goal("requests", requests, at_most=5)


if __name__ == "__main__":
    for files in map(int, sys.argv[1:] or [10_000, 100_000]):
        with tempfile.TemporaryDirectory() as name:
            make_repository(Path(name), files)
            with ours_locally(limits=LIMITS) as executor:
                measure(f"{files:,} files of 500 bytes, local", executor, Path(name))
            with (
                contextlib.closing(Cloud()) as cloud,
                BriqExecutor(client=cloud.client(), limits=LIMITS) as executor,
            ):
                measure(f"{files:,} files of 500 bytes, briq stand-in", executor, Path(name), cloud.calls)
