"""`CommandBackend` behind commands that stay on this machine."""

import os
import re
import shlex
import signal
import sys
import threading
import time
import venv

import anyio
import psutil
import pytest

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    CommandBackend,
    ExecutorError,
    Lifecycle,
    Limits,
    SetupError,
    TransportError,
    _cli,
)
from smolagents_briq._backends.command import sandbox
from smolagents_briq._core import channel
from support.fake_briq import COVERAGE
from support.helpers import ROOT, installer_variables, is_alive, require_isolation, run_script, until, wait_until

START_A_DAEMON = "import subprocess; subprocess.Popen(['sleep', '60'], start_new_session=True).pid"


def shell(script):
    """A command that runs the script, in which "$@" is what we append."""
    return ["sh", "-c", script, "sh"]


@pytest.fixture
def here(tmp_path):
    """Makes backends whose files go to the test's own folder, which must be empty afterwards."""
    (tmp_path / "tmp").mkdir()

    def make(command=("env",), python=sys.executable, env=(), **options):
        env = {**COVERAGE, "TMPDIR": str(tmp_path / "tmp"), **dict(env)}
        return CommandBackend(command, python=python, env=env, **options)

    yield make
    assert not list((tmp_path / "tmp").glob("smolagents-*"))


def test_only_the_variables_that_are_named_go_in(here, monkeypatch):
    for name in ("MODEL_KEY", "PASSED_ON", "STAGE"):
        monkeypatch.setenv(name, "the host's")
    command = shell('test -n "$(printenv MODEL"_"KEY)" && exec env PASSED_ON="$PASSED_ON" THERE=1 "$@"')
    with BriqExecutor(backend=here(command, env={"STAGE": "test"})) as executor:
        found = executor("import os; final_answer(dict(os.environ))").output
    assert [found.get(name) for name in ("MODEL_KEY", "PASSED_ON", "THERE", "STAGE")] == [
        *(None, "the host's", "1", "test")
    ]
    assert "MODEL_KEY" not in str(found)


def test_the_words_survive_two_shells_and_much_noise(here, tmp_path):
    python = tmp_path / "my $(python) 'here'"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    noise = "head -c 300000 /dev/zero; head -c 300000 /dev/zero >&2"
    with BriqExecutor(backend=here(shell(f'{noise}; sh -c "eval $*"'), python)) as executor:
        assert executor("import sys; final_answer(sys.base_prefix)").output == sys.base_prefix


@pytest.mark.parametrize(
    ("command", "python", "message"),
    [
        (["no-such-command"], "python3", "'no-such-command' could not be run: No such file"),
        (shell("echo 'No such image' >&2; exit 125"), "python3", "status 125.\nNo such image"),
        (shell("echo 'Failed' >&2; sleep 2 & exit 1"), "python3", "status 1.\nFailed"),
        (shell('"$@" </dev/null'), "python3", "keep standard input attached"),
        (shell("yes Welcome"), "python3", "printed over 1,048,576 bytes"),
        (["env"], "no-such-python", "status 127.\n.*no-such-python"),
        (["env"], "no such python", "there is no program 'no such python'"),
    ],
)
def test_a_command_that_fails_is_quoted(here, command, python, message):
    with pytest.raises(SetupError, match=message):
        BriqExecutor(backend=here(command, python))


def test_a_guest_that_fails_is_quoted_without_its_secrets(here, tmp_path):
    (tmp_path / "a python").write_text('#!/bin/sh\necho "Bad key $KEY" >&2; rm -r "$(dirname "$HOME")"; exit 3')
    (tmp_path / "a python").chmod(0o755)
    with pytest.raises(SetupError, match=r"status 3.\nBad key \*\*\*$"):
        BriqExecutor(backend=here(python=tmp_path / "a python", secret_env={"KEY": "hunter2"}))


def test_a_command_that_waits_for_a_password_is_quoted_and_ended(here, tmp_path):
    command = shell(
        f"trap '' TERM; printf Password: >&2; sleep 90 & echo $! >{tmp_path}/pid; cat >{tmp_path}/heard"
    )
    backend = here(command, secret_env={"KEY": "hunter2"})
    with pytest.raises(SetupError, match=r"create_timeout.*\nPassword:"):
        BriqExecutor(backend=backend, limits=Limits(create_timeout=1.5, cleanup_timeout=2))
    assert "hunter2" not in (tmp_path / "heard").read_text()
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


@pytest.mark.anyio
async def test_a_cancelled_start_ends_the_command(here, tmp_path):
    pid = tmp_path / "pid"
    executor = AsyncBriqExecutor(backend=here(shell(f"echo $$ >{pid}.new; mv {pid}.new {pid}; exec sleep 60")))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(executor.start)
        await until(pid.exists)
        tasks.cancel_scope.cancel()
    await executor.aclose()
    assert executor.lifecycle is Lifecycle.DESTROYED and not is_alive(int(pid.read_text()))


def test_destroyed_means_that_the_command_has_exited(here, tmp_path):
    threads = set(threading.enumerate())
    backend = here(shell(f'echo $$ >{tmp_path}/pid; "$@"; exec sleep 60'))
    with BriqExecutor(backend=backend, limits=Limits(cleanup_timeout=3)) as executor:
        assert executor.sandbox.id.startswith("command-")
    assert executor.lifecycle is Lifecycle.DESTROYED and not is_alive(int((tmp_path / "pid").read_text()))
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def command_of(executor):
    """The child of ours below which the executor's kernel runs."""
    kernel = psutil.Process(int(executor("import os; os.getpid()").output))
    (command,) = set(kernel.parents()) & set(psutil.Process().children())
    return command


