"""Timing in turns, so that each contestant meets the same machine, and printing the result."""

import resource
import statistics
import time
from pathlib import Path

import psutil


def timed(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def cpu_seconds():
    """Of this process and all below it, those that have ended included."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    alive = [sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True)]
    return time.process_time() + ended.ru_utime + ended.ru_stime + sum(alive)


def in_turns(title, contestants, rounds, *, burst=1, self_timed=False):
    """Print each one's median, p90 and ratio to the first, and return the medians."""
    samples = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name, function in contestants.items():
            times = [function() if self_timed else timed(function) for _ in range(burst)]
            if number:  # the first round warms up
                samples[name] += times
    medians = {name: statistics.median(times) for name, times in samples.items()}
    print(f"\n{title} ({rounds * burst} samples)")
    for name, times in samples.items():
        median, p90, ratio = medians[name], percentile(times, 90), medians[name] / next(iter(medians.values()))
        print(f"  {name:<50} {median * 1e3:9.2f} ms   p90 {p90 * 1e3:9.2f}   {ratio:7.2f}x")
    return medians


def percentile(values, percent):
    return sorted(values)[min(len(values) - 1, len(values) * percent // 100)]


def goal(name, value, *, at_most=None, at_least=None):
    is_met = value <= at_most if at_least is None else value >= at_least
    bound = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    print(f"  {'met   ' if is_met else 'MISSED'} {name}: {value:.2f} ({bound})", flush=True)


def megabytes(pid, field):
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(field + ":"):
            return int(line.split()[1]) * 1024 / 1e6
    raise KeyError(field)


def peak_growth(pids, function):
    """The seconds that the function takes, and by how many MB each process's peak exceeds its start."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = [megabytes(pid, "VmRSS") for pid in pids]
    seconds = timed(function)
    return seconds, [megabytes(pid, "VmHWM") - start for pid, start in zip(pids, before, strict=True)]
