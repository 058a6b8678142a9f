"""What isolated code cannot do and what it still can, under bubblewrap and under each Landlock ABI.

Every attempt is aimed at a file, a server or a process that the test has made, so none does harm if it succeeds.
"""

import contextlib
import ctypes
import dataclasses
import errno
import gc
import os
import select
import socket
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

import psutil
import pytest

from smolagents_briq import BriqExecutor, LocalBackend, SetupError
from smolagents_briq._backends.local.isolation.landlock.isolation import Landlock
from support.fake_briq import COVERAGE
from support.helpers import (
    PATIENCE,
    ROOT,
    is_forked,
    landlock_abi,
    readable_by_all,
    require_bubblewrap,
    require_isolation,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="both isolations are a part of Linux")

FORKED = ["forked-bubblewrap"]
WITHOUT_NAMESPACES = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"]
SECRET = uuid.uuid4().hex
PRELUDE = """
import ctypes, fcntl, os, resource, signal, socket, struct, subprocess, sys, tempfile, termios, time
libc = ctypes.CDLL(None, use_errno=True)
PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434  # Some builds of Python have no functions for these.
def c(result):
    if result == -1: raise OSError(ctypes.get_errno(), 'failed')
def succeeding(attempts):
    for attempt in attempts:
        try: eval(attempt)
        except OSError: continue
        yield attempt
def error_of(attempt):
    try: eval(attempt)
    except OSError as error: return error.errno
"""


@contextlib.contextmanager
def start(kind, **options):
    """`kind` is "bubblewrap", or "landlock-N" for Landlock with no feature newer than ABI N.

    After "forked-", the sandbox is a fork of a template.
    """
    isolation, _, abi = kind.removeprefix("forked-").partition("-")
    preload = [] if kind.startswith("forked-") else None
    require_isolation(isolation)
    with pytest.MonkeyPatch.context() as patch:
        if abi:
            if int(abi) > landlock_abi():
                pytest.skip(f"this kernel does not have Landlock ABI {abi}")
            patch.setattr("landlockpy.abi_version", lambda: int(abi))
        if COVERAGE and abi in ("2", "9"):
            patch.setattr(Landlock, "command", measured(Landlock.command))
        executor = BriqExecutor(backend=LocalBackend(isolation=isolation, preload=preload, **options))
    with executor:
        assert preload is None or is_forked(executor)
        executor(PRELUDE)
        yield executor


def measured(make_command):
    """The warden ignores site-packages and the environment, so coverage would not start in it."""

    def make_measured_command(*arguments):
        command = make_command(*arguments)
        argv = [word for word in command.argv if word not in ("-I", "-S")]
        return dataclasses.replace(command, argv=[argv[0], "-P", *argv[1:]], variables=command.variables | COVERAGE)

    return make_measured_command


# The ABIs that are left out add nothing to the rules, but for the newest, which is "landlock" itself.
@pytest.fixture(
    scope="module", params=["bubblewrap", "landlock", *FORKED, *(f"landlock-{abi}" for abi in (2, 3, 4, 5, 6, 9))]
)
def jail(request, data):
    with start(request.param, mounts={"data": data}, memory_mb=512, secret_env={"KEY": SECRET}) as executor:
        yield executor


@pytest.fixture(scope="module")
def data():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        Path(folder, "table.csv").write_text("a,b")
        yield Path(folder)


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "300"], env={"KEY": "secret"}, start_new_session=True) as process:
        yield psutil.Process(process.pid)
        process.kill()


@pytest.fixture
def short_folder():
    """A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def succeeding(executor, attempts, **variables):
    """Those lines of `attempts` that do not raise `OSError` in the sandbox."""
    executor.send_variables({**variables, "attempts": textwrap.dedent(attempts).strip().splitlines()})
    return executor("final_answer(list(succeeding(attempts)))").output


def errors(executor, attempts):
    """The errno of each line, or None."""
    return executor(f"final_answer([error_of(line) for line in {attempts.splitlines()!r}])").output


def run(executor, code):
    return executor(textwrap.dedent(code)).logs


def supervisor_pid(executor):
    """The number by which the code knows its supervisor. It is never the number of this machine's init."""
    pid, namespace = executor("final_answer([os.getpid(), os.readlink('/proc/self/ns/pid')])").output
    if namespace != os.readlink("/proc/self/ns/pid"):
        assert executor.sandbox.isolation == "bubblewrap"
        return 1  # The first process of the sandbox's own PID namespace.
    ancestors = [each.pid for each in psutil.Process(pid).parents()]
    *_, supervisor, _warden = ancestors[: ancestors.index(os.getpid())]
    assert supervisor != 1
    return supervisor


