"""How far the code gets past cpu_seconds and disk_mb, how exact usage() is, and what the watching costs."""

import contextlib
import resource
import statistics
import tempfile
import time
from functools import partial

from baselines import ours_behind_a_command
from measure import cpu_seconds, goal

from smolagents_briq import BriqExecutor, ExecutorError, LocalBackend

ROUNDS = 3
BURN = "import os, time\nos.fork()\nend = time.process_time() + 5\nwhile time.process_time() < end: pass"
CHILD = """
if not os.fork():
    while time.process_time() < 2: pass
    os._exit(0)
sum(os.wait3(0)[2][:2])
"""
FILL = "with open('big', 'wb', 0) as file:\n    for _ in range(1000): file.write(bytes(2**20))"


def ended_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_overshoot(isolation):
    """Two busy processes, by Linux's own count of the ended sandbox."""
    before = ended_seconds()
    backend = LocalBackend(isolation=isolation, cpu_seconds=2)
    with BriqExecutor(backend=backend) as executor, contextlib.suppress(ExecutorError):
        executor(BURN)
    return max(ended_seconds() - before, executor.usage().cpu_seconds) - 2


def usage_error(opener):
    """In percent, for a child that burns two seconds and exits, against what Linux tells its parent."""
    with opener() as executor:
        executor("import os, time")
        before = executor.usage().cpu_seconds
        true = float(executor(CHILD).output)
        return 100 * abs(executor.usage().cpu_seconds - before - true) / true


def disk_overshoot(isolation, has_workdir):
    with tempfile.TemporaryDirectory() as folder:
        backend = LocalBackend(isolation=isolation, disk_mb=100, workdir=folder if has_workdir else None)
        with BriqExecutor(backend=backend) as executor:
            with contextlib.suppress(ExecutorError):
                executor(FILL)
            return int(executor("import os; os.path.getsize('big')").output) / 2**20 - 100


def idle_share(isolation):
    """Of one core, for the host and the sandbox together."""
    with BriqExecutor(backend=LocalBackend(isolation=isolation, cpu_seconds=60)):
        time.sleep(1)
        before = cpu_seconds()
        time.sleep(5)
        return (cpu_seconds() - before) / 5


def report(name, unit, function, *args):
    samples = [function(*args) for _ in range(ROUNDS)]
    print(f"  {name:<40} median {statistics.median(samples):7.2f} {unit}, most {max(samples):7.2f}", flush=True)


if __name__ == "__main__":
    for isolation in ("bubblewrap", "landlock"):
        print(f"\n{isolation} ({ROUNDS} samples)")
        report(
            "error of usage()", "%", usage_error, partial(BriqExecutor, backend=LocalBackend(isolation=isolation))
        )
        report("past cpu_seconds=2", "s", cpu_overshoot, isolation)
        report("past disk_mb=100", "MiB", disk_overshoot, isolation, False)
        report("past disk_mb=100, in a workdir", "MiB", disk_overshoot, isolation, True)
        goal("percent of a core while idle", 100 * idle_share(isolation), at_most=1)
    print("\nCommandBackend")
    report("error of usage()", "%", usage_error, ours_behind_a_command)
