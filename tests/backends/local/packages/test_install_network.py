"""`install_network=True` as a user meets it, with real pip and an index on loopback."""

import base64
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest
import trustme
from smolagents import tool

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, CodeError, KernelDied, Limits, LocalBackend, SetupError
from support.fake_briq import COVERAGE
from support.helpers import PATIENCE, require_isolation, start_script, until, wait_until
from support.web import Handler, Site
from support.wheels import Index, make_project, make_wheel

pytestmark = pytest.mark.usefixtures("index")

EACH_ISOLATION = pytest.mark.parametrize("isolation", ["bubblewrap", "landlock"])


def backend(isolation="auto", **options):
    require_isolation(isolation)
    return LocalBackend(install_network=True, isolation=isolation, **options)


def downloads(index):
    return [path.rpartition("/")[2] for path, _ in index.requests if path.endswith(".whl")]


def installers(cache):
    return [each for each in psutil.process_iter(["cmdline"]) if str(cache) in " ".join(each.info["cmdline"] or ())]


@pytest.fixture
def stalled_index(monkeypatch, index):
    """An index that never answers."""
    released = threading.Event()
    with Site(None, handler=type("Stalled", (Handler,), {"do_GET": lambda self: released.wait(PATIENCE)})) as site:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{site.port}")
        yield site
        released.set()


@EACH_ISOLATION
def test_packages_are_installed_once_while_the_code_stays_offline(index, cache, isolation):
    index.add("helper", files={"helper.pth": "import sys; sys.hooked = True"})
    entry_points = {"INFO/entry_points.txt": "[console_scripts]\nacme = acme:main"}
    index.add("acme", source="def main(): print('ran')", metadata="Requires-Dist: helper", files=entry_points)
    with BriqExecutor(["acme", "helper>=1"], backend=backend(isolation)) as executor:
        executor("import acme, os, socket, sys")
        with pytest.raises(CodeError, match=r"ConnectionRefusedError|PermissionError"):
            executor(f"socket.create_connection(('127.0.0.1', {index.port}), 5)")
        for attack in ("open(acme.__file__, 'a')", "os.unlink(acme.__file__)", "os.chmod(acme.__file__, 0)", "os.link(acme.__file__, 'x')", "open(acme.__file__ + 'c', 'x')"):  # fmt: skip
            with pytest.raises(CodeError, match=r"OSError|PermissionError"):
                executor(attack)
        with pytest.raises(CodeError, match=r"FileNotFoundError|PermissionError"):
            executor(f"os.listdir({str(cache / 'entries')!r})")
        assert "PIP_INDEX_URL" not in executor("dict(os.environ)").output
    assert len(downloads(index)) == 2
    index.requests.clear()
    with BriqExecutor(["helper>=1", "acme"], backend=backend(isolation)) as executor:
        assert executor("import os, sys; os.popen('acme').read(), sys.hooked").output == r"('ran\n', True)"
        assert executor.installed_packages == ["helper>=1", "acme"]
    assert not index.requests and not list((cache / "temporary").iterdir())


@EACH_ISOLATION
def test_a_build_has_the_index_and_none_of_the_codes_files_or_secrets(index, tmp_path, monkeypatch, isolation):
    index.add("acme")
    monkeypatch.setenv("HOST_ONLY", "hunter2")
    (tmp_path / "private").write_text("hunter2")
    with BriqExecutor(backend=backend(isolation, env={"A": "hunter2"}, secret_env={"B": "hunter2"})) as executor:
        executor.upload(b"hunter2", "data")
        paths = [executor("import os; final_answer(os.path.abspath('data'))").output, str(tmp_path / "private"), ".env"]  # fmt: skip
        build = f"source = 'SEEN = %r' % [dict(os.environ), os.popen('cat {' '.join(paths)} data').read()]"
        project = make_project(tmp_path / "project", build, "Requires-Dist: acme")
        (project / ".env").write_text("hunter2")
        (project / "data").write_text("its own")
        before = sorted(project.rglob("*"))
        assert executor.install_packages([project]) == [str(project)]
        variables, text = executor("import acme, mine; final_answer(mine.SEEN)").output
    assert variables["PIP_INDEX_URL"] == index.url and "hunter2" not in str(variables)
    assert text == "its own" and sorted(project.rglob("*")) == before