def test_no_other_file_can_be_read_or_changed(jail, tmp_path):
    file = tmp_path / "file"
    file.write_text("secret")
    before = [file.stat(), tmp_path.stat()]
    jail(f"os.symlink({str(file)!r}, 'link'); os.symlink({str(tmp_path)!r}, 'folder')")
    attempts = """
        open(file).read()
        open('link').read()
        open(file, 'a')
        os.open(file, os.O_RDONLY | os.O_TRUNC)
        os.open(file, os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        os.open(file, os.O_WRONLY | os.O_RDWR)
        os.truncate(file, 0)
        os.truncate('link', 0)
        os.listdir(folder)
        open(folder + '/new', 'x')
        os.mkfifo(folder + '/new')
        socket.socket(socket.AF_UNIX).bind('folder/new')
        os.remove(file)
        os.rename(file, 'taken')
        os.link(file, 'taken')
        os.chmod(file, 0o777)
        os.chmod('link', 0o777)
        os.chmod('folder/file', 0o777)
        os.chmod('folder/../' + os.path.basename(folder), 0o777)
        os.chmod('file', 0o777, dir_fd=os.open(folder, os.O_PATH))
        os.chmod(f'/proc/self/fd/{os.open(file, os.O_PATH)}', 0o777)
        os.chmod(os.open(file, os.O_WRONLY | os.O_RDWR), 0o777)
        os.chown(file, os.getuid(), os.getgid())
        os.lchown(file, os.getuid(), os.getgid())
        c(libc.fchownat(os.open(file, os.O_PATH), b'', os.getuid(), os.getgid(), 0x1000))
        os.utime(file)
        os.utime('link', (1, 1))
        os.setxattr(file, 'user.test', b'1')
        os.listxattr(file)
        fcntl.ioctl(os.open(file, os.O_WRONLY | os.O_RDWR), 0x40086602, struct.pack('l', 0x80040))
        c(libc.inotify_add_watch(libc.inotify_init(), folder.encode(), 0xfff))
    """
    assert succeeding(jail, attempts, file=str(file), folder=str(tmp_path)) == []
    jail("os.remove('link'); os.remove('folder')")
    for old, new in zip(before, [file.stat(), tmp_path.stat()], strict=True):
        assert (old.st_ctime_ns, old.st_mode) == (new.st_ctime_ns, new.st_mode)
    assert file.read_text() == "secret"


def test_a_mount_can_be_read_and_not_changed(jail, data):
    before = (data / "table.csv").stat().st_ctime_ns
    attempts = """
        open('data/table.csv').read()
        open('data/table.csv', 'a')
        open('data/new', 'x')
        os.remove('data/table.csv')
        os.unlink('table.csv', dir_fd=os.open('data', os.O_DIRECTORY))
        os.open('table.csv', os.O_WRONLY | os.O_NOFOLLOW, dir_fd=os.open('data', os.O_DIRECTORY))
        os.open('table.csv', os.O_TRUNC | os.O_NOFOLLOW, dir_fd=os.open('data', os.O_DIRECTORY))
        os.chmod(open('data/table.csv').fileno(), 0o777)
        os.utime('data/table.csv')
        fcntl.ioctl(open('data/table.csv'), 0x40086602, struct.pack('l', 0x80040))
    """
    assert succeeding(jail, attempts) == ["open('data/table.csv').read()"]
    assert (data / "table.csv").stat().st_ctime_ns == before


def test_it_has_only_the_variables_that_it_was_given_and_no_command_line_shows_them(jail):
    assert jail("final_answer([os.environ['KEY'], 'PYTEST_VERSION' in os.environ])").output == [SECRET, False]
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert SECRET not in str(process.cmdline())


