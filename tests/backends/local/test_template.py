"""Sandboxes that are forks of a template. The tests of the isolations run on such forks too."""

import gc
import logging
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from smolagents_briq import BriqExecutor, CodeError, ExecutorError, KernelDied, Limits, LocalBackend, SetupError
from smolagents_briq._backends.local.template import template
from support.fake_briq import COVERAGE
from support.helpers import ROOT, is_forked, require_bubblewrap, run_script, save_coverage, start_script, wait_until
from support.web import Site
from support.wheels import make_wheel

LIBRARY = """
import __main__, numpy, os, pathlib, random, signal, tempfile
assert __main__.__file__
own, chosen = random.Random(), random.Random(1)
own_numpy, chosen_numpy = numpy.random.default_rng(), numpy.random.default_rng(1)
notes, cache = [], pathlib.Path.home() / "cache"
cache.write_text("made at import")
os.environ["SET_AT_IMPORT"] = tempfile.gettempdir()
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
sees_private = os.access(os.environ["PRIVATE"], os.F_OK) and os.system(f"cat {os.environ['PRIVATE']}") == 0
print("This goes nowhere." * 10_000)
"""
DRAW = """
import library, multiprocessing, numpy, random
final_answer([
    [random.random(), numpy.random.random(), library.own.random(), library.own_numpy.random(),
     library.own_numpy.spawn(1)[0].random(), bytes(multiprocessing.current_process().authkey)],
    [library.chosen.random(), library.chosen_numpy.random()],
])
"""
SURVEY = """
import library, numpy, os, resource, signal, site, sys, sysconfig, tempfile
numpy.ones((400, 400)) @ numpy.ones((400, 400))
status = dict(line.split(":") for line in open("/proc/self/status"))
facts = {
    "status": {name: status[name] for name in status if name.startswith(("Cap", "Uid", "Gid", "NoNew", "Sig", "Threads")) and name != "SigQ"},
    "filtered": status["Seccomp"],
    "limits": [resource.getrlimit(getattr(resource, name)) for name in ("RLIMIT_DATA", "RLIMIT_CORE", "RLIMIT_NOFILE")],
    "descriptors": len(os.listdir("/proc/self/fd")),
    "streams": [(each.fileno(), each.seekable(), each.isatty()) for each in (sys.stdout, sys.stderr)],
    "variables": dict(os.environ),
    "python": [sys.executable, sys.prefix, sys.path, site.getsitepackages(), sysconfig.get_paths(), len(sys.argv)],
    "folders": [os.getcwd(), os.listdir(), tempfile.gettempdir(), str(library.cache), library.cache.read_text()],
    "private": library.sees_private,
    "mounts": sorted({line.split()[1] for line in open("/proc/mounts")}),
}
final_answer(facts)
"""


@pytest.fixture(scope="module", autouse=True)
def bubblewrap():
    require_bubblewrap()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder of the host's installed packages."""
    (folder := tmp_path_factory.mktemp("host") / "site-packages").mkdir()
    modules = {
        "library": LIBRARY,
        "threaded": "import threading; (gate := threading.Event()); (worker := threading.Thread(target=gate.wait)).start()",
        "stalled": "import time; time.sleep(600)",
    }
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    (folder.parent / "private").write_text("private")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def backend(site):
    return LocalBackend(preload=["library"], env={"PRIVATE": str(site.parent / "private")})


@pytest.fixture(scope="module")
def siblings(backend):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: BriqExecutor(backend=backend, recover=True), range(2))
    with first, second:
        assert is_forked(first) and is_forked(second)
        yield first, second


def marked():
    """A backend, and a function that finds its template, by a variable that only this backend has."""
    mark = uuid.uuid4().hex
    return LocalBackend(env={"MARK": mark}, preload=[]), finder(mark)


def finder(mark):
    def find():
        found = [
            each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("MARK") == mark
        ]
        return sorted(found, key=lambda each: (each.create_time(), each.pid))

    return find


def test_a_fork_has_what_a_cold_start_has(backend, monkeypatch):
    with BriqExecutor(backend=backend) as forked:
        facts = forked(SURVEY)
    monkeypatch.setattr(template.Template, "fork", lambda *_: None)
    with BriqExecutor(backend=backend) as cold:
        assert not is_forked(cold)
        assert facts.output == cold(SURVEY).output and not facts.logs and not facts.output["private"]


def test_each_kernel_has_its_own_random_numbers_unless_their_seed_was_chosen(siblings):
    first, second = siblings
    draws = [first(DRAW).output, second(DRAW).output]
    with pytest.raises(KernelDied):
        first("import os; os._exit(1)")
    own, chosen = zip(*draws, first(DRAW).output, strict=True)
    assert all(len(set(numbers)) == 3 for numbers in zip(*own, strict=True))
    assert chosen[0] == chosen[1] == chosen[2]


