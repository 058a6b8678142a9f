"""A snapshot carries the code's state to another sandbox, or back to an earlier moment."""

import io
import json
import struct
import sys
import tarfile
import threading
import zlib
from importlib.util import MAGIC_NUMBER
from pathlib import Path

import anyio
import pytest
from smolagents import tool

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    BriqExecutor,
    CodeError,
    ExecutionTimeout,
    ExecutorError,
    KernelDied,
    Lifecycle,
    Limits,
)
from smolagents_briq._core.session import Session
from support import memory_machine
from support.helpers import local_backend, save_coverage, until
from support.wheels import make_wheel

HEADER = struct.Struct(">16sIQI")
FIXTURE = Path(__file__).with_name("stored") / "version-1-small.bin"


@pytest.fixture(scope="module")
def pair(unisolated):
    """Two executors, and a snapshot of nothing."""
    with (
        BriqExecutor(backend=unisolated(), recover=True) as one,
        BriqExecutor(backend=unisolated(), recover=True) as other,
    ):
        yield one, other, one.snapshot()


@pytest.fixture
def source(pair):
    pair[0].restore(pair[2])
    yield pair[0]
    save_coverage(pair[0])


@pytest.fixture
def target(pair):
    yield pair[1]
    save_coverage(pair[1])


def crash(executor):
    with pytest.raises(KernelDied) as caught:
        executor("import os; os._exit(1)")
    return str(caught.value)


def forge(manifest=None, variables=b"", files=b""):
    """A snapshot as _wire/snapshot.py describes it."""
    parts = [json.dumps(manifest or {"packages": {}, "additions": []}).encode(), variables, files]
    contents = struct.pack(">QQQ", *map(len, parts)) + b"".join(parts)
    return HEADER.pack(b"\x89briq-snapshot\r\n", 1, len(contents), zlib.crc32(contents)) + contents


def variables_of(snapshot):
    manifest, variables, _ = struct.unpack_from(">QQQ", snapshot.data, HEADER.size)
    return snapshot.data[HEADER.size + 24 + manifest :][:variables]