def test_a_close_waits_for_a_slow_clean_up(here, monkeypatch):
    monkeypatch.setattr(sandbox, "_EXIT_GRACE", 0.01)
    monkeypatch.setattr("smolagents_briq._backends.command.process._TERMINATE_GRACE", 0.2)
    with BriqExecutor(backend=here()) as executor:
        watchdog = command_of(executor)
        watchdog.suspend()
        threading.Timer(1, watchdog.resume).start()


def test_a_clean_up_that_does_not_end_is_an_error_that_names_the_folder(tmp_path):
    backend = CommandBackend(["env"], python=sys.executable, env={"TMPDIR": str(tmp_path)})
    executor = BriqExecutor(backend=backend, limits=Limits(cleanup_timeout=4))
    command_of(executor).suspend()
    with pytest.raises(ExecutorError) as caught:
        executor.cleanup()
    assert list(tmp_path.glob(re.search(r"Remove (smolagents-\S+),", str(caught.value))[1]))
    executor.cleanup()
    assert executor.lifecycle is Lifecycle.DESTROYED


def test_both_ends_notice_a_silent_connection_and_neither_takes_idleness_for_one(
    here, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(sandbox, "_KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(sandbox, "_SILENCE_SECONDS", 2)
    monkeypatch.setattr(channel, "_LONGEST_WAIT", 0.1)
    with BriqExecutor(backend=here(shell('cat | "$@" | cat')), recover=True) as executor:
        time.sleep(2.5)  # The idle time is the subject.
        for process in command_of(executor).children():
            if process.name() == "cat":
                process.suspend()
        monkeypatch.setattr(channel, "_SLACK", 0.1)
        with pytest.raises(TransportError, match="'sh' has gone silent"):
            executor("1")
        wait_until(lambda: not list((tmp_path / "tmp").iterdir()))
    assert "was cut off" in caplog.text


def test_the_documented_containers_keep_the_stream_out_of_their_logs():
    commands = re.findall(r'\["(?:docker|podman)", "run".*?\]', (ROOT / "docs/command.md").read_text())
    assert len(commands) == 2 and all("--log-driver=none" in command for command in commands)


@pytest.mark.parametrize("victim", ["the supervisor", "the command"])
def test_a_guest_that_is_killed_still_leaves_nothing(here, victim):
    with BriqExecutor(backend=here()) as executor:
        daemon = psutil.Process(int(executor(START_A_DAEMON).output))
        executor("import os; os.mkdir('locked', 0)")
        command = command_of(executor)
        if victim == "the command":
            command.send_signal(signal.SIGTERM)
        else:
            command.children()[0].kill()
        with pytest.raises(TransportError, match="supervisor was killed by signal 9"):
            executor("import time; time.sleep(20)")
    assert not is_alive(daemon.pid)


def test_the_hosts_side_needs_nothing_that_windows_lacks():
    script = """
        import os, signal, socket, sys
        import psutil, smolagents, anyio._backends._asyncio

        for name in ("fcntl", "resource", "termios", "pwd", "grp", "pty"):
            sys.modules[name] = None
        for name in ("fork", "register_at_fork", "killpg", "getsid", "getuid", "O_NOFOLLOW", "O_DIRECTORY", "O_NONBLOCK"):
            delattr(os, name)
        del signal.SIGHUP, signal.SIGKILL, socket.send_fds, socket.recv_fds
        from smolagents_briq import BriqExecutor, CommandBackend

        with BriqExecutor(backend=CommandBackend(["env"], python=sys.executable)) as executor:
            executor.upload(b"42", "file")
            print(executor("open('file').read()").output)
    """
    assert run_script(script)[0] == "'42'\n"


@pytest.mark.index
def test_what_is_missing_is_installed(here, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    for each in os.scandir(os.path.dirname(psutil.__path__[0])):  # all but one, since a whole set-up is slow
        if not each.name.startswith("jupyter_client"):
            (packages / each.name).symlink_to(each.path)
    backend = here(python=tmp_path / "bare/bin/python", env=installer_variables())
    with BriqExecutor(backend=backend, limits=Limits(install_timeout=200)) as executor:
        assert (
            executor("import sys, jupyter_client; jupyter_client.__file__.startswith(sys.prefix)").output == "True"
        )
    assert not list(packages.glob("jupyter_client*"))


def test_the_check_command_says_which_isolation_it_got(capsys):
    require_isolation("landlock")
    assert _cli.main(["check", "--isolation", "auto"]) == 0
    assert re.search(r"isolation in use is (bubblewrap|landlock)", capsys.readouterr().out)


def test_the_check_command_takes_a_command_or_an_isolation(capsys):
    assert _cli.main(["check", "--command", f"env 'PATH={os.path.dirname(sys.executable)}:/bin'"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 7 and "sandbox command-" in lines[-1]
    for arguments, message in (
        (["--command", "env", "--local"], "Choose one"),
        (["--command", ""], "must start with a program"),
        (["--isolation", "chroot"], "isolation must be"),
    ):
        assert _cli.main(["check", *arguments]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("ssh worker", {}, "list of words"),
        (None, {}, "list of words"),
        ([], {}, "start with a program"),
        (["ssh", 22], {}, "must be a str or a path"),
        (["ssh", "a\0"], {}, "NUL"),
        (["env"], {"python": ""}, "python must be"),
        (["env"], {"python": None}, "python must be"),
        (["env"], {"env": {"A": "1"}, "secret_env": {"A": "2"}}, "in both"),
    ],
)
def test_a_bad_argument_is_refused(command, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CommandBackend(command, **options)