def test_a_running_sandbox_gains_packages_and_keeps_them(index):
    @tool
    def version() -> str:
        """Say which version is installed."""
        import toolkit

        return toolkit.VERSION

    extras = {
        "toolkit-3.0.data/scripts/greet": "#!python\nimport toolkit; print('hello')",
        "toolkit-3.0.data/data/share/toolkit/table.txt": "rows",
        "toolkit.pth": "toolkit_parts",
        "toolkit_parts/part.py": "",
    }
    index.add("toolkit", "3.0", files=extras)
    index.add("acme", "1.0")
    index.add("acme", "2.0")
    index.add("app", metadata="Requires-Dist: acme<2")
    with BriqExecutor(["acme==1.0", "app"], backend=backend(), recover=True) as executor:
        executor("try: import toolkit\nexcept ImportError: kept = 1")
        with pytest.warns(UserWarning, match="app 1.0 requires acme<2, but you have acme 2.0"):
            executor.install_packages(["acme>=2"])
        with warnings.catch_warnings(action="error"):
            executor.send_tools({"version": version})
        assert executor("import acme; acme.VERSION, version(), kept").output == "('2.0', '3.0', 1)"
        executor("import os, part, sys, sysconfig")
        assert executor("open(sys.prefix + '/share/toolkit/table.txt').read()").output == "'rows'"
        assert executor("os.popen(sysconfig.get_path('scripts') + '/greet').read().strip()").output == "'hello'"
        with pytest.raises(KernelDied):
            executor("import os; os._exit(1)")
        assert executor("import acme; acme.VERSION, version()").output == "('2.0', '3.0')"
    with BriqExecutor(["acme==1.0", "app"], backend=backend()) as executor:
        assert executor("import acme, importlib.util as u; acme.VERSION, u.find_spec('toolkit')").output == "('1.0', None)"  # fmt: skip
        with pytest.warns(UserWarning, match="app 1.0 requires acme<2"):  # It is said from the cache too.
            executor.install_packages(["acme>=2"])
    assert len(downloads(index)) == 4


def test_starts_at_the_same_time_share_one_install(index):
    def start(_):
        with BriqExecutor(["acme"], backend=backend()) as executor:
            return executor("import acme; acme.VERSION").output

    index.add("acme")
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(start, range(2))) == ["'1.0'"] * 2
    assert len(downloads(index)) == 1


def test_a_wheel_is_installed_again_only_when_it_has_changed(index, tmp_path, monkeypatch):
    def build(text):
        metadata = "Provides-Extra: more\nRequires-Dist: acme; extra == 'more'"
        return make_wheel(".", "mine", "mine", source=f"TEXT = {text!r}", metadata=metadata).name + "[more]"

    index.add("acme")
    monkeypatch.chdir(tmp_path)
    wheel = build("old")
    BriqExecutor([wheel], backend=backend("none", env=COVERAGE)).cleanup()
    index.requests.clear()
    with BriqExecutor([wheel], backend=backend("none", env=COVERAGE)) as executor:
        assert not index.requests
        executor.install_packages([build("new")])
        assert executor("import acme, mine; mine.TEXT").output == "'new'"


def test_a_path_that_the_host_lacks_is_one_in_the_sandbox(tmp_path):
    with BriqExecutor(backend=backend()) as executor:
        wheel = make_wheel(tmp_path, "mine", "mine")
        executor.upload(wheel, f"uploaded/{wheel.name}")
        executor.install_packages([f"uploaded/{wheel.name}"])
        assert executor("import mine; mine.VERSION").output == "'1.0'"


