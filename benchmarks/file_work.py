"""The CPU that work on many small files takes under Landlock, where the warden answers calls, beside bubblewrap."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

from measure import cpu_seconds, goal, in_turns

from smolagents_briq import BriqExecutor, LocalBackend

FILES = 2000
# What is measured, and what puts the folder back afterwards.
WORK = {
    "grep -r": ("sh('for n in 1 2 3 4 5 6 7 8 9 10; do grep -r absent tree; done; true')", "pass"),
    "shutil.copytree": ("shutil.copytree('tree', 'copy')", "shutil.rmtree('copy')"),
    "git commit": ("sh('git init -q && git add tree && git commit -qm all')", "shutil.rmtree('.git')"),
}


def open_sandbox(isolation, stack):
    """Each works in a workdir, so that both have the same file system."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for number in range(FILES):
        file = folder / "tree" / str(number % 40) / f"{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}\n" * 200)
    executor = stack.enter_context(BriqExecutor(backend=LocalBackend(isolation=isolation, workdir=folder)))
    executor("import shutil, subprocess\ndef sh(command): subprocess.run(command, shell=True, check=True)")
    return executor


def cpu_of(executor, work, undo):
    before = cpu_seconds()
    executor(work)
    seconds = cpu_seconds() - before
    executor(undo)
    return seconds


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        executors = {isolation: open_sandbox(isolation, stack) for isolation in ("bubblewrap", "landlock")}
        for name, code in WORK.items():
            contestants = {isolation: partial(cpu_of, executor, *code) for isolation, executor in executors.items()}
            title = f"CPU of all processes for {name}, on {FILES} files"
            bubblewrap, landlock = in_turns(title, contestants, 5, self_timed=True).values()
            goal(f"{name}, Landlock / bubblewrap", landlock / bubblewrap, at_most=2)