CARRIED_ON = {
    "live globals": ("rate = 2\ndef scale(n): return n * rate\ndef bump():\n    global rate; rate += 1", "rate = 5; bump(); scale(1), rate"),
    "one object": ("a = [1]; b = a; c = {'a': a}; a.append(c); marker = object(); same = [marker]", "a is b is c['a'], a[1] is c, same[0] is marker"),
    "classes": ("class A:\n    def f(self): return 1\nclass B(A):\n    def f(self): return super().f() + k\nk = 1; b = B()", "k = 5; type(b) is B, isinstance(b, A), b.f()"),
    "shared cells": ("def counter():\n    n = 0\n    def up():\n        nonlocal n; n += 1\n    return up, lambda: n\nup, get = counter(); up()", "up(); get()"),
    "a recursive closure": ("def make():\n    def f(n): return n and n + f(n - 1)\n    def g(): return later\n    return f, g\n    later = 1\nf, g = make()", "f(3)"),
    "defaults": ("items = []\ndef f(a: int = 1, *, b=items):\n    'doc'\n    return a, b\nf.tag = 3", "items.append(2); f(), f.tag, f.__doc__, f.__annotations__"),
    "dataclasses": ("import dataclasses as d\n@d.dataclass(frozen=True)\nclass P:\n    x: int\n    y: tuple = d.field(default_factory=tuple)\nps = {P(1)}", "P(1) in ps, d.asdict(P(2)), d.fields(P)[0].default is d.MISSING"),
    "enums": ("import enum\nclass Size(enum.Enum):\n    S = (1, 2)\n    def __init__(self, w, h): self.area = w * h\ns = Size.S", "s is Size.S, s.area, Size((1, 2))"),
    "named tuples": ("import collections, typing\nP = collections.namedtuple('P', 'x y')\nclass Q(typing.NamedTuple):\n    z: int = 1\np, q = P(1, 2), Q()", "p._replace(x=3), q, isinstance(p, P)"),
    "slots and ABCs": ("import abc\nclass A(abc.ABC):\n    __slots__ = ('x',)\n    @abc.abstractmethod\n    def f(self): ...\nclass B(A):\n    def f(self): return self.x\nb = B(); b.x = 4", "b.f(), A.__abstractmethods__"),
    "slots refuse other names": ("class A:\n    __slots__ = ('x', '__y')\n    def __init__(self): self.x = self.__y = 1\na = A()", "hasattr(a, '__dict__'), a.x, a._A__y"),
    "exceptions": ("class Bad(ValueError):\n    def __init__(self, n):\n        super().__init__(f'bad {n}'); self.n = n\nerrors = [Bad(1), OSError(2, 'no')]", "str(errors[0]), errors[0].n, errors[1].errno"),
    "single dispatch": ("import functools\n@functools.singledispatch\ndef kind(x): return 'any'\nkind.register(int, lambda x: kind(None) + ' int')", "kind(1), kind('')"),
    "decorators": ("import functools as f, contextlib as c\n@f.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n@c.contextmanager\ndef ctx(): yield k\nclass A:\n    @f.cached_property\n    def p(self): return k\nk = 1", "k = 2\nwith ctx() as v: pass\nfib(50), v, A().p"),
    "a library's cached function": ("from urllib.parse import urlsplit; from os.path import join", "import urllib.parse; urlsplit is urllib.parse.urlsplit, join('a', 'b')"),
    "submodules": ("import xml.dom.minidom, os.path as p", "xml.dom.minidom.parseString('<a/>').firstChild.tagName, p.sep"),
    "setstate uses globals": ("class A:\n    def __setstate__(self, state): self.v = helper(state['v'])\na = None\na = A(); a.v = 1\ndef helper(v): return v", "a.v"),
    "a module of its own": ("import os, sys; os.mkdir('lib'); open('lib/mine.py', 'w').write('class M: v = 7'); sys.path.append(os.path.abspath('lib')); import mine; m = mine.M()", "m.v, type(m) is mine.M"),
    "its folder": ("import os, pathlib; os.mkdir('d'); os.chdir('d'); path = pathlib.Path('f').resolve(); path.write_text('x'); near = pathlib.Path('f')", "open('f').read(), path.samefile(near)"),
    "its environment": ("from os import environ; environ['MINE'] = 'v'; import os", "environ is os.environ, os.popen('echo $MINE').read()"),
    "seeded numbers": ("import random, numpy as np; from random import randint; random.seed(1); np.random.seed(2)", "randint(0, 10**9), random.random(), np.random.rand()"),
    "tables": ("import pandas as pd; df = pd.DataFrame({'a': [1, 2], 'b': ['x', 'y']}); array = df.a.to_numpy().copy()", "array[0] = 9; df.loc[0, 'a'] = 5; df.to_dict('list'), array.tolist()"),
    "source": ("import inspect\ndef f():\n    return 1", "def g(): pass\ninspect.getsource(f)"),
}  # fmt: skip


@pytest.mark.parametrize("name", CARRIED_ON)
def test_the_code_carries_on_as_it_would_have(source, target, name):
    before, after = CARRIED_ON[name]
    source(before)
    saved = source.snapshot()
    assert (saved.skipped, target.restore(saved.data)) == ({}, {})
    assert target.restore(target.snapshot()) == {}
    restored, original = target(after), source(after)
    assert original.output and (restored.output, restored.logs) == (original.output, "")


def test_unseeded_branches_draw_different_numbers(source, target):
    source("import random; random.random()")
    target.restore(source.snapshot())
    assert source("random.random()").output != target("random.random()").output


