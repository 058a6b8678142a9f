"""A program that is saved at any step, and restored in another sandbox, ends as it does when it runs straight through.

Hypothesis writes the programs. With SOAK set it writes many more, and each is restored in a sandbox of its own.
"""

import os
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq import BriqExecutor
from support.helpers import local_backend

SOAK = int(os.environ.get("SOAK", "0"))
VARIABLES = [f"v{n}" for n in range(5)]
PRELUDE = f"""
import collections, dataclasses, decimal, enum, functools, importlib, keyword, os, pathlib, random, tempfile, threading
open("shop.py", "w").write('''
open("imports.txt", "a").write("x")
v0, v1, log = [], {{}}, []
def put(value): v0.append(value)
class Item:
    def __init__(self): log.append("Item")
''')
import shop
log = []
{" = ".join(VARIABLES)} = []
class K0: pass
K1 = K2 = K0
def link(holder, member):
    if isinstance(holder, dict): holder[len(holder)] = member
    elif isinstance(holder, list | collections.deque): holder.append(member)
    elif isinstance(holder, set): holder.add(member)
    elif callable(holder) and not isinstance(holder, type): holder(member)
    else: holder.member = member
def counter(*kept):
    count = 0
    def add(*more):
        nonlocal count, kept
        count, kept = count + 1, kept + more
        return count
    return add
"""
# All that the variables reach, with a number for each object, so that sharing and cycles show.
OBSERVE = f"""
def observe():
    numbers, kept, lines = {{}}, [], []
    def see(value):
        if isinstance(value, os.PathLike | str):
            return repr(value).replace(os.getcwd(), "WORK").replace(tempfile.gettempdir(), "TMP")
        if type(value) in (int, bool, float, bytes, type(None), decimal.Decimal): return repr(value)
        if type(value) is tuple: return [see(each) for each in value]
        if id(value) not in numbers: numbers[id(value)] = len(kept); kept.append(value)
        return f"#{{numbers[id(value)]}}"
    for module in (globals(), vars(shop)):
        lines += [(name, see(module[name])) for name in ("log", "K0", "K1", "K2", *{VARIABLES}) if name in module]
    for value in kept:
        line = [see(type(value)) if type(value).__module__ in ("__main__", "shop") else type(value).__name__]
        if isinstance(value, type):
            line += [value.__name__, [see(each) for each in value.__bases__ if each.__module__ == "__main__"], see(vars(value).get("made"))]
            line += [(name, see(vars(value)[name])) for name in ("member", "registry") if name in vars(value)]
        else:
            line += [(name, see(each)) for name, each in getattr(value, "__dict__", {{}}).items() if name[0] != "_"]
            line += [see(getattr(value, "slot", None)), value is keyword.softkwlist]
        if isinstance(value, dict): line += [(see(key), see(each)) for key, each in dict.items(value)]
        elif isinstance(value, list | collections.deque): line += map(see, value)
        elif isinstance(value, set): line += [len(value), all(each in value for each in value)]
        elif isinstance(value, BaseException): line += [see(value.args)]
        elif hasattr(value, "__closure__"): line += [see(cell.cell_contents) for cell in value.__closure__ or ()]
        lines.append(line)
    files = [(str(path), see(os.readlink(path) if path.is_symlink() else path.read_text())) for path in sorted(pathlib.Path().glob("*.txt"))]
    return lines, files, str(decimal.Decimal(1) / 3), see(os.environ.get("PLACE"))
final_answer(repr(observe()))
"""
BASES = ["object", "dict", "list", "set", "collections.OrderedDict", "collections.deque", "Exception", "shop.Item", "K0", "K1"]  # fmt: skip
MEMBERS = [
    "made = 0\n    def __new__(cls, *args): cls.made += 1; return super().__new__(cls)",
    "def __init__(self): super().__init__(); log.append('init'); self.name = len(log)",
    "registry = []\n    def __init_subclass__(cls): cls.registry.append(cls)",
    "def __setitem__(self, key, value): super().__setitem__(key, [value])",
    "def append(self, item): super().append((item,))",
    "def __setattr__(self, name, value): log.append(name); super().__setattr__(name, value)",
    "name = 0\n    def __hash__(self): return hash(self.name)",
    "def __getstate__(self): return dict(vars(self))\n    def __setstate__(self, state): vars(self).update(state)",
    "__slots__ = ('slot', '__dict__')",
]
VALUES = [
    *("[{a}, {b}]", "{{'k': {a}}}", "({a}, {b})", "set()", "{a}", "shop.v0", "shop.put", "shop.Item()", "{k}"),
    *("{k}()", "{k}()", "{k}()", "counter({a})", "collections.deque([{a}], 3)", "collections.defaultdict(list)"),
    *("ValueError({a})", "keyword.softkwlist", "os.path.abspath('a.txt')", "pathlib.Path('b.txt').resolve()"),
    *("enum.Enum('E', [('A', 1), ('B', 1)]).B", "dataclasses.make_dataclass('D', ['x'], eq=False)({a})"),
    *("functools.cache(counter())", "random.seed(1) or random.random()", "threading.Lock()"),
]
STATEMENTS = [
    *("link({a}, {b})", "link({a}, {b})", "link({a}, {a})", "{a}.slot = {b}", "shop.put({a})", "shop.v1 = {a}"),
    *("del {a}", "open('a.txt', 'a').write(os.getcwd() + ' ')", "os.symlink(os.path.abspath('a.txt'), 'b.txt')"),
    *("os.remove('a.txt')", "importlib.reload(shop)", "decimal.getcontext().prec = 4"),
    *("os.environ['PLACE'] = os.getcwd()", "log.append(os.path.exists({a}))"),
]
names = st.fixed_dictionaries({"a": st.sampled_from(VARIABLES), "b": st.sampled_from(VARIABLES), "k": st.sampled_from(["K0", "K1", "K2"])})  # fmt: skip