def test_a_failure_is_explained_and_not_cached(index, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:hunter2@"))
    (tmp_path / "large.whl").write_bytes(bytes(2000))
    with BriqExecutor(backend=backend(), limits=Limits(transfer_bytes=1000)) as executor:
        for spec, words in [
            ("acme", "No matching distribution found for acme"),
            (tmp_path / "large.whl", "over the limit of 1,000 bytes.*transfer_bytes"),
            (tmp_path, "not a project: it has no pyproject.toml"),
        ]:
            with pytest.raises(SetupError, match=words) as caught:
                executor.install_packages([spec])
            assert "hunter2" not in str(caught.value) and "install_network" not in str(caught.value)
        index.add("acme")
        executor.install_packages(["acme"])
        assert executor("import acme; acme.VERSION").output == "'1.0'"
    assert index.requests[-1][1]["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()


def test_a_build_cannot_bring_a_folder_of_the_hosts_into_the_sandbox(tmp_path, cache):
    # The installer's environment becomes its result, and this build puts a link in its place.
    swap = (
        "import sys; os.rename(sys.prefix, sys.prefix + '2'); os.symlink(sys.prefix + '2', sys.prefix); source = ''"
    )
    with pytest.raises(SetupError, match="tampered"):
        BriqExecutor([make_project(tmp_path / "project", swap)], backend=backend())
    assert not [path for path in (cache / "entries").iterdir() if path.is_symlink()]


def test_the_code_cannot_steer_what_is_copied_from_a_workdir(tmp_path):
    (work := tmp_path / "project/work").mkdir(parents=True)
    wheel, private = make_wheel(work, "mine", "mine"), make_wheel(tmp_path, "private", "private")
    with BriqExecutor([wheel], backend=backend(workdir=work)) as executor:
        executor(f"import mine, os; os.symlink({str(tmp_path)!r}, 'dist')")
        for source in (wheel, work, work.parent):
            with pytest.raises(SetupError, match="shares files with the workdir"):
                executor.install_packages([source])
    with pytest.raises(SetupError, match="reached by a link in the workdir"):
        BriqExecutor([work / "dist" / private.name], backend=backend(workdir=work))


def test_nothing_that_the_code_has_written_is_installed_with_the_network(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(work))
    with BriqExecutor(backend=backend(workdir=work)) as executor:  # Its start has no packages to ask for.
        wheel = make_wheel(tmp_path, "mine", "mine")
        executor(f"open({wheel.name!r}, 'wb').write({wheel.read_bytes()!r})")
        for spec in (work / wheel.name, "mine"):
            with pytest.raises(SetupError, match="shares files with the workdir"):
                executor.install_packages([spec])


@EACH_ISOLATION
def test_a_project_that_is_the_workdir_follows_the_codes_edits(tmp_path, monkeypatch, isolation):
    files = {
        "src/shop/__init__.py": "",
        "src/shop/prices.py": "TEA = 1",
        "src/shop/old.py": "",
        "tests/__init__.py": "",
    }
    build = "Path('src/shop/_built.py').write_text('MADE = True'); source = ''"
    work = make_project(tmp_path / "copy", build, files=files)
    monkeypatch.chdir(tmp_path)
    with BriqExecutor(["./copy"], backend=backend(isolation, workdir="copy")) as executor:
        executor("import os; os.remove('src/shop/old.py'); open('src/shop/new.py', 'w').write('TEA = 25')")
        executor("open('src/shop/prices.py', 'w').write('from .new import TEA')")
        test = "import importlib.util as u, shop._built, shop.prices as p; print(p.TEA, u.find_spec('shop.old'))"
        assert executor(f"import subprocess as s; s.check_output(['python', '-c', {test!r}], cwd='tests')").output == r"b'25 None\n'"  # fmt: skip
        assert executor("import shop; final_answer(shop.__file__)").output == str(work / "src/shop/__init__.py")


def test_pip_gets_its_logins_certificates_and_nested_constraints(tmp_path, monkeypatch):
    authority, served = trustme.CA(), tmp_path / "served"
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with Index(served, authority.issue_cert("127.0.0.1", "localhost")) as site:
        wheel = site.add("direct").relative_to(served)
        site.add("acme", "1.0")
        site.add("acme", "2.0")
        (tmp_path / "pins.txt").write_text("-c more.txt")
        (tmp_path / "more.txt").write_text("acme<2")
        (tmp_path / "netrc").write_text("machine localhost login url password 1\ndefault login any password 2")
        monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
        monkeypatch.setenv("PIP_INDEX_URL", site.url.replace("http", "https"))
        for name, file in {
            "CURL_CA_BUNDLE": "authority.pem",
            "PIP_CONSTRAINT": "pins.txt",
            "NETRC": "netrc",
        }.items():
            monkeypatch.setenv(name, str(tmp_path / file))
        with BriqExecutor(
            ["acme", f"direct @ https://localhost:{site.port}/{wheel}"], backend=backend()
        ) as executor:
            assert executor("import acme, direct; acme.VERSION").output == "'1.0'"
    logins = {
        ("direct" in path, base64.b64decode(headers["Authorization"].split()[1])) for path, headers in site.requests
    }
    assert logins == {(True, b"url:1"), (False, b"any:2")}


def test_an_install_has_a_deadline(stalled_index, cache):
    with BriqExecutor(backend=backend(), limits=Limits(install_timeout=0.5)) as executor:
        with pytest.raises(SetupError, match=r"did not finish in 0.5 s.*install_timeout"):
            executor.install_packages(["acme"])
        assert executor("1").output == "1" and not installers(cache)


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "isolation"), [("asyncio", "bubblewrap"), ("trio", "landlock")])
async def test_a_cancelled_start_leaves_no_installer(stalled_index, cache, anyio_backend, isolation):
    executor = AsyncBriqExecutor(["acme"], backend=backend(isolation))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(executor.start)
        await until(lambda: stalled_index.connections)
        assert installers(cache)
        tasks.cancel_scope.cancel()
    await executor.aclose()
    assert not installers(cache) and not list((cache / "temporary").iterdir())


@EACH_ISOLATION
def test_a_killed_host_leaves_no_installer_and_no_lock(stalled_index, cache, isolation):
    backend(isolation)
    script = f"from smolagents_briq import *; BriqExecutor(['acme'], backend=LocalBackend(install_network=True, isolation={isolation!r}))"
    with start_script(script) as host:
        try:
            wait_until(lambda: stalled_index.connections)
            with pytest.raises(SetupError, match="Another executor was still installing"):
                BriqExecutor(["acme"], backend=backend(isolation), limits=Limits(install_timeout=0.1))
        finally:
            host.kill()
    wait_until(lambda: not installers(cache))
    with pytest.raises(SetupError, match="did not finish"):
        BriqExecutor(["acme"], backend=backend(isolation), limits=Limits(install_timeout=0.1))


def test_a_cache_that_cannot_be_made_is_explained(cache):
    cache.parent.write_text("This is a file.")
    with pytest.raises(SetupError, match="XDG_CACHE_HOME"):
        BriqExecutor(backend=backend())