def test_files_come_back_as_they_were(source, target):
    source(
        "!mkdir -p empty a/locked; echo x > a/locked/f; echo y > run; chmod 750 run; chmod 500 a/locked a; ln run twin; ln -s /bin/sh out; mkfifo pipe; touch -d 2001-01-01 run $(printf 'b\\377')"
    )
    assert list(target.restore(source.snapshot())) == ["pipe"]
    source("!rm pipe")
    target("pass")
    listing = "!find . -mindepth 1 -printf '%p %y %m %n %l %TY\\n' | sort; cat a/locked/f twin"
    assert target(listing).logs == source(listing).logs != ""


def test_a_snapshot_moves_between_backends_in_one_request_each(cloud):
    with (
        BriqExecutor(backend=local_backend()) as local,
        BriqExecutor(backend=BriqBackend(client=cloud.client())) as briq,
    ):
        local("def f(): return open('file').read() + end\nend = '!'; open('file', 'w').write('here')")
        before = cloud.count()
        briq.restore(local.snapshot())
        saved = briq.snapshot()
        assert cloud.count() == before + 2
        local("end = '?'")
        local.restore(memoryview(saved.data))
        assert briq("f()").output == local("f()").output == "'here!'"


def test_mounts_and_a_workdir_are_neither_saved_nor_changed(source, tmp_path):
    for name in ("data", "repo"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"only in {name}")
    source("x = 1; open('other', 'w').close(); open('data', 'w').close()")
    for options, names in (({}, ["data", "other"]), ({"workdir": tmp_path / "repo"}, ["data", "file"])):
        with BriqExecutor(backend=local_backend(mounts={"data": tmp_path / "data"}, **options)) as executor:
            assert b"only in" not in executor.snapshot().data
            executor.restore(source.snapshot())
            result = executor("x, open('data/file').read()")
            assert (result.output, executor.list_files()) == ("(1, 'only in data')", names)
            assert ("files were not restored" in result.logs) == bool(options)


def test_restoring_is_an_undo(source):
    source.send_variables({"given": [1]})
    source("given.append(2); x = 1; open('kept', 'w').write('old')")
    saved = source.snapshot()
    source.send_variables({"later": 1})
    source("import json, os; json.patched = x = y = 2; open('kept', 'w').write('new'); os.makedirs('new/folder')")
    source.restore(saved)
    check = "import json; x, given, {'y', 'later'} & set(globals()), hasattr(json, 'patched')"
    assert (source(check).output, source.list_files(), source.download("kept")) == (
        "(1, [1, 2], set(), False)",
        ["kept"],
        b"old",
    )
    crash(source)
    assert source(check).output == "(1, [1, 2], set(), False)"
    source.send_variables({"later": 1})
    assert source("later").output == "1"


def test_what_cannot_be_saved_costs_only_the_variables_that_hold_it(source, target):
    source(
        "import sqlite3, threading\nshared = [1]; db = sqlite3.connect(':memory:'); holder = [shared, db]; alias = shared\n"
        "numbers = (n for n in shared); lock = threading.Lock(); file = open('f', 'w+')\ndef query(): return db\n"
        "class Mute(Exception):\n    __str__ = None\n    def __reduce__(self): raise self\nmute = Mute()"
    )
    saved = source.snapshot()
    assert set(saved.skipped) == {"db", "holder", "numbers", "lock", "file", "mute"}
    assert "Connection" in saved.skipped["holder"] and "generator" in saved.skipped["numbers"]
    assert target.restore(saved) == saved.skipped
    for executor, words in ((source, "could not be saved"), (target, "did not come back")):
        result = executor("alias is shared, query.__name__")
        assert result.output == "(True, 'query')" and words in result.logs
        assert all(f"{name}: {reason}" in result.logs for name, reason in saved.skipped.items())
        assert executor("1").logs == ""


