"""mounts and workdir."""

import fcntl
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from smolagents_briq import BriqExecutor, CodeError, ExecutorUnusable, KernelDied, LocalBackend, SetupError
from support.fake_briq import COVERAGE
from support.helpers import local_backend, start_script, wait_until
from support.repositories import git, repository

EVEN_WITH_NONE = pytest.mark.parametrize("isolation", ["bubblewrap", "landlock", "none"], indirect=True)


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "the data"
    (folder / "more").mkdir(parents=True)
    (folder / "more/table.csv").write_text("a,b")
    return folder


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "the repo"
    (folder / "state").mkdir(parents=True)
    (folder / "state/kept").write_text("mine")
    (folder / "users-link").symlink_to(tmp_path / "the data")
    return folder


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("has_workdir", [False, True])
def test_a_mount_is_read_in_place_and_cannot_be_changed(isolation, has_workdir, data, repo):
    with (data / "large").open("wb") as file:  # It is sparse, and far larger than the sandbox's own folder.
        file.seek(5 * 2**30)
        file.write(b"end")
    (data / "link-out").symlink_to(data.parent / "secret")
    (data.parent / "secret").write_text("secret")
    table = data / "more/table.csv"
    before = table.stat().st_ctime_ns, names(data)
    backend = LocalBackend(isolation=isolation, mounts={"data": data}, workdir=repo if has_workdir else None)
    with BriqExecutor(backend=backend) as executor:
        assert executor("import os; file = open('data/large'); file.seek(5 * 2**30); file.read()").output == "'end'"
        for attempt in (
            "open('data/link-out')",
            "open('data/new', 'x')",
            "open('data/more/table.csv', 'a')",
            "os.remove('data/more/table.csv')",
            "os.link('data/more/table.csv', 'taken')",
            "os.chmod('data/more/table.csv', 0o777)",
            "os.chmod(open('data/more/table.csv').fileno(), 0o777)",
            "os.utime('data/more/table.csv')",
            "import fcntl; file = open('data/more/table.csv'); fcntl.ioctl(file, 0x40086602, bytes([64, 0, 8, 0] * 2))",
        ):
            with pytest.raises(CodeError, match=r"\[Errno"):
                executor(attempt)
    assert (table.stat().st_ctime_ns, names(data)) == before


@EVEN_WITH_NONE
def test_transfers_read_a_mount_and_never_write_to_it(isolation, data, tmp_path):
    env = COVERAGE if isolation == "none" else {}
    with BriqExecutor(backend=LocalBackend(isolation=isolation, env=env, mounts={"data": data})) as executor:
        executor.upload(b"", "own")
        assert executor.list_files() == ["data", "own"]
        assert executor.list_files("data") == ["more"]
        assert executor.list_files("data", recursive=True) == ["more/table.csv"]
        assert executor.list_files(recursive=True) == ["data/more/table.csv", "own"]
        assert executor.download("data/more/table.csv") == b"a,b"
        for source, path in ((b"", "data/new"), (b"", "data"), (data, "data")):
            with pytest.raises(ValueError, match="read-only"):
                executor.upload(source, path)
        executor.download(".", to=tmp_path / "copy")
    assert names(tmp_path / "copy") == ["own"] and names(data) == ["more", "more/table.csv"]


@EVEN_WITH_NONE
def test_a_workdir_is_worked_in_and_kept(isolation, repo, data, monkeypatch):
    monkeypatch.chdir(repo.parent)
    backend = LocalBackend(isolation=isolation, workdir="the repo", mounts={"data": "the data"})
    monkeypatch.chdir("/")
    with BriqExecutor(backend=backend, recover=True) as executor:
        executor("import os; open('new', 'w').write(open('state/kept').read()); os.chmod('new', 0o700)")
        executor.upload(b"sent", "uploaded")
        with pytest.raises(KernelDied):
            executor("assert os.path.exists(__file__); os._exit(1)")
        assert executor.list_files() == ["data", "new", "state", "uploaded", "users-link"]
        assert executor("print(open('data/more/table.csv').read(), open('uploaded').read())").logs.endswith(
            "a,b sent\n"
        )
    assert names(repo) == ["new", "state", "state/kept", "uploaded", "users-link"]
    assert (repo / "new").read_text() == "mine" and os.access(repo / "new", os.X_OK)


def test_closing_during_an_action_leaves_no_script_in_the_workdir(isolation, repo):
    before = names(repo)
    with BriqExecutor(backend=LocalBackend(isolation=isolation, workdir=repo)) as executor:
        executor.on_output = lambda text: executor.cleanup()
        with pytest.raises(ExecutorUnusable):
            executor("import time; print(open(__file__).read()); time.sleep(600)")
    assert names(repo) == before