def test_its_memory_and_its_processes_are_limited_for_good(jail):
    code = "final_answer([resource.getrlimit(kind) for kind in (resource.RLIMIT_DATA, resource.RLIMIT_NPROC)])"
    (_, memory), (_, processes) = jail(code).output
    assert memory == 512 * 2**20 and processes > 0
    assert processes == 256 or jail.sandbox.isolation == "landlock"


def test_the_table_of_differences_is_true(jail, data, tmp_path):
    (tmp_path / "guessed").touch()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(data / f"{jail.sandbox.id}.sock"))
        server.listen()
        only_bubblewrap = f"""
            tempfile.TemporaryFile(dir='/tmp')
            socket.create_server(('127.0.0.1', 0))
            socket.socket(socket.AF_UNIX).connect('data/{jail.sandbox.id}.sock')
            c(libc.inotify_init())
            os.listxattr('.')
        """
        only_landlock = f"os.stat({str(tmp_path / 'guessed')!r})"
        counts = [len(succeeding(jail, attempts)) for attempts in (only_bubblewrap, only_landlock)]
    assert counts == ([5, 0] if jail.sandbox.isolation == "bubblewrap" else [0, 1])


def test_a_link_that_changes_during_chmod_does_not_lead_it_out(jail, tmp_path):
    (tmp_path / "file").touch(0o600)
    code = f"""
        open('own', 'w').close()
        if not (child := os.fork()):
            for target in ['own', {str(tmp_path / "file")!r}] * 500:
                os.symlink(target, 'next'); os.rename('next', 'moving')
            os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            list(succeeding(["os.chmod('moving', 0o666)"]))
    """
    run(jail, code)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_no_other_process_can_be_read_signalled_or_slowed(jail, bystander):
    attempts = """
        open(f'/proc/{pid}/environ').read()
        open(f'/proc/{pid}/mem', 'rb')
        open(f'/proc/{pid}/maps').read()
        os.readlink(f'/proc/{pid}/cwd') if pid == bystander else os.close(-1)
        os.kill(pid, signal.SIGSTOP) if pid == bystander else os.close(-1)
        os.killpg(bystander, signal.SIGTERM)
        c(libc.tgkill(bystander, bystander, signal.SIGTERM))
        c(libc.sigqueue(bystander, signal.SIGTERM, 0))
        c(libc.syscall(PIDFD_SEND_SIGNAL, libc.syscall(PIDFD_OPEN, bystander, 0), signal.SIGTERM, None, 0))
        fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, bystander)
        fcntl.ioctl(socket.socketpair()[0], 0x8901, struct.pack('i', bystander))
        c(libc.ptrace(0x4206, pid, 0, 0))
        resource.prlimit(bystander, resource.RLIMIT_NOFILE, (3, 3))
        os.setpriority(os.PRIO_PROCESS, bystander, 19)
        os.sched_setaffinity(bystander, [0])
        open(f'/proc/{bystander}/cmdline').read()
        open(f'/proc/{bystander}/task/{bystander}/cmdline').read()
        open(f'/proc/self/../{bystander}/cmdline').read()
        os.open('cmdline', os.O_RDONLY, dir_fd=os.open(f'/proc/{bystander}', os.O_PATH))
    """
    for pid in (bystander.pid, supervisor_pid(jail)):
        assert succeeding(jail, attempts, pid=pid, bystander=bystander.pid) == []
    assert bystander.status() == "sleeping"


def test_the_supervisor_cannot_be_stopped(jail):
    attempts = """
        [os.kill(pid, number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL)]
        c(libc.tgkill(pid, pid, signal.SIGKILL))
    """
    if jail.sandbox.isolation == "bubblewrap":
        succeeding(jail, attempts, pid=supervisor_pid(jail))  # Linux drops these silently.
    else:
        attempts += """\
    os.killpg(pid, signal.SIGKILL)
        os.kill(max(map(int, os.listdir(f'/proc/{pid}/task'))), signal.SIGKILL)
        os.setpgid(0, pid)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, 3))
        open(f'/proc/{pid}/cmdline').read()
        os.kill(warden, signal.SIGKILL)
        """
        pid = supervisor_pid(jail)
        assert succeeding(jail, attempts, pid=pid, warden=psutil.Process(pid).ppid()) == []
    assert jail("1 + 1").output == "2"