UNLOADABLE = {
    "a constructor that fails": "class Bad:\n    def __reduce__(self): return int, ('no',), {'a': 1}, iter([1])\nbad = Bad()",
    "a state that is refused": "class Bad:\n    def __setstate__(self, state): raise SystemExit('no')\nbad = Bad(); bad.a = shared",
    "a setter that fails": "class Bad:\n    def __reduce__(self): return Bad, (), 1, None, None, divmod\nbad = Bad()",
    "a module that is gone": "import sys, types; sys.modules['gone'] = m = types.ModuleType('gone'); exec('class C: pass', vars(m)); bad = m.C(); del m",
    "a key that cannot be hashed": "class Key:\n    def __hash__(self): return self.n\n    def __getstate__(self): return None\nk = Key(); k.n = 1; bad = [{k}, frozenset([k])]; del k",
}  # fmt: skip


@pytest.mark.parametrize("name", UNLOADABLE)
def test_what_cannot_be_loaded_costs_only_the_variables_that_hold_it(source, target, name):
    source(
        f"shared = ['text']\n{UNLOADABLE[name]}\nfirst = ['fine']; holder = {{'a': (first, bad)}}; after = [shared, first]"
    )
    saved = source.snapshot()
    missing = target.restore(saved)
    assert (saved.skipped, set(missing)) == ({}, {"bad", "holder"})
    result = target("after[0] is shared, after[1] is first, first, {'bad', 'holder'} & set(globals())")
    assert result.output == "(True, True, ['fine'], set())" and f"bad: {missing['bad']}" in result.logs


def test_code_from_another_python_is_reported_and_data_comes_back(source, target):
    source(
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass P:\n    x: int\ndef f(): pass\nps = {P(1)}; data = [1]; alias = data"
    )

    missing = target.restore(forge(variables=variables_of(source.snapshot()).replace(MAGIC_NUMBER, b"\0\0\r\n")))
    assert set(missing) == {"P", "f", "ps"} and all("compiled by Python" in why for why in missing.values())
    assert target("data is alias").output == "True"


def test_a_new_kernel_starts_from_the_snapshot_and_the_model_is_told(source):
    source.send_variables({"a": "sent", "b": "sent"})
    source("a = b = 'saved'; import threading; lock = threading.Lock()")
    source.snapshot()
    source.send_variables({"b": "sent again"})
    source("a = 'later'; c = 1")
    assert "of the last snapshot" in crash(source)
    result = source("a, b, 'c' in globals()")
    assert result.output == "('saved', 'sent again', False)" and "lock: " in result.logs


def test_a_cold_wake_starts_from_the_snapshot(cloud):
    with BriqExecutor(backend=BriqBackend(client=cloud.client()), recover=True) as executor:
        executor("x = 1")
        executor.snapshot()
        cloud.machine.wake_cold()
        executor.send_variables({"y": 2})
        result = executor("x + y")
        assert result.output == "3" and "restarted from the last snapshot" in result.logs


@tool
def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n


def test_tools_and_secrets_are_not_saved(unisolated, target):
    with BriqExecutor(backend=unisolated(secret_env={"KEY": "hunter2-hunter2"})) as executor:
        executor.send_tools({"double": double})
        executor(
            "import os; key = 'Bearer ' + os.environ['KEY']; os.environ['COPY'] = key; env = os.environ; twice = double"
        )
        saved = executor.snapshot()
        save_coverage(executor)
    assert saved.skipped == {"key": "it holds a value of secret_env"}
    assert b"hunter2" not in saved.data and b"Doubles" not in saved.data
    target.restore(saved)
    target.restore(target.snapshot())
    with pytest.raises(CodeError, match="no tool named double"):
        target("twice(2)")
    target.send_tools({"double": double})
    assert target("twice(2), twice.description, 'KEY' in env").output == "(4, 'Doubles.', False)"
    target.send_tools({})