@pytest.mark.parametrize(
    ("isolation", "victim"),
    [("bubblewrap", "host"), ("landlock", "host"), ("none", "host"), ("bubblewrap", "supervisor")],
    indirect=["isolation"],
)
def test_a_kill_leaves_the_workdir_as_it_was(isolation, victim, repo, data):
    before = names(repo), (repo / "state").stat().st_mode
    script = """
        import sys
        from smolagents_briq import BriqExecutor, LocalBackend
        backend = LocalBackend(isolation=sys.argv[1], workdir=sys.argv[2], mounts={"data": sys.argv[3]})
        with BriqExecutor(backend=backend) as executor:
            executor("import os, shutil; home = os.environ['HOME']; shutil.rmtree(home); os.symlink(os.getcwd(), home)")
            print("started", flush=True)
            sys.stdin.read()
    """
    with start_script(script, isolation, repo, data, stdin=subprocess.PIPE) as host:
        assert host.stdout.readline() == "started\n"
        family = psutil.Process(host.pid).children(recursive=True)
        supervisor = [each for each in family if "stream" in each.cmdline()][-1]
        (host if victim == "host" else supervisor).kill()
        host.stdin.close()
        host.wait()
    wait_until(lambda: not any(each.status() != "zombie" for each in psutil.wait_procs(family, 0.1)[1]))
    assert (names(repo), (repo / "state").stat().st_mode) == before


def test_sandboxes_share_a_workdir_and_its_mounts(repo, data):
    backend = local_backend(workdir=repo, mounts={"data": data})
    with BriqExecutor(backend=backend) as staying:
        BriqExecutor(backend=backend).cleanup()
        assert staying.download("data/more/table.csv") == b"a,b"
        assert staying("open('data/more/table.csv').read()").output == "'a,b'"
    assert "data" not in names(repo)


def test_a_link_that_the_code_leaves_does_not_redirect_a_later_mount(isolation, repo, data, tmp_path):
    (tmp_path / "private").mkdir()
    backend = LocalBackend(isolation=isolation, workdir=repo, mounts={"data": data})
    with BriqExecutor(backend=backend) as executor:
        executor(f"import os; os.remove('data'); os.symlink({str(tmp_path / 'private')!r}, 'data')")
    with pytest.raises(SetupError, match="already has something named 'data'"):
        BriqExecutor(backend=backend)
    assert names(tmp_path / "private") == [] and (repo / "data").is_symlink()


def test_a_folder_that_has_become_a_link_is_refused(data, tmp_path):
    backend = local_backend(mounts={"data": data})
    data.rename(tmp_path / "moved")
    data.symlink_to(tmp_path)
    with pytest.raises(SetupError, match="replaced by a link"):
        BriqExecutor(backend=backend)


def test_a_mount_cannot_be_reached_through_the_workdir(repo, data, tmp_path):
    (tmp_path / "roundabout").symlink_to("the repo/users-link")
    for path in (repo, repo / "state", repo / "users-link", tmp_path / "roundabout/more"):
        with pytest.raises(ValueError, match="reached through the workdir"):
            LocalBackend(workdir=repo, mounts={"data": path})
    assert str(data) in repr(LocalBackend(workdir=repo, mounts={"data": repo / "../the data"}))


def test_a_workdir_cannot_hold_the_cache_of_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(SetupError, match=r"workdir.*XDG_CACHE_HOME"):
        BriqExecutor(backend=local_backend(workdir=tmp_path, install_network=True))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"mounts": ["."]}, TypeError, "map names to folders"),
        ({"mounts": {1: "."}}, TypeError, "name must be a str"),
        ({"mounts": {"a/b": "."}}, ValueError, "no '/'"),
        ({"mounts": {"..": "."}}, ValueError, "no '/'"),
        ({"mounts": {"a": sys.executable}}, ValueError, "must be a folder that exists"),
        ({"mounts": {"a": "/"}}, ValueError, "whole machine"),
        ({"workdir": b"."}, TypeError, "a str or a Path"),
        ({"workdir": ""}, ValueError, "must be a folder that exists"),
        ({"total_memory_mb": 0}, ValueError, "total_memory_mb"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        LocalBackend(**arguments)


def test_a_process_that_keeps_changing_its_number_does_not_outlive_the_executor(isolation, repo):
    runner = """
        import fcntl, os, time
        lock, deadline = open('state/kept'), time.monotonic() + 20
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(flush=True)
        for _ in range(20_000):
            if time.monotonic() > deadline or os.fork():
                os._exit(0)
            os.setsid()
    """
    with BriqExecutor(backend=LocalBackend(isolation=isolation, workdir=repo)) as executor:
        executor.send_variables({"runner": textwrap.dedent(runner)})
        executor("import subprocess; subprocess.Popen(['python', '-S', '-c', runner], stdout=-1).stdout.readline()")
    with (repo / "state/kept").open() as file:
        # This raises if any process of that line still has the lock.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_start_says_why_git_will_not_work_in_a_worktree(tmp_path):
    git(repository(tmp_path / "main", {"f": ""}), "worktree", "add", "-q", "../tree")
    backend = local_backend(workdir=tmp_path / "tree")
    with (
        pytest.warns(UserWarning, match="git will not work.*gitignore=True"),
        BriqExecutor(backend=backend) as executor,
    ):
        assert "not a git repository" in executor("!git status").logs
