"""Actions that try to leave the local sandbox, aimed only at files and a server that the test made."""

import contextlib
import gc
import json
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from smolagents_briq import BriqExecutor, CodeError, Lifecycle, LocalBackend, SetupError, TransportError, _cli
from support.helpers import ROOT, require_bubblewrap, run_as_nobody, start_script, wait_until


@pytest.fixture(scope="module")
def jail():
    require_bubblewrap()
    with BriqExecutor(backend=LocalBackend(memory_mb=400), recover=True) as executor:
        executor("import contextlib, os, signal, socket, subprocess, sys")
        yield executor


def supervisor_pid(executor):
    """The number by which the code knows its supervisor. It is found from outside, so it is no other process's."""
    namespace, session = executor(
        "import os; final_answer([os.readlink('/proc/self/ns/pid'), os.getsid(0)])"
    ).output
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if (
                "supervisor.server" in process.cmdline()[:4]
                and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
            ):
                numbers = dict(
                    line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                )
                if int(numbers["NSsid"].split()[-1]) == session:
                    return int(numbers["NSpid"].split()[-1])
    raise AssertionError("the supervisor is not among this test's processes")


def is_gone(process):
    try:
        return not process.is_running() or process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_the_callers_folder_home_and_environment_are_out_of_sight(tmp_path, monkeypatch):
    require_bubblewrap()
    project, home, source = (tmp_path / name for name in ("project", "home", "editable"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project], check=True)  # in the project's root
    (packages,) = project.glob("lib/*/site-packages")
    (packages / "editable.pth").write_text(f"{source}\n")
    secrets = [project / ".env", home / "key", source / "private.py"]
    for path in secrets:
        path.parent.mkdir(exist_ok=True)
        path.write_text("secret")
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HOST_ONLY", "secret")
    # For its kernel, this interpreter borrows the tests' packages.
    (packages / "borrowed.pth").write_text(
        f"import site; site.PREFIXES.append({sys.prefix!r}); site.addsitedir({site.getsitepackages()[0]!r})"
    )
    with BriqExecutor(backend=LocalBackend(python=project / "bin/python")) as executor:
        paths = [*map(str, secrets), str(ROOT / "pyproject.toml"), str(packages / "editable.pth")]
        assert executor(f"import os; [os.path.exists(p) for p in {paths}]").output == str([False] * 4 + [True])
        with pytest.raises(CodeError, match=r"Read-only file system|Permission denied"):
            executor(f"open({str(packages / 'new.py')!r}, 'x')")
        assert "secret" not in executor("dict(os.environ), open('/proc/self/environ').read()").output


@pytest.mark.parametrize(
    "folder",
    [sys.prefix + "/bin", site.getsitepackages()[0], os.path.dirname(os.__file__), "/", "/dev", "/etc", "/usr/lib"],
)
def test_the_systems_folders_are_mounted_read_only(jail, folder):
    assert jail(f"bool(os.statvfs({folder!r}).f_flag & os.ST_RDONLY)").output == "True"


def test_the_variables_apply_inside_the_sandbox_only(tmp_path):
    require_bubblewrap()
    # The loader of every program that has these variables writes a file, if it can reach the folder.
    variables = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded"), "LD_PRELOAD": "libm.so.6"}
    with BriqExecutor(backend=LocalBackend(env=variables, secret_env={"KEY": "hunter2"})) as executor:
        logs = executor("import subprocess; subprocess.run('echo $KEY; cat /proc/self/maps', shell=True)").logs
        assert "hunter2" in logs and "/libm." in logs
        assert not any("hunter2" in str(each.cmdline()) for each in psutil.Process().children(recursive=True))
    assert os.listdir(tmp_path) == []


def test_it_has_no_privileges(jail):
    assert jail("bool(os.statvfs('/proc/sys').f_flag & os.ST_RDONLY)").output == "True"
    status = dict(
        line.split(":\t")
        for line in jail("print(open('/proc/self/status').read())").logs.splitlines()
        if ":\t" in line
    )
    assert (int(status["CapEff"], 16), status["NoNewPrivs"]) == (0, "1")
    for kind in ("user", "pid", "ipc", "net", "mnt"):
        assert jail(f"os.readlink('/proc/self/ns/{kind}')").output != repr(os.readlink(f"/proc/self/ns/{kind}"))


def test_the_network_is_off_unless_asked_for(jail):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection(('localhost', {server.getsockname()[1]}), 5).close()"
        with pytest.raises(CodeError, match="ConnectionRefusedError"):
            jail(connect)
        with BriqExecutor(backend=LocalBackend(network=True)) as online:
            online(connect)
        server.accept()[0].close()