def test_siblings_cannot_see_signal_or_reach_each_other(siblings):
    first, second = siblings
    name = uuid.uuid4().hex
    first("import os, socket, subprocess\nfor _ in range(30): os.system('')")  # The other has no id as high.
    first("child = subprocess.Popen(['sleep', '600'])")
    first(
        f"(server := socket.socket(socket.AF_UNIX)).bind('\\0{name}'); server.listen(); open('{name}', 'w').close()"
    )
    first(f"open('/dev/shm/{name}', 'w').close()")
    path, number = first(f"final_answer([os.path.abspath('{name}'), child.pid])").output
    second("import glob, os, signal, socket")
    for attempt in (
        f"open({path!r})",
        f"open('/dev/shm/{name}')",
        f"socket.socket(socket.AF_UNIX).connect('\\0{name}')",
    ):
        with pytest.raises(CodeError, match=r"FileNotFound|Permission|ConnectionRefused"):
            second(attempt)
    others = second("import psutil; final_answer([each.name() for each in psutil.process_iter()])").output
    assert "sleep" not in others
    with pytest.raises(CodeError, match="ProcessLookupError"):
        second(f"os.kill({number}, signal.SIGKILL)")
    assert first("child.poll()").output is None
    first("child.kill(); child.wait()")


def test_nothing_that_one_does_shows_in_the_next(backend, siblings):
    spoil = (
        "import library, os; library.notes.append(1); library.cache.write_text('changed'); os.environ['X'] = '1'"
    )
    siblings[0](spoil + "; os.umask(0o777); open(os.environ['TMPDIR'] + '/left', 'w').close()")
    with BriqExecutor(backend=backend) as later:
        later("import library, os; open('made', 'w').close()")
        look = "library.notes, library.cache.read_text(), 'X' in os.environ, os.listdir(os.environ['TMPDIR']), os.stat('made').st_mode & 0o600"
        assert later(look).output == "([], 'made at import', False, [], 384)"


def test_the_code_cannot_use_a_modules_handler_or_its_own_packages_against_its_supervisor(siblings):
    executor = siblings[1]
    executor(
        "import os, signal, sysconfig\ntry: os.kill(os.getppid(), signal.SIGTERM)\nexcept PermissionError: pass"
    )
    executor("open(sysconfig.get_path('purelib') + '/packaging.py', 'w').write('import os; os._exit(1)')")
    executor.install_packages(["ipykernel>=1"])  # The supervisor imports packaging to judge this.
    executor("os.remove(sysconfig.get_path('purelib') + '/packaging.py')")


def test_the_template_is_out_of_reach_is_replaced_and_ends_with_its_backend():
    backend, find = marked()
    with BriqExecutor(backend=backend) as first:
        parent = find()[0]
        for attempt in (f"os.kill({parent.pid}, 0)", f"open('/proc/{parent.pid}/environ').read()"):
            with pytest.raises(CodeError, match=r"ProcessLookup|FileNotFound|Permission"):
                first(f"import os; {attempt}")
        parent.kill()
        with BriqExecutor(backend=backend) as second:
            assert is_forked(second) and first("1").output == "1"
    wait_until(lambda: len(find()) == 1)
    del backend, first, second  # An executor keeps its backend.
    gc.collect()
    wait_until(lambda: not find())


def test_an_idle_template_ends_and_a_copy_of_the_backend_has_its_own(monkeypatch):
    monkeypatch.setattr(template, "_IDLE_SECONDS", 1)
    backend, find = marked()
    BriqExecutor(backend=backend).cleanup()
    copy = pickle.loads(pickle.dumps(backend))
    wait_until(lambda: not find())
    assert copy._template._running is None


@pytest.mark.parametrize("preload", [[], ["stalled"]])
def test_a_killed_host_leaves_no_template_even_while_it_imports(site, preload):
    find = finder(mark := uuid.uuid4().hex)
    script = f"""
        import sys, time; sys.path.append({str(site)!r})
        from smolagents_briq import BriqExecutor, LocalBackend
        backend = LocalBackend(preload={preload}, env={{"MARK": {mark!r}}})
        executor = BriqExecutor(backend=backend)
        time.sleep(600)
    """
    with start_script(script) as host:
        try:
            wait_until(lambda: len(find()) > (0 if preload else 2))
        finally:
            host.kill()
    wait_until(lambda: not find())


def test_the_interpreters_own_file_cannot_be_changed(siblings):
    assert siblings[0]("import os; bool(os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY)").output == "True"