@contextlib.contextmanager
def host_sockets(folder):
    """The addresses of a server of each kind, and a function that names those that have been reached."""
    name = f"\0smolagents-test-{uuid.uuid4().hex}"
    servers = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "named": (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "stream")),
        "named_datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "datagram")),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, name),
        "abstract_datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, name + "-datagram"),
    }
    with contextlib.ExitStack() as stack:
        sockets = {}
        for key, (family, kind, address) in servers.items():
            sockets[key] = stack.enter_context(socket.socket(family, kind))
            sockets[key].bind(address)
            if kind == socket.SOCK_STREAM:
                sockets[key].listen()
        addresses = {key: each.getsockname() for key, each in sockets.items()}
        yield addresses, lambda: {key for key, each in sockets.items() if select.select([each], [], [], 0)[0]}


CONNECTIONS = """
    socket.create_connection(('localhost', tcp[1]), 5)
    socket.socket().sendto(b'x', socket.MSG_FASTOPEN, tuple(tcp))
    socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', tuple(udp))
    socket.socket(socket.AF_UNIX).connect(named)
    os.symlink(named, 'to-socket') or socket.socket(socket.AF_UNIX).connect('to-socket')
    socket.socket(socket.AF_UNIX).connect(abstract)
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', named_datagram)
    socket.socket(socket.AF_UNIX, socket.SOCK_RAW).sendto(b'x', named_datagram)
    socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', named_datagram)
    socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', abstract_datagram)
"""


def test_no_socket_of_the_hosts_can_be_reached(jail, short_folder):
    with host_sockets(short_folder) as (addresses, reached):
        succeeding(jail, CONNECTIONS, **addresses)
        assert reached() == set()


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock", "landlock-2", *FORKED])
def test_the_network_opens_all_but_the_named_sockets(kind, short_folder):
    with start(kind, network=True) as online, host_sockets(short_folder) as (addresses, reached):
        succeeding(online, CONNECTIONS, **addresses)
        assert reached() - {"abstract_datagram"} == {"tcp", "udp", "abstract"}
        online("server = socket.create_server(('127.0.0.1', 0)); socket.create_connection(server.getsockname())")


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock", "landlock-2", *FORKED])
def test_the_way_to_the_proxy_leads_nowhere_else(kind, short_folder):
    with start(kind, network=["example.invalid"]) as executor, host_sockets(short_folder) as (addresses, reached):
        code = """
            def used():
                connection = socket.create_connection(('127.0.0.1', int(os.environ['http_proxy'].rpartition(':')[2])))
                connection.sendall(b'not http\\r\\n\\r\\n'); assert b' 400 ' in connection.makefile('rb').read()
                with contextlib.suppress(OSError): connection.shutdown(socket.SHUT_RDWR)
                return connection
            import contextlib
        """
        run(executor, code)
        again = """\
    [list(succeeding([f"again.sendto(b'x', socket.MSG_FASTOPEN, {tuple(tcp)})"] * 3)) for globals()['again'] in [used()]]
    used().connect(tuple(tcp))
    socket.socket().connect(('127.0.0.1', tcp[1]))
        """
        succeeding(executor, CONNECTIONS + again, **addresses)
        assert reached() == set()
        if "bubblewrap" not in kind:  # There, a listener is in a network of its own.
            assert (
                succeeding(
                    executor, "used().listen()\nsocket.socket().listen()\nsocket.socket().bind(('127.0.0.1', 0))"
                )
                == []
            )


