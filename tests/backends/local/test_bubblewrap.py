"""What only bubblewrap gives: namespaces, read-only mounts, and folders with a size."""

import errno
import os
import platform
import site
import struct
import subprocess
import sys

import psutil
import pytest

from smolagents_briq import BriqExecutor, CodeError, LocalBackend, SetupError, _cli
from support.helpers import is_forked, require_bubblewrap, run_as_nobody


@pytest.fixture(scope="module", params=[None, []], ids=["cold", "forked"])
def jail(request):
    require_bubblewrap()
    with BriqExecutor(backend=LocalBackend(memory_mb=400, preload=request.param), recover=True) as executor:
        assert is_forked(executor) == (request.param is not None)
        executor("import os")
        yield executor


def test_it_has_its_own_namespaces(jail):
    assert jail("bool(os.statvfs('/proc/sys').f_flag & os.ST_RDONLY)").output == "True"
    for kind in ("user", "pid", "ipc", "net", "mnt"):
        assert jail(f"os.readlink('/proc/self/ns/{kind}')").output != repr(os.readlink(f"/proc/self/ns/{kind}"))


@pytest.mark.parametrize(
    "folder",
    [sys.prefix + "/bin", site.getsitepackages()[0], os.path.dirname(os.__file__), "/", "/dev", "/etc", "/usr/lib"],
)
def test_the_systems_folders_are_mounted_read_only(jail, folder):
    assert jail(f"bool(os.statvfs({folder!r}).f_flag & os.ST_RDONLY)").output == "True"


@pytest.mark.skipif(os.getuid() != 0, reason="only root owns the devices")
@pytest.mark.parametrize("name", ["null", "zero", "full", "random", "urandom", "tty"])
def test_the_files_of_the_devices_are_mounted_read_only(jail, name):
    assert jail(f"bool(os.statvfs('/dev/{name}').f_flag & os.ST_RDONLY)").output == "True"
    assert jail("os.write(os.open('/dev/null', os.O_WRONLY | os.O_TRUNC), b'gone')").output == "4"


def test_debuggers_inotify_and_system_v_ipc_work(jail):
    code = """if True:
        import ctypes, subprocess
        libc = ctypes.CDLL(None)
        with subprocess.Popen(['sleep', '300']) as child:
            seized = libc.ptrace(0x4206, child.pid, 0, 0)
            child.kill()
        watch = libc.inotify_add_watch(libc.inotify_init(), b'.', 0x100)
        final_answer([seized, watch, libc.shmget(0, 4096, 0o600) >= 0, libc.personality(0xffffffff)])
    """
    assert jail(code).output == [0, 1, True, 0]


def i386_program(number, *arguments):
    """An executable that makes one system call, and exits with its errno."""
    values = zip(b"\xb8\xbb\xb9\xba", [number, *arguments], strict=False)  # mov to eax, ebx, ecx and edx
    code = b"".join(struct.pack("<Bi", *each) for each in values)
    code += bytes.fromhex("cd80 f7d8 89c3 b801000000 cd80")  # int 0x80; neg eax; mov ebx, eax; exit
    base, size = 0x8048000, 84 + len(code)
    header = struct.pack("<16s2H5I6H", b"\x7fELF\1\1\1", 2, 3, 1, base + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    return header + struct.pack("<8I", 1, 0, base, base, size, size, 5, 4096) + code


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the programs are for x86")
def test_32_bit_programs_run_and_are_no_way_around_the_filter(jail, tmp_path):
    def status(*call):
        jail.upload(i386_program(*call), "program")
        return int(jail("import subprocess; os.chmod('program', 0o700); subprocess.call('./program')").output)

    (tmp_path / "program").write_bytes(i386_program(6, -1))
    (tmp_path / "program").chmod(0o700)
    if subprocess.call("./program", shell=True, cwd=tmp_path) != errno.EBADF:
        pytest.skip("this kernel does not run 32-bit programs")
    assert status(6, -1) == errno.EBADF  # close
    assert status(120, 0x10000) == errno.EINVAL  # clone, with flags that Linux refuses
    # keyctl, socket, socketcall, unshare, clone with CLONE_NEWUSER, and io_uring_setup
    for call in ([288, -1], [359, -1], [102, -1], [310, 0x10000001], [120, 0x10000200], [425, 0]):
        assert status(*call) == errno.ENOSYS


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


@pytest.mark.parametrize("preload", [None, []])
def test_processes_are_capped_for_a_user_who_is_not_root(preload):
    script = f"""
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend(preload={preload})) as executor:
            assert ("template" in executor("open('/proc/self/cmdline').read()").output) == {preload is not None}
            executor('''import subprocess
        children = []
        try:
            for _ in range(400): children.append(subprocess.Popen(["sleep", "60"]))
        except BlockingIOError: pass''')
            print(executor("len(children)").output)
    """
    assert 100 < int(run_as_nobody(script)) < 256


def test_a_missing_or_blocked_bubblewrap_is_an_error_with_the_remedy(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"(?s)apt install bubblewrap.*isolation='none'"):
        BriqExecutor(backend=LocalBackend())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert _cli.main(["check", "--local"]) == 1
    error = capsys.readouterr().err
    assert all(
        words in error for words in ("uid map", "AppArmor", "Docker", "isolation='none'", "--isolation auto")
    )
    assert _cli.main(["check", "--isolation", "bubblewrap"]) == 1
    assert "--isolation auto" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "complaint", ["Unknown option --size", "The --size option is not permitted in setuid mode"]
)
def test_a_bubblewrap_that_cannot_size_a_folder_is_told_from_a_blocked_one(complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SetupError, match=r"bubblewrap 0\.7 or later, and not installed setuid") as caught:
        BriqExecutor(backend=LocalBackend())
    assert "AppArmor" not in str(caught.value)


def test_the_variables_apply_inside_the_sandbox_only(tmp_path):
    require_bubblewrap()
    # The loader of every program that has these variables writes a file, if it can reach the folder.
    variables = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded"), "LD_PRELOAD": "libm.so.6"}
    with BriqExecutor(backend=LocalBackend(env=variables, secret_env={"KEY": "hunter2"})) as executor:
        logs = executor("import subprocess; subprocess.run('echo $KEY; cat /proc/self/maps', shell=True)").logs
        assert "hunter2" in logs and "/libm." in logs
        assert not any("hunter2" in str(each.cmdline()) for each in psutil.Process().children(recursive=True))
    assert os.listdir(tmp_path) == []
