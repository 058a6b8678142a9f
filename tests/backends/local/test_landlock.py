"""What only Landlock has: the warden, and the places where it cannot work."""

import contextlib
import ctypes
import errno
import os
import platform
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from smolagents_briq import BriqExecutor, CodeError, LocalBackend, SetupError
from support.helpers import require_isolation, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Landlock is a part of Linux")

CALLER = """
import os, socket, seccompy
rules = seccompy.Filter(flags=seccompy.FilterFlag.NEW_LISTENER)
rules.notify("fchmodat")
listener = rules.load()
socket.send_fds(socket.socket(fileno=0), [b"!"], [listener.fileno()])
os.chmod("missing", 0, dir_fd=0)
"""


@pytest.fixture(scope="module", autouse=True)
def landlock():
    require_isolation("landlock")


@pytest.fixture(scope="module")
def dead_call():
    """A call that the warden has received, and whose caller has been killed since, with its listener."""
    from smolagents_briq._backends.local.isolation.landlock.call import Call

    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen([sys.executable, "-c", CALLER], stdin=theirs) as caller:
        _, [listener], _, _ = socket.recv_fds(ours, 1, 1)
        call = Call(listener)
        assert call.thread == caller.pid and call.path(1) == "missing"
        caller.kill()
    yield call, listener
    os.close(listener)


def test_nothing_is_read_from_a_stranger_that_has_got_the_callers_number(dead_call, tmp_path):
    call, _ = dead_call
    text = ctypes.create_string_buffer(b"private")
    call.thread, call.arguments = os.getpid(), [ctypes.addressof(text)]
    assert call.peek_at_path(0) == b"private"
    for read in (
        lambda: call.path(0),
        lambda: call.memory(0, 7),
        lambda: call.status("Tgid"),
        lambda: call.file_within(("/",), -100, str(tmp_path)),
    ):
        with pytest.raises(FileNotFoundError):
            read()


def test_no_signal_goes_to_the_group_of_a_stranger_that_has_got_the_callers_number(dead_call):
    from smolagents_briq._backends.local.isolation.landlock.family import Family

    call, _ = dead_call
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as stranger:
        call.thread, call.arguments = stranger.pid, [0, 9]
        with contextlib.suppress(FileNotFoundError):
            Family(guest=os.getpid()).handlers()["kill"](call)
        stranger.terminate()
    assert stranger.returncode == -15


def test_the_warden_is_woken_on_the_callers_cpu_where_linux_can(dead_call):
    from smolagents_briq._backends.local.isolation.landlock.call import wake_on_the_same_cpu

    if tuple(map(int, platform.release().split(".")[:2])) < (6, 6):
        pytest.skip("it needs Linux 6.6")
    assert wake_on_the_same_cpu(dead_call[1])


def test_the_warden_has_no_privileges_and_cannot_be_sidestepped(monkeypatch):
    from seccompy import syscall_nr

    monkeypatch.setattr("landlockpy.abi_version", lambda: 2)  # A newer one would refuse some of these by itself.
    ours, theirs = os.openpty()
    refusals = {
        f"os.open({os.ttyname(theirs)!r}, os.O_RDWR | os.O_NOCTTY)": errno.EACCES,
        f"check(libc.syscall({syscall_nr('seccomp')}, 1, 8, None))": errno.EPERM,  # A listener of its own
        "(pair := socket.socketpair())[0].send(b'x', socket.MSG_FASTOPEN)": errno.EACCES,  # It would connect.
        "socket.socket().bind(('127.0.0.1', 0))": errno.EACCES,
    }
    backend = LocalBackend(isolation="landlock", network=["example.invalid"])
    with open(ours, "rb", 0), open(theirs, "rb", 0), BriqExecutor(backend=backend) as executor:
        executor(
            "import ctypes, os, socket; libc = ctypes.CDLL(None, use_errno=True)\n"
            "def check(result):\n    if result == -1: raise OSError(ctypes.get_errno(), 'failed')"
        )
        for attempt, number in refusals.items():
            with pytest.raises(CodeError, match=rf"\[Errno {number}\]"):
                executor(attempt)
        warden = psutil.Process(int(executor("os.getppid()").output)).ppid()
        assert "CapPrm:\t0000000000000000" in Path(f"/proc/{warden}/status").read_text()


def test_where_another_program_answers_system_calls_the_error_has_the_remedy():
    script = """
        import seccompy
        from smolagents_briq import BriqExecutor, LocalBackend, SetupError
        rules = seccompy.Filter(flags=seccompy.FilterFlag.NEW_LISTENER)
        rules.notify("acct")
        listener = rules.load()
        for refused in (None, "process_vm_readv"):
            if refused:
                listener.close()
                rules = seccompy.Filter()
                rules.errno(refused, 1)
                rules.load()
            try:
                BriqExecutor(backend=LocalBackend(isolation="landlock"))
            except SetupError as error:
                print(error)
    """
    busy, unreadable = run_script(script)[0].splitlines()
    assert "WSL 2" in busy and "CommandBackend" in busy and "Errno" not in busy
    assert "ptrace_scope" in unreadable and "CommandBackend" in unreadable


def test_a_folder_on_which_the_rules_do_not_work_is_an_error_with_the_remedy(tmp_path, monkeypatch):
    from landlockpy import Ruleset

    allow_path = Ruleset.allow_path
    monkeypatch.setattr(
        Ruleset, "allow_path", lambda rules, path, access: path == str(tmp_path) or allow_path(rules, path, access)
    )
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=f"refused {tmp_path}.*Docker Desktop.*9p.*Copy the folder"):
        BriqExecutor(backend=LocalBackend(isolation="landlock", mounts={"data": tmp_path}))


def test_the_machines_other_mounts_and_its_cgroups_are_not_named():
    from smolagents_briq._backends.local.isolation.landlock import proc_files

    with pytest.MonkeyPatch.context() as patch:
        table = (
            b"1 0 0:1 /layers/7 / rw shared:1 - overlay overlay rw,lowerdir=/private\n"
            b"2 1 0:2 /export /the\\040data ro - nfs private-server:/export ro,addr=10.0.0.1\n"
            b"3 1 8:1 / /home/private rw - ext4 /dev/sda1 rw\n"
        )
        real = {"mountinfo": table, "cgroup": b"4:memory:/private\n0::/private.service\n"}
        patch.setattr(proc_files.Path, "read_bytes", lambda path: real[path.name])
        files = proc_files.made_up_files(["/the data/june"])
    assert "private" not in str(files) and "layers" not in str(files)
    assert files["/proc/self/cgroup"] == "4:memory:/\n0::/\n"
    assert files["/proc/mounts"].splitlines()[:2] == ["overlay / overlay rw 0 0", "nfs /the\\040data nfs ro 0 0"]