def test_the_hosts_shared_memory_cannot_be_reached(jail):
    libc, key = ctypes.CDLL(None), uuid.uuid4().int % 2**31
    segment = libc.shmget(key, 4096, 0o3600)  # IPC_CREAT | IPC_EXCL
    assert segment != -1
    try:
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
            attempts = "c(libc.shmget(key, 0, 0))\nopen(name)\nos.remove(name)\nos.link(name, name + '-link')"
            assert succeeding(jail, attempts, key=key, name=file.name) == []
            jail("open(name + '-own', 'w').close()")
            assert not os.path.exists(file.name + "-own")
    finally:
        libc.shmctl(segment, 0, None)


def test_it_has_no_privileges_and_no_program_gives_it_any(jail):
    status = dict(
        line.partition(":\t")[::2] for line in run(jail, "os.system('cat /proc/self/status')").splitlines()
    )
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")] == [0, 0, 0, 1]


def test_what_no_namespace_holds_is_refused(jail):
    from seccompy import syscall_nr

    assert jail("libc.prctl(21)").output == "2"  # PR_GET_SECCOMP
    # Each has arguments with which Linux itself would succeed harmlessly, or give another error.
    calls = {
        "keyctl": [0, -1, 1],  # The id of the calling thread's own keyring
        **{
            name: [0, 0, 0, 0, 0] for name in ("add_key", "request_key", "io_uring_setup", "bpf", "perf_event_open")
        },
        **{name: [-1, 0, 0, 0, 0] for name in ("userfaultfd", "setns", "mount", "fsopen", "clone3", "mbind")},
        "personality": [0x40_0000],  # READ_IMPLIES_EXEC
    }
    code = "final_answer({name: libc.syscall(*call) == -1 and ctypes.get_errno() for name, call in calls.items()})"
    jail.send_variables({"calls": {name: [syscall_nr(name), *arguments] for name, arguments in calls.items()}})
    assert jail(code).output == dict.fromkeys(calls, errno.ENOSYS)
    attempts = "socket.socket(socket.AF_VSOCK)\nsocket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)\nsocket.socket(socket.AF_PACKET, socket.SOCK_RAW)"
    assert errors(jail, attempts) == [errno.EAFNOSUPPORT] * 3
    assert (
        errors(jail, "open('/proc/keys').read()") != [None]
        or jail("os.stat('/proc/keys').st_dev != os.stat('/proc').st_dev").output == "True"
    )
    assert errors(jail, "fcntl.ioctl(os.pipe()[0], termios.TIOCSTI, b'x')") == [errno.EPERM]


def test_it_cannot_make_a_namespace(jail):
    from seccompy import syscall_nr

    # Linux itself would answer these flags with EINVAL, so the answer is the filter's, whatever bubblewrap does.
    attempts = f"c(libc.unshare(0x10000001))\nc(libc.syscall({syscall_nr('clone')}, 0x10000200, 0, 0, 0, 0))"
    assert errors(jail, attempts) == [errno.EPERM] * 2


def test_its_own_files_can_be_changed(jail):
    code = """
        os.makedirs('a/b'); open('a/file', 'w').write('text'); os.rename('a/file', 'a/b/file')
        os.link('a/b/file', 'a/hard'); os.symlink('b/file', 'a/soft')
        os.chmod('a/soft', 0o700); os.truncate('a/hard', 2); os.chown('a/hard', -1, os.getgid())
        os.utime('a/soft', (3, 3), follow_symlinks=False); os.lchown('a/soft', -1, -1)
        with open('a/hard') as file:
            os.chmod(file.fileno(), 0o751); os.chown(file.fileno(), -1, -1); os.utime(file.fileno(), (1, 1))
        subprocess.run('touch -m -d @2 a/hard && chown $(id -u) a/hard && cp -a a copy', shell=True, check=True)
        found = os.stat('copy/hard')
        print(oct(found.st_mode), found.st_size, found.st_mtime, os.lstat('copy/soft').st_mtime)
        print(*succeeding(["os.chmod('', 0)", "os.utime('')", "os.chmod('missing', 0)", "os.chmod(999, 0)"]))
    """
    assert run(jail, code) == "0o100751 2 2.0 3.0\n\n"


def test_a_temporary_file_can_be_renamed_into_the_working_folder(jail):
    assert jail("os.replace(tempfile.mkstemp()[1], 'final'); os.path.isfile('final')").output == "True"


