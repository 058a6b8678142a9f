"""A restore brings back what surrounds the variables, and harms none of the user's files."""

import sys

import pytest

from smolagents_briq import BriqExecutor, CommandBackend, KernelDied, Limits, LocalBackend
from support.helpers import local_backend, require_isolation, save_coverage
from support.wheels import make_wheel

REPORT = "with open('out.csv', 'w') as out: out.write('header\\n')\nRATES = {'tea': 3}\ndef cost(item): return RATES[item]\n"


@pytest.fixture(scope="module")
def pair(unisolated):
    with (
        BriqExecutor(backend=local_backend(), recover=True) as one,
        BriqExecutor(backend=unisolated(), recover=True) as other,
    ):
        yield one, other, one.snapshot()


@pytest.fixture
def source(pair):
    pair[0].restore(pair[2])
    return pair[0]


@pytest.fixture
def target(pair):
    yield pair[1]
    save_coverage(pair[1])


@pytest.fixture
def plain(pair, target):
    """An empty kernel with no isolation, whose coverage can be measured."""
    target.restore(pair[2])
    return target


def test_a_projects_module_is_state_and_never_runs_again(unisolated, target, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins" / "one.py").write_text("n = 1")
    with BriqExecutor(backend=unisolated(workdir=tmp_path), recover=True) as executor:
        executor("import colorsys, plugins.one; from report import RATES, cost; open('out.csv', 'a').write('row')")
        saved = executor.snapshot()
        (tmp_path / "colorsys.py").write_text("open('out.csv', 'w')")
        with pytest.raises(KernelDied):
            executor("import os; os._exit(1)")
        assert executor("RATES['tea'] = 5; import report; cost('tea'), report.RATES").output == "(5, {'tea': 5})"
        assert executor.restore(saved) == {}
        assert (tmp_path / "out.csv").read_text() == "header\nrow"
        (tmp_path / "plugins" / "one.py").write_text("n = 22")
        (tmp_path / "plugins" / "two.py").write_text("n = 2")
        reload = "import importlib, plugins.two; plugins.one.n, importlib.reload(plugins.one).n, plugins.two.n"
        assert executor(reload).output == "(1, 22, 2)"
        save_coverage(executor)
    assert list(target.restore(saved)) == ["the workdir"]


def test_what_a_load_discards_runs_no_finalizer(source, target):
    source(
        "import os\nclass Owner:\n    def __init__(self, path): self.path = path; open(path, 'w').close()\n"
        "    def __del__(self): os.remove(self.path)\nclass Bad:\n    def __reduce__(self): return int, ('no',)\n"
        "first = Owner('first'); lost = [Owner('lost'), Bad()]; last = Owner('last')"
    )
    assert list(target.restore(source.snapshot())) == ["lost"]
    assert target("import gc; gc.collect(); del last; sorted(os.listdir())").output == "['first', 'lost']"


def test_paths_follow_the_working_folder_and_a_branch_never_writes_to_the_original(source):
    command = CommandBackend(["env"], python=sys.executable)
    with BriqExecutor(backend=command) as original:
        original(
            "import os, sys, venv; p = os.path.abspath('a'); open(p, 'w').write('old'); os.symlink(p, 'link')\n"
            "venv.create('env', symlinks=True); os.environ['PATH'] = os.path.abspath('env/bin') + ':' + os.environ['PATH']\n"
            "open('env/bin/tool', 'w').write(f'#!{os.getcwd()}/env/bin/python\\nimport sys; print(sys.prefix)'); os.chmod('env/bin/tool', 0o755)\n"
            "open('paths.bin', 'wb').write(b'\\0' + p.encode()); sibling = os.getcwd() + '-other'"
        )
        assert list(source.restore(original.snapshot())) == ["paths.bin"]
        check = "open('link', 'a').write('!'); open(p, 'a').write('?'); os.popen('tool').read() == os.path.abspath('env') + '\\n', open('a').read()"
        assert source(check).output == "(True, 'old!?')"
        assert original.download("a") == b"old"
        assert source("sibling").output == original("sibling").output


def test_the_home_and_the_temporary_folder_are_kept(source, target):
    source(
        "import os, pathlib, tempfile; note = pathlib.Path.home() / '.config' / 'note'; note.parent.mkdir(); note.write_text('home')\n"
        "os.chdir(tempfile.mkdtemp()); open('here', 'w').write('tmp')\nfixed = '/tmp/fixed' if os.getppid() == 1 else os.path.abspath('fixed'); open(fixed, 'w').write('x')"
    )
    saved = source.snapshot()
    source("open(os.path.expanduser('~/later'), 'w').close()")
    check = "note.read_text(), note.is_relative_to(pathlib.Path.home()), open('here').read(), open(fixed).read(), os.listdir(pathlib.Path.home())"
    for executor in (target, source):
        assert executor.restore(saved) == {}
        assert executor(check).output == "('home', True, 'tmp', 'x', ['.config'])"


def test_a_home_that_the_code_has_made_a_link_is_not_followed(source, target, tmp_path):
    (tmp_path / "mine").touch()
    target(
        f"import os, shutil; home = os.environ['HOME']; shutil.rmtree(home); os.symlink({str(tmp_path)!r}, home)"
    )
    target.restore(source.snapshot())
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_settings_are_kept_and_the_model_hears_of_the_others(source, target):
    source(
        "import csv, decimal, gc, locale, logging, os, signal, sys, time, warnings\n"
        "import matplotlib.pyplot as plt, numpy as np, pandas as pd\n"
        "decimal.getcontext().prec = 4; pd.set_option('display.max_rows', 3); plt.rcParams['lines.linewidth'] = 7\n"
        "np.set_printoptions(precision=1); np.seterr(divide='raise'); sys.setrecursionlimit(1234); os.umask(0o27)\n"
        "warnings.simplefilter('error', UserWarning); csv.register_dialect('bar', delimiter='|'); gc.disable()\n"
        "gc.set_threshold(1234, 5, 6)\n"
        "os.environ['TZ'] = 'JST-9'; time.tzset(); del os.environ['LANG']; sys.argv.append('-v'); locale.setlocale(locale.LC_ALL, 'C')\n"
        "logging.basicConfig(level=logging.INFO, format='> %(message)s'); signal.signal(signal.SIGUSR1, lambda *_: print('caught'))"
    )
    assert target.restore(source.snapshot()) == {}
    assert target("pass").logs.count("Other libraries' settings start afresh") == 1
    check = (
        "logging.info('logged'); signal.raise_signal(signal.SIGUSR1)\n"
        "decimal.Decimal(1) / 3, pd.get_option('display.max_rows'), plt.rcParams['lines.linewidth'], np.array([1 / 3]), np.geterr(), sys.getrecursionlimit(), "
        "os.umask(0o22), ('error', None, UserWarning, None, 0) in warnings.filters, csv.get_dialect('bar').delimiter, gc.isenabled(), gc.get_threshold(), time.ctime(0), 'LANG' in os.environ, sys.argv[1:], locale.setlocale(locale.LC_ALL)"
    )
    assert target(check) == source(check)


def test_files_that_cannot_be_put_back_are_named(source, tmp_path):
    source("import os; os.mkdir('data'); open('data/result.csv', 'w').close(); os.chdir('data')")
    with BriqExecutor(backend=local_backend(mounts={"data": tmp_path})) as executor:
        assert set(executor.restore(source.snapshot())) == {"data", "data/result.csv"}
        assert "data/result.csv: this sandbox has a mount" in executor("pass").logs
        assert "it was a mount" in source.restore(executor.snapshot())["data"]


def test_files_that_their_owner_may_not_read_are_saved(source):
    source("!mkdir shut; echo a > shut/file; chmod 0 shut/file shut")
    saved, listing = (
        source.snapshot(),
        "!stat -c %a shut; chmod 700 shut; stat -c %a shut/file; chmod 600 shut/file; cat shut/file",
    )
    assert (saved.skipped, source(listing).logs) == ({}, "0\n0\na\n")
    assert (source.restore(saved), source(listing).logs) == ({}, "0\n0\na\n")


def test_an_undo_puts_back_only_the_files_that_differ(source):
    source("import os\nfor name in 'abcd': open(name, 'w').write('old')\nos.utime('b', ns=(1, 1_234_567_891))")
    saved = source.snapshot()
    inode = source("os.stat('a').st_ino").output
    source(
        "open('b', 'w').write('new'); os.utime('b', ns=(1, 1_234_567_891)); os.remove('c'); os.mkdir('c'); os.remove('d'); os.link('a', 'e'); os.remove('e')"
    )
    source.restore(saved)
    assert source("os.stat('a').st_ino").output == inode
    assert (
        source("{open(name).read() for name in 'abcd'}, os.stat('b').st_mtime_ns").output == "({'old'}, 1234567891)"
    )


def test_the_free_locks_of_a_projects_module_come_back(source, target):
    module = (
        "import queue, threading\nLOCK, HELD, JOBS = threading.Lock(), threading.Lock(), queue.Queue()\n"
        "class Store:\n    def __init__(self): self.lock = threading.RLock()\nSTORE = Store()\n"
        "def take():\n    with LOCK, STORE.lock: return JOBS.get()"
    )
    source.upload(module.encode(), "jobs.py")
    source("import jobs; from jobs import LOCK; jobs.HELD.acquire(); jobs.JOBS.put(1)")
    assert list(target.restore(source.snapshot())) == ["jobs.HELD"]
    assert target("jobs.take(), LOCK is jobs.LOCK, jobs.JOBS.put(2), jobs.take()").output == "(1, True, None, 2)"


@pytest.mark.parametrize("other", ["1", "(n for n in [])", "Hooked()"])
def test_a_snapshot_keeps_nothing_alive(source, other):
    source("import gc, weakref\nclass Thing: pass\nclass Hooked:\n    def __reduce__(self): return int, ()")
    source(f"thing = Thing(); reference = weakref.ref(thing); other = {other}; gc.disable()")
    source.snapshot()
    assert source("del thing; reference() is None").output == "True"


def test_a_module_of_the_project_may_have_the_name_of_a_library(source, target):
    for name in ("numpy", "pandas", "matplotlib"):
        source.upload(b"n = 1", f"{name}.py")
    source("import numpy, pandas, matplotlib")
    assert target.restore(source.snapshot()) == {}
    assert target("numpy.n + pandas.n + matplotlib.n").output == "3"


def test_a_deep_list_is_named_and_the_kernel_lives(plain):
    plain(
        "import sys; sys.setrecursionlimit(10**6); deep = []\nfor _ in range(100_000): deep = [deep]\nalias = deep"
    )
    assert plain.snapshot().skipped == dict.fromkeys(["deep", "alias"], "it is nested too deeply")
    assert plain("len(deep), sys.getrecursionlimit()").output == "(1, 1000000)"


def test_variables_that_fail_do_not_each_cost_what_they_share(plain):
    plain(
        "import threading\nclass Counted:\n    def __reduce__(self): open('count', 'a').write('x'); return int, ()\n"
        "shared = [Counted()]; bad = [shared, threading.Lock()]\n"
        "for n in range(50): globals().update({f'own{n}': [shared, threading.Lock()], f'alias{n}': [bad]})"
    )
    assert len(plain.snapshot().skipped) == 101
    assert len(plain.download("count")) <= 5


def test_a_limit_that_is_in_the_way_is_named(unisolated):
    tiny = BriqExecutor(backend=unisolated(), limits=Limits(snapshot_bytes=10))
    with tiny, pytest.raises(ValueError, match=r"limit of 10 bytes \(snapshot_bytes"):
        tiny.snapshot()
    require_isolation("bubblewrap")
    with BriqExecutor(
        backend=LocalBackend(isolation="bubblewrap", disk_mb=20), limits=Limits(snapshot_bytes=16 * 2**20)
    ) as executor:
        executor(
            "open('big', 'wb').write(bytes(12 * 2**20)); open(__import__('os').path.expanduser('~/more'), 'wb').truncate(2**23)"
        )
        saved = executor.snapshot()
        assert list(saved.skipped) == ["~/more"] == list(executor.restore(saved))
        executor("open('big', 'r+b').write(b'x')")
        with pytest.raises(ValueError, match=r"nothing has changed.*disk is full.*disk_mb"):
            executor.restore(saved)


def test_packages_come_back_in_their_version_or_are_named(unisolated, tmp_path):
    make_wheel(tmp_path, "aaa", "aaa")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    with BriqExecutor(["aaa"], backend=local_backend(install_network=True, env=index)) as executor:
        executor("import aaa")
        saved = executor.snapshot()
    make_wheel(tmp_path, "aaa", "aaa", version="2.0")
    version = "import importlib.metadata; importlib.metadata.version('aaa')"
    with BriqExecutor(backend=local_backend(install_network=True, env=index)) as executor:
        assert (executor.restore(saved), executor(version).output) == ({}, "'1.0'")
        assert executor.installed_packages == ["aaa"]
    with BriqExecutor(["aaa"], backend=unisolated(env=index)) as executor:
        assert executor.restore(saved) == {"aaa": "it was version 1.0 of this package, and here is 2.0"}


def test_what_uv_has_installed_for_another_package_is_not_pinned(target, pair):
    target(
        "import pathlib, sysconfig\nfor name, needs in (('asked_for', 'Requires-Dist: Helper.Lib>=1'), ('helper_lib', '')):\n"
        "    info = pathlib.Path(sysconfig.get_path('purelib'), f'{name}-1.0.dist-info'); info.mkdir()\n"
        "    for file, text in dict(METADATA=f'Name: {name}\\nVersion: 1.0\\n{needs}', INSTALLER='uv', REQUESTED='').items(): (info / file).write_text(text)"
    )
    assert b'"additions":["asked_for==1.0"]' in target.snapshot().data
    target("import shutil\nfor info in info.parent.glob('*-1.0.dist-info'): shutil.rmtree(info)")