@st.composite
def steps(draw):
    kind, chosen = draw(st.sampled_from(["class", "value", "value", "statement", "statement"])), draw(names)
    if kind == "class":
        body = "\n    ".join(draw(st.lists(st.sampled_from(MEMBERS), min_size=1, max_size=3, unique=True)))
        step = f"class {chosen['k']}({draw(st.sampled_from(BASES))}):\n    {body}\n{chosen['a']} = {chosen['k']}()"
    elif kind == "value":
        step = f"{draw(st.sampled_from(VARIABLES))} = {draw(st.sampled_from(VALUES)).format(**chosen)}"
    else:
        step = draw(st.sampled_from(STATEMENTS)).format(**chosen)
    return f"try: exec({step!r})\nexcept Exception as error: log.append(type(error).__name__)\n"


@pytest.fixture(scope="module")
def kernels(unisolated):
    with BriqExecutor(backend=unisolated()) as first, BriqExecutor(backend=unisolated()) as second:
        yield first, second, first.snapshot()


@settings(max_examples=50 * SOAK or 12)
@given(before=st.lists(steps(), min_size=8, max_size=40), after=st.lists(steps(), max_size=10))
def test_a_restored_program_ends_as_one_that_ran_straight_through(kernels, before, after):
    first, second, empty = kernels
    before, after = PRELUDE + "".join(before), "".join(after) + OBSERVE
    first.restore(empty)
    first(before)
    saved = first.snapshot()
    with ExitStack() as stack:
        if SOAK:
            second = stack.enter_context(BriqExecutor(backend=local_backend()))
        missing = second.restore(saved)
        endings = [second(after).output]
        assert second.restore(saved) == missing  # A repeated restore takes another way.
        endings.append(second(after).output)
    assert missing == saved.skipped and all("lock" in reason for reason in missing.values())
    without_missing = "".join(f"del {name}\n" for name in missing if name.removeprefix("shop.").isidentifier())
    endings.append(first(without_missing + after).output)
    first.restore(empty)
    first(before)
    assert endings == [first(without_missing + after).output] * 3