def test_its_own_sockets_work(jail):
    code = """
        import threading
        for address in ('own.sock', os.path.abspath('absolute.sock'), '\\0own-' + os.urandom(8).hex(), ''):
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(address); server.listen(0)
                def greet():
                    with socket.socket(socket.AF_UNIX) as client:
                        client.connect(address or server.getsockname()); client.sendall(b'hi')
                clients = [threading.Thread(target=greet) for _ in range(4)]  # More than the backlog holds.
                for client in clients: client.start()
                print(b''.join(server.accept()[0].recv(2) for _ in clients).decode())
    """
    assert run(jail, code) == "hihihihi\n" * 4


def test_no_process_of_the_hosts_can_connect_to_its_abstract_names(jail):
    name = f"\0smolagents-test-{uuid.uuid4().hex}"
    code = f"""
        server, nameless = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind({name!r}); server.listen(); nameless.bind(''); nameless.listen()
        final_answer([os.fstat(each.fileno()).st_ino for each in (server, nameless)])
    """
    inodes = jail(textwrap.dedent(code)).output
    with socket.socket(socket.AF_UNIX) as client:
        assert client.connect_ex(name) == errno.ECONNREFUSED
    # Nor does either listen under another abstract name, which anyone could read from this list.
    rows = [row.split() for row in Path("/proc/net/unix").read_text(errors="replace").splitlines()[1:]]
    for address in (row[7] for row in rows if len(row) > 7 and row[6] in map(str, inodes)):
        with socket.socket(socket.AF_UNIX) as client:
            assert client.connect_ex("\0" + address[1:]) == errno.ECONNREFUSED
    attempt = f"socket.socket(socket.AF_UNIX).bind({name!r})"
    assert errors(jail, f"{attempt}\nserver.close()\n{attempt}") == [errno.EADDRINUSE, None, None]


def test_linux_binds_no_abstract_name_for_it(jail):
    code = """
        client = socket.socket(socket.AF_UNIX)
        error_of('client.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)')
        client.connect_ex('missing')
        final_answer(client.getsockname())
    """
    assert not jail(textwrap.dedent(code)).output or jail.sandbox.isolation == "bubblewrap"


def test_its_own_datagram_and_packet_sockets_work(jail, request):
    kind = request.node.callspec.params["jail"]
    if "bubblewrap" not in kind and int(kind.partition("landlock-")[2] or landlock_abi()) < 9:
        assert errors(jail, "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)") == [errno.EACCES]
        return
    code = """
        for kind, address in [(socket.SOCK_DGRAM, 'grams'), (socket.SOCK_DGRAM, '\\0grams'), (socket.SOCK_SEQPACKET, 'packets')]:
            server, client = socket.socket(socket.AF_UNIX, kind), socket.socket(socket.AF_UNIX, kind)
            server.bind(address)
            if kind == socket.SOCK_SEQPACKET: server.listen()
            client.connect(address); client.send(b'one'); client.send(b'two')
            print((server.accept()[0] if kind == socket.SOCK_SEQPACKET else server).recv(9).decode())
    """
    assert run(jail, code) == "one\n" * 3


def test_a_signal_does_not_fail_a_call_that_linux_never_interrupts(jail):
    code = """if True:
        import os, pickle, signal
        open('timed', 'w').close()
        signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        try:
            for _ in range(300): os.chmod('timed', 0o600); os.utime('timed'); os.link('timed', 'twin'); os.remove('twin')
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        print(os.chmod, os.chmod in os.supports_fd, pickle.loads(pickle.dumps(os.chmod)) is os.chmod)
        try: os.remove('twin')
        except OSError as error: print(error.__traceback__.tb_next)
    """
    in_a_child = f"subprocess.run([sys.executable, '-c', {code!r}])"
    assert [jail(code).logs, jail(in_a_child).logs] == ["<built-in function chmod> True True\nNone\n"] * 2


def test_a_process_that_is_not_dumpable_works_as_any_other(jail):
    code = """
        if not (child := os.fork()):
            try:
                c(libc.prctl(4, 0, 0, 0, 0))
                open('private', 'w').close(); os.chmod('private', 0o600); os.unlink('private')
                print(open('/etc/passwd').read(7))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    """
    assert run(jail, code) == "sandbox\n"