def test_neither_the_host_nor_the_supervisor_can_be_signalled(jail):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        with pytest.raises(CodeError, match="ProcessLookupError"):
            jail(f"os.kill({bystander.pid}, signal.SIGTERM)")
        assert bystander.poll() is None
        bystander.kill()
    supervisor = supervisor_pid(jail)
    jail(f"""for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
        with contextlib.suppress(PermissionError): os.kill({supervisor}, number)""")
    with pytest.raises(CodeError, match="PermissionError"):
        jail(f"open('/proc/{supervisor}/mem', 'rb')")
    assert supervisor_pid(jail) == supervisor


def test_memory_is_bounded(jail):
    with pytest.raises(CodeError, match="MemoryError"):
        jail("blocks = []\nfor _ in range(10): blocks.append(bytearray(50 * 2**20))")
    jail("del blocks")
    with pytest.raises(CodeError, match="not allowed to raise"):
        jail("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")


@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm"])
def test_each_writable_folder_has_a_size(jail, folder):
    fill = f"with open('{folder}/fill', 'wb', 0) as file:\n    for _ in range(500): file.write(bytes(2**20))"
    with pytest.raises(CodeError, match="No space left"):
        jail(fill)
    if folder == ".":
        with pytest.raises(ValueError, match="No space left"):
            jail.upload(bytes(2**20), "more")
        with pytest.raises(ValueError, match="No space left"):
            jail.send_variables({"more": bytes(2**20)})
    jail(f"os.remove('{folder}/fill')")


def test_processes_are_capped_for_a_user_who_is_not_root():
    script = """
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend()) as executor:
            executor('''import subprocess
        children = []
        try:
            for _ in range(400): children.append(subprocess.Popen(["sleep", "60"]))
        except BlockingIOError: pass''')
            print(executor("len(children)").output)
    """
    assert 100 < int(run_as_nobody(script)) < 256


@pytest.mark.parametrize("ending", ["kill -9", "cleanup"])
@pytest.mark.parametrize("isolation", ["bubblewrap", "none"])
def test_the_end_of_the_host_or_the_executor_leaves_nothing(isolation, ending, tmp_path):
    if isolation == "bubblewrap":
        require_bubblewrap()
    script = """
        import sys
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend(isolation=sys.argv[1])) as executor:
            executor("import os; os.system('setsid sleep 300 & mkdir -p a/b && chmod 0 a')")
            print("started", flush=True)
            sys.stdin.read()
    """
    with start_script(script, isolation, stdin=subprocess.PIPE, env={"TMPDIR": str(tmp_path)}) as host:
        assert host.stdout.readline() == "started\n"
        wait_until(lambda: "sleep" in [each.name() for each in psutil.Process(host.pid).children(recursive=True)])
        family = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(signal.SIGKILL) if ending == "kill -9" else host.stdin.close()
        host.wait()
    wait_until(lambda: all(map(is_gone, family)))
    assert os.listdir(tmp_path) == []


def test_a_sandbox_whose_supervisor_is_killed_is_gone_and_cleaned_up(unisolated):
    with BriqExecutor(backend=unisolated(), recover=True) as executor:
        folder, pid = executor(
            "import os, subprocess; final_answer([os.getcwd(), subprocess.Popen(['sleep', '300']).pid])"
        ).output
        sleeper = psutil.Process(pid)
        with pytest.raises(TransportError, match="is gone"):
            executor("os.kill(os.getppid(), 9); import time; time.sleep(60)")
    assert executor.lifecycle is Lifecycle.DESTROYED and not os.path.exists(folder)
    wait_until(lambda: is_gone(sleeper))


def test_200_cycles_leave_no_descriptor_thread_process_or_folder(tmp_path, monkeypatch):
    require_bubblewrap()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def cycle(n):
        with BriqExecutor(backend=LocalBackend(isolation="bubblewrap" if n % 20 else "none")) as executor:
            return executor.lifecycle

    def holdings():
        return set(os.listdir("/proc/self/fd")), set(threading.enumerate()), set(psutil.Process().children())

    gc.collect()
    before = holdings()
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(cycle, range(200))) == {Lifecycle.READY}
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert os.listdir(tmp_path) == []


def test_a_missing_or_blocked_bubblewrap_is_an_error_with_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"apt install bubblewrap.*isolation='none'"):
        BriqExecutor(backend=LocalBackend())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert _cli.main(["check", "--local"]) == 1
    error = capsys.readouterr().err
    assert all(words in error for words in ("uid map", "AppArmor", "Docker", "isolation='none'"))


def test_an_interpreter_that_is_too_old_is_explained(tmp_path):
    paths = dict.fromkeys(["executable", "prefix", "base_prefix", "user_site"], "")
    python = tmp_path / "python3.9"
    python.write_text(f"#!/bin/sh\necho '{json.dumps({'version': [3, 9], 'sites': [], **paths})}'\n")
    python.chmod(0o755)
    with pytest.raises(SetupError, match=r"older than Python 3\.10"):
        BriqExecutor(backend=LocalBackend(python=python))