def test_packages_are_installed_again_as_far_as_the_code_could(unisolated, tmp_path):
    for name in ("asked", "added"):
        make_wheel(tmp_path, name, name)
    offline = {"PIP_NO_INDEX": "1"}
    backend = unisolated(env={**offline, "PIP_FIND_LINKS": str(tmp_path)})
    with BriqExecutor(["asked"], backend=backend) as executor:
        executor("!pip install -q added\nimport asked, added")
        saved = executor.snapshot()
    next(tmp_path.glob("added*.whl")).unlink()
    with BriqExecutor(backend=backend) as executor:
        assert set(executor.restore(saved)) == {"added"}
        assert executor.installed_packages == ["asked"]
        assert "packages could not be installed: added==" in executor("asked").logs


def tar_of(*members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            tar.addfile(member)
    return archive.getvalue()


def test_bad_data_is_refused_before_anything_changes(source, tmp_path):
    good = source.snapshot().data
    source("x = 1; open('file', 'w').close()")
    cases = [
        (b"", "cut short"),
        (good[:-1], "cut short"),
        (good + b"\0", "damaged"),
        (good[:-1] + b"?", "damaged"),
        (good[:16] + b"\0\0\0\3" + good[20:], "version 3.*Upgrade"),
        (b"something else", "does not begin as"),
        (HEADER.pack(good[:16], 1, 1, zlib.crc32(b"x")) + b"x", "do not add up"),
        (forge(files=tar_of((f"{tmp_path}/escaped", tarfile.REGTYPE, ""))), "not allowed"),
        (forge(files=tar_of(("../escaped", tarfile.REGTYPE, ""))), "not allowed"),
        (forge(files=tar_of(("link", tarfile.SYMTYPE, str(tmp_path)), ("link/escaped", tarfile.REGTYPE, ""))), "not allowed"),
        (forge(files=tar_of(("link", tarfile.LNKTYPE, str(tmp_path / "any")))), "not allowed"),
    ]  # fmt: skip
    for data, words in cases:
        with pytest.raises(ValueError, match=f"nothing has changed.*{words}"):
            source.restore(data)
    with pytest.raises(TypeError, match="bytes, not a str"):
        source.restore("path")
    assert (source("x").output, source.list_files(), list(tmp_path.iterdir())) == ("1", ["file"], [])


def test_too_much_is_refused_and_named(unisolated):
    with BriqExecutor(backend=unisolated(), limits=Limits(snapshot_bytes=50_000)) as executor:
        executor("big = bytes(60_000)")
        with pytest.raises(
            ValueError, match=r"the variable big takes it over the limit of 50,000 bytes \(snapshot_bytes"
        ):
            executor.snapshot()
        executor("del big; open('sparse', 'w').truncate(10**9)")
        with pytest.raises(ValueError, match="the file sparse takes it over"):
            executor.snapshot()
        with pytest.raises(ValueError, match=r"50,001 bytes.*\(snapshot_bytes"):
            executor.restore(bytes(50_001))
        assert executor.lifecycle is Lifecycle.READY
        save_coverage(executor)


@pytest.mark.parametrize(("call", "error"), [("time.sleep, (60,)", ExecutionTimeout), ("os.abort, ()", KernelDied)])
def test_a_snapshot_that_hangs_or_crashes_its_kernel_is_given_up(source, unisolated, call, error):
    source(f"import os, time\nclass Trap:\n    def __reduce__(self): return {call}\ntrap = Trap()")
    with BriqExecutor(backend=unisolated(), recover=True, limits=Limits(transfer_timeout=1)) as executor:
        with pytest.raises(error):
            executor.restore(source.snapshot())
        result = executor("'trap' in globals()")
    assert result.output == "False" and "could not be loaded" in result.logs


def test_a_hook_neither_changes_nor_kills_the_kernel_that_is_saved(source, target):
    source(
        "import os\nclass Trap:\n    def __reduce__(self): os._exit(1)\n"
        "class Careless:\n    def __getstate__(self): calls.append(1); del self.cache; return vars(self)\n"
        "calls, trap, careless = [], Trap(), Careless(); careless.cache = careless.kept = 1"
    )
    saved = source.snapshot()
    assert saved.skipped == target.restore(saved) == {"trap": "the process that was saving it exited with status 1"}
    assert source("calls, vars(careless)").output == "([], {'cache': 1, 'kept': 1})"
    assert target("calls, vars(careless)").output == "([], {'kept': 1})"


def test_a_kernel_that_is_lost_is_an_error_and_not_an_empty_snapshot(source):
    source(
        "import os\nclass Trap:\n    def __reduce__(self): os.kill(kernel, 9)\nkernel, trap = os.getpid(), Trap()"
    )
    with pytest.raises(KernelDied):
        source.snapshot()
    assert "The kernel was restarted" in source("pass").logs


def test_code_that_has_deleted_its_current_folder_can_be_saved(source, target):
    source("import os, tempfile\nx = 1\nwith tempfile.TemporaryDirectory() as folder: os.chdir(folder)")
    target.restore(source.snapshot())
    assert target("x, os.listdir()").output == "(1, [])"


def test_variables_that_are_no_pickle_are_an_error(target):
    with pytest.raises(ExecutorError, match="Only the snapshot's files were restored"):
        target.restore(forge(variables=b"nonsense"))
    assert target("1").output == "1"


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # The lifecycle machine cancels both calls on trio too.
@pytest.mark.parametrize("call", ["snapshot", "restore"])
async def test_a_cancelled_call_leaves_the_state_before_it_or_after_it(unisolated, tmp_path, call):
    code = f"""
import os, time
def stall_once(when):
    if when == {call!r} and os.path.exists('{tmp_path}/armed'):
        os.remove('{tmp_path}/armed'); time.sleep(60)
class Slow:
    def __reduce__(self): stall_once('snapshot'); return stall_once, ('restore',)
slow, x = Slow(), 'saved'
"""
    async with AsyncBriqExecutor(backend=unisolated(), recover=True) as executor:
        await executor.execute(code)
        saved = await executor.snapshot()
        await executor.execute("x = 'later'; open('later', 'w').close()")
        (tmp_path / "armed").touch()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(*((executor.snapshot,) if call == "snapshot" else (executor.restore, saved)))
            await until(lambda: not (tmp_path / "armed").exists())
            tasks.cancel_scope.cancel()
        state = (await executor.execute("x")).output, await executor.list_files()
    assert state == (("'later'", ["later"]) if call == "snapshot" else ("'saved'", []))


@pytest.mark.anyio
async def test_a_long_report_is_read_off_the_event_loop(memory_cloud, monkeypatch):
    skipped = {f"name_{n}": "it is an open file" for n in range(50_000)}
    monkeypatch.setattr(
        memory_machine, "NOTHING_MISSING", json.dumps({"missing": skipped, "packages": []}).encode()
    )
    readers = set()
    monkeypatch.setattr(Session, "detail", lambda _, text: readers.add(threading.current_thread()) or text)
    async with AsyncBriqExecutor(backend=BriqBackend(client=memory_cloud.client())) as executor:
        saved = await executor.snapshot()
        assert saved.skipped == await executor.restore(saved) == skipped
    assert readers and threading.current_thread() not in readers


def test_the_first_versions_snapshot_still_opens(target):
    """Python 3.11 made it, from the code in its own `made-by.py`. Never make it again."""
    missing = target.restore(FIXTURE.read_bytes())
    assert target("data, alias is data, os.path.basename(os.getcwd()), path.read_text()").output == (
        "({'a': [1, 2.5, None]}, True, 'notes', 'hello')"
    )
    if sys.version_info[:2] == (3, 11):
        assert set(missing) == {"lock"}
        assert (
            target("rate = 3; scale(2), point.norm(), type(point) is Point, Colour.RED.hot").output
            == "(6, 5, True, True)"
        )
    else:
        assert set(missing) == {"lock", "scale", "Point", "point", "Colour"}