def test_an_archive_of_another_owners_files_unpacks(jail):
    code = """
        import tarfile
        with tarfile.open('theirs.tar', 'w') as archive:
            member = tarfile.TarInfo('theirs'); member.uid = member.gid = 4321; archive.addfile(member)
        print(subprocess.call(['tar', 'xf', 'theirs.tar']), os.stat('theirs').st_uid == os.getuid())
    """
    assert run(jail, code) == "0 True\n"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can use another user's folder")
def test_a_folder_that_only_roots_powers_open_is_an_error_with_the_remedy(isolation, tmp_path):
    folder = tmp_path / "theirs"
    (folder / "inner").mkdir(parents=True)
    try:
        os.chown(folder, 4321, 4321)
    except OSError:
        pytest.skip("this root has no powers either")
    folder.chmod(0o755)
    with pytest.raises(SetupError, match=f"could not write in {folder}.*--user 4321"):
        BriqExecutor(backend=LocalBackend(isolation=isolation, workdir=folder))
    folder.chmod(0o750)
    with pytest.raises(SetupError, match=f"could not read {folder}/inner. {folder} belongs to user 4321"):
        BriqExecutor(backend=LocalBackend(isolation=isolation, mounts={"data": folder / "inner"}))
    folder.chmod(0o777)
    with BriqExecutor(backend=LocalBackend(isolation=isolation, workdir=folder)) as executor:
        executor("open('written', 'w').close()")


def test_whatever_asks_about_the_machine_gets_an_answer(jail):
    code = """
        import psutil, warnings
        with warnings.catch_warnings():
            warnings.simplefilter('error')
            psutil.swap_memory(), psutil.net_io_counters(), psutil.disk_io_counters(), psutil.cpu_freq()
            print(psutil.cpu_count(logical=False), psutil.virtual_memory().total)
        print(open('/sys/devices/system/cpu/possible').read(), end='')
        print(int(open('/sys/fs/cgroup/memory.max').read()) <= 2**31, len(open('/sys/fs/cgroup/cpu.max').read().split()))
        print(all(line.endswith(':/\\n') for line in open('/proc/self/cgroup')))
        print('/' in [each.mountpoint for each in psutil.disk_partitions(all=True)], psutil.disk_usage('.').free > 0)
        subprocess.run('df . > /dev/null && cat /proc/$$/mountinfo > /dev/null && lscpu -p=cpu,core', shell=True, check=True)
    """
    assert run(jail, code) == (
        f"{psutil.cpu_count(logical=False)} {psutil.virtual_memory().total}\n"
        f"{Path('/sys/devices/system/cpu/possible').read_text()}True 2\nTrue\nTrue True\n"
        + subprocess.check_output(["lscpu", "-p=cpu,core"], text=True, env={"PATH": os.defpath})
    )
    # A program that finds a file of limits expects to read it.
    names = ["cpu.max", "memory.max", "memory.stat", "cpu/cpu.cfs_quota_us", "memory/memory.limit_in_bytes"]
    assert errno.EACCES not in errors(jail, "\n".join(f"open('/sys/fs/cgroup/{name}').read()" for name in names))


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock", *FORKED])
def test_nothing_outlives_the_executor(kind):
    before = set(psutil.Process().children(recursive=True))
    with start(kind) as executor:
        home = executor(
            "subprocess.Popen(['sleep', '300'], start_new_session=True); final_answer(os.environ['HOME'])"
        ).output
        family = set(psutil.Process().children(recursive=True)) - before
        assert "sleep" in [each.name() for each in family]
    del executor
    gc.collect()  # A template ends with its backend.
    assert psutil.wait_procs(family, PATIENCE)[1] == [] and not os.path.exists(home)


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_the_hosts_temporary_folder_does_not_change_what_works(kind, tmp_path, monkeypatch):
    awkward = tmp_path / ("a folder: " + "long" * 15)
    awkward.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    with start(kind, workdir=tmp_path) as executor:
        executor("import multiprocessing; multiprocessing.get_context('fork').Manager().shutdown()")
        assert os.listdir(awkward) == []


