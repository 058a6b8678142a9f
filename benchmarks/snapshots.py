"""Saving and restoring large states, beside what pickle takes for them and what moving their bytes takes."""

from functools import partial

from measure import goal, in_turns, timed

from smolagents_briq import BriqExecutor, Limits, LocalBackend

STATES = {
    "DataFrame": "import numpy, pandas; state = pandas.DataFrame(numpy.random.rand(int(1_250_000 * {share}), 10))",
    "dicts": "state = [{{'id': n, 'name': str(n)}} for n in range(int(1_000_000 * {share}))]",
    "instances": (
        "class Row:\n    def __init__(self, n): self.id, self.name = n, str(n)\n"
        "state = [Row(n) for n in range(int(1_000_000 * {share}))]"
    ),
}
MODEL = """
import numpy, pandas, sklearn.linear_model
table = pandas.DataFrame(numpy.random.rand(1_000_000, 2), columns=["x", "y"])
model = sklearn.linear_model.LinearRegression().fit(table[["x"]], table.y)
"""
IMPORTS = "restore of ten rows, which is mostly imports"
TIMER = """
import pickle, time
def seconds(function):
    started = time.perf_counter()
    kept = function()
    return time.perf_counter() - started
"""


def open_executor():
    limits = Limits(transfer_bytes=2**29)
    return BriqExecutor(backend=LocalBackend(isolation="auto", memory_mb=4096), limits=limits)


def restore(data):
    with open_executor() as executor:
        return timed(executor.restore, data)


def measure(name, share):
    with open_executor() as source, open_executor() as baseline:
        source(STATES[name].format(share=0.00001))
        tiny = source.snapshot().data
        for executor in (source, baseline):
            executor(STATES[name].format(share=share))
        baseline(TIMER + "pickled = pickle.dumps(state, 5)")
        data = source.snapshot().data
        contestants = {
            "pickle.dumps": lambda: float(baseline("seconds(lambda: pickle.dumps(state, 5))").output),
            "pickle.loads": lambda: float(baseline("seconds(lambda: pickle.loads(pickled))").output),
            IMPORTS: partial(restore, tiny),
            "upload of as many bytes": partial(timed, baseline.upload, data, "file"),
            "download of as many bytes": partial(timed, baseline.download, "file"),
            "snapshot": partial(timed, source.snapshot),
            "restore": partial(restore, data),
        }
        return in_turns(f"{name}, {len(data) / 1e6:.0f} MB", contestants, 7, self_timed=True)


def measure_repeats():
    def restore_and_act(executor):
        executor.restore(data)
        executor("model.predict(table[['x']].head())")

    def first():
        with open_executor() as executor:
            return timed(restore_and_act, executor)

    with open_executor() as used:
        used(MODEL)
        data = used.snapshot().data
        used.restore(data)
        contestants = {"first": first, "repeated": partial(timed, restore_and_act, used)}
        times = in_turns(f"A restore and an action, {len(data) / 1e6:.0f} MB", contestants, 5, self_timed=True)
    goal("repeated / first", times["repeated"] / times["first"], at_most=0.1)


if __name__ == "__main__":
    measure_repeats()
    for name in STATES:
        small, large = measure(name, 0.1), measure(name, 1)
        for times in (small, large):
            times["restore"] -= times[IMPORTS]
        saving = 3 * large["pickle.dumps"] + large["download of as many bytes"]
        loading = 3 * large["pickle.loads"] + large["upload of as many bytes"]
        goal("snapshot / (3 pickles + the transfer)", large["snapshot"] / saving, at_most=1)
        goal("restore, less imports / (3 pickles + the transfer)", large["restore"] / loading, at_most=1)
        for call, alone in (("snapshot", "pickle.dumps"), ("restore", "pickle.loads")):
            print(f"         {alone} of ten times the size / of a tenth: {large[alone] / small[alone]:.2f}")
            goal(f"{call} of ten times the size / of a tenth", large[call] / max(small[call], 1e-3), at_most=15)