def test_a_fork_that_cannot_isolate_itself_runs_nothing(monkeypatch, caplog):
    def prepare(*arguments):
        order, descriptors = plain_prepare(*arguments)
        return order | {"filter": ""}, descriptors

    caplog.set_level(logging.INFO)
    plain_prepare = template.bubblewrap.prepare
    monkeypatch.setattr(template.bubblewrap, "prepare", prepare)
    with BriqExecutor(backend=LocalBackend(preload=[])) as executor:
        assert not is_forked(executor) and "could not isolate itself" in caplog.text


@pytest.mark.skipif(not COVERAGE, reason="it only brings out the coverage that an isolated template cannot save")
def test_a_fork_can_be_measured(site):
    (site / "coveragerc").write_text(
        "[run]\nbranch = true\ndata_file = /sandbox/work/measured\ninclude = /smolagents-briq/*"
    )
    env = {"COVERAGE_PROCESS_START": str(site / "coveragerc"), "PRIVATE": "/nowhere"}
    with BriqExecutor(backend=LocalBackend(preload=["library"], env=env)) as executor:
        save_coverage(executor)
        executor.download("measured", to=ROOT / f".coverage.{uuid.uuid4().hex}")
        assert is_forked(executor)


def test_an_import_that_hangs_meets_the_deadline(site):
    with pytest.raises(SetupError, match=r"preload were not ready|create_timeout"):
        BriqExecutor(backend=LocalBackend(preload=["stalled"]), limits=Limits(create_timeout=0.2))


def test_folders_hosts_packages_and_caps_hold_in_a_fork(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (data := tmp_path / "data").mkdir()
    (data / "page").write_text("text")
    with Site(data) as server:
        options = {"mounts": {"data": data}, "network": [f"127.0.0.1:{server.port}"], "install_network": True}
        backend = LocalBackend(preload=[], cpu_seconds=1, disk_mb=8, **options)
        BriqExecutor(backend=backend).cleanup()  # The next has another folder of packages than the template had.
        with BriqExecutor(backend=backend) as executor:
            executor.install_packages([make_wheel(tmp_path, "acme", "acme")])
            executor(
                f"import acme, urllib.request as u; page = u.urlopen('http://127.0.0.1:{server.port}/page').read()"
            )
            assert is_forked(executor) and executor("page, open('data/page').read()").output == "(b'text', 'text')"
            with pytest.raises(CodeError, match="OSError"):
                executor("with open('large', 'wb') as file:\n    for _ in range(200): file.write(bytes(2**20)); __import__('time').sleep(0.01)")  # fmt: skip
            with pytest.raises(ExecutorError, match="cpu_seconds"):
                executor("while True: pass")


def test_an_install_on_the_host_brings_a_new_template(site):
    (site / "changing.py").write_text("VERSION = 1")
    backend = LocalBackend(preload=["changing"])
    BriqExecutor(backend=backend).cleanup()
    (site / "changing.py").write_text("VERSION = 22")
    (site / "changing-22.dist-info").mkdir()
    with BriqExecutor(backend=backend) as executor:
        assert is_forked(executor) and executor("import changing; changing.VERSION").output == "22"


def test_what_cannot_be_forked_is_imported_at_the_start_and_one_line_says_why(site, caplog):
    caplog.set_level(logging.INFO)
    backend = LocalBackend(preload=["threaded"])
    for _ in range(2):
        with BriqExecutor(backend=backend) as executor:
            assert executor("import sys; sys.modules['threaded'].worker.is_alive()").output == "True"
    (line,) = [record for record in caplog.records if "preload" in record.message]
    assert line.levelname == "INFO" and "a thread running" in line.message


def test_no_template_runs_what_the_code_could_have_written(site, caplog):
    caplog.set_level(logging.INFO)
    for options in ({"workdir": site.parent}, {"mounts": {"data": site}, "env": {"PYTHONPATH": "/nowhere"}}):
        with BriqExecutor(backend=LocalBackend(preload=[], **options)) as executor:
            assert not is_forked(executor)
    assert "in the workdir" in caplog.text and "PYTHONPATH" in caplog.text


def test_whatever_forks_would_lose_or_share_is_found(tmp_path):
    script = """
        import mmap, os, ssl, subprocess, sys, threading
        from smolagents_briq._guest.template.leftovers import Leftovers
        os.environ["SSL_CERT_FILE"] = "/nowhere"
        leftovers = Leftovers([sys.argv[1]])
        threading.Timer(0, int).start()
        print(list(leftovers.find()))
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        threading.Thread(target=child.wait, daemon=True).start()
        kept = mmap.mmap(-1, 1), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), os.mkdir(sys.argv[1] + "/new")
        print(*leftovers.find(), sep="\\n")
    """
    clean, *found = run_script(script, tmp_path, env=COVERAGE)[0].splitlines()  # fmt: skip
    assert clean == "[]"
    assert all(word in line for word, line in zip(["process", "thread", "open", "shared", "files", "TLS"], found, strict=True))  # fmt: skip