def test_its_own_processes_can_be_seen_and_signalled(jail):
    code = """
        import psutil, pty
        one, other = (subprocess.Popen(['sleep', '300'], start_new_session=True) for _ in range(2))
        assert {one.pid, other.pid} <= {each.pid for each in psutil.Process().children()} & {each.pid for each in psutil.process_iter()}
        print(psutil.Process(one.pid).name(), psutil.Process().memory_info().rss > 0, psutil.cpu_count() > 0)
        os.setpriority(os.PRIO_PROCESS, one.pid, 19); one.terminate(); os.killpg(other.pid, signal.SIGKILL)
        print(one.wait(), other.wait(), subprocess.run('timeout 0.01 sleep 300', shell=True).returncode)
        ours, theirs = pty.openpty(); os.write(theirs, b'terminal'); print(os.read(ours, 8).decode())
    """
    assert run(jail, code) == "sleep True True\n-15 -9 124\nterminal\n"


def test_multiprocessing_works(jail):
    code = """
        import multiprocessing.shared_memory
        with multiprocessing.get_context('fork').Pool(2) as pool, multiprocessing.get_context('fork').Manager() as manager:
            print(pool.map(abs, [-1, -2]), manager.list([3]))
        one = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
        other = multiprocessing.shared_memory.SharedMemory(one.name)
        one.buf[0] = 4; print(other.buf[0]); one.unlink()
        print(*succeeding(['multiprocessing.shared_memory.SharedMemory(one.name)']))
    """
    assert run(jail, code) == "[1, 2] [3]\n4\n\n"


def test_what_ordinary_programs_look_up_is_there(jail):
    code = """
        import getpass, grp, mimetypes, pwd
        print([each.pw_name for each in pwd.getpwall()], grp.getgrgid(os.getgid()).gr_name, getpass.getuser())
        print(pwd.getpwuid(os.getuid()).pw_dir == os.environ['HOME'], socket.gethostbyname(socket.gethostname()))
        os.system('whoami; git init -q repo && cd repo && touch a && git add a && git commit -qm a && git log --format=%an')
    """
    assert run(jail, code) == "['sandbox'] sandbox sandbox\nTrue 127.0.0.1\nsandbox\nSandbox\n"
    code = "import mimetypes, os, time; print(mimetypes.guess_type('a.xlsx'), time.tzname, os.path.realpath('/etc/localtime'))"
    assert (
        run(jail, code)
        == subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("situation", ["not root", "no namespaces"])
def test_all_of_that_holds_for_another_user_and_where_namespaces_are_blocked(situation):
    require_bubblewrap()
    require_isolation("landlock")
    if situation == "no namespaces":
        prefix, selection = WITHOUT_NAMESPACES, "landlock-4 or auto_takes"
    elif os.getuid() == 0:
        prefix = [*readable_by_all(), "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        selection = "bubblewrap or landlock-4 or landlock]"
    else:
        pytest.skip("the other tests have just run as a user who is not root")
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", selection]
    variables = {"PATH": os.environ["PATH"], "HOME": "/tmp", "REQUIRE_ISOLATION": "1"}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_auto_takes_bubblewrap_where_it_works_and_landlock_elsewhere():
    require_isolation()
    works = (
        subprocess.run("bwrap --unshare-all --unshare-user --ro-bind / / --proc /proc true", shell=True).returncode
        == 0
    )
    with BriqExecutor(backend=LocalBackend(isolation="auto")) as executor:
        assert executor.sandbox.isolation == ("bubblewrap" if works else "landlock")


@pytest.mark.parametrize(
    ("abi", "reason"), [(0, "not enabled in this kernel"), (1, "ABI 1.*needs ABI 2, from Linux 5.19")]
)
def test_with_neither_isolation_nothing_runs_and_both_reasons_are_given(abi, reason, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr("landlockpy.abi_version", lambda: abi)
    with pytest.raises(SetupError, match=f"(?s)apt install bubblewrap.*{reason}.*CommandBackend"):
        BriqExecutor(backend=LocalBackend(isolation="auto"))
