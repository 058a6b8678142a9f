"""`CommandBackend` through a real sshd, whose shell reads the words that we append."""

import os
import sys

import psutil
import pytest

from smolagents_briq import BriqExecutor, CommandBackend, Lifecycle, SetupError, TransportError
from support.helpers import wait_until

SECRET = 'it\'s "$(a secret)"\n; é'
START_A_DAEMON = "import subprocess; subprocess.Popen(['sleep', '60'], start_new_session=True).pid"


def test_a_sandbox_works_over_ssh_and_leaves_nothing(ssh, tmp_path):
    backend = CommandBackend(ssh, python=sys.executable, env={"STAGE": "a b"}, secret_env={"KEY": SECRET})
    data = os.urandom(5 * 2**20)
    with BriqExecutor(backend=backend) as executor:
        assert executor("import os; final_answer([os.environ['STAGE'], os.environ['KEY']])").output == [
            "a b",
            SECRET,
        ]
        executor.upload(data, "data")
        assert executor.download("data") == data
        daemon = psutil.Process(int(executor(START_A_DAEMON).output))
        family = psutil.Process().children(recursive=True)
        assert daemon in family and "a secret" not in str([each.cmdline() for each in family]) + repr(backend)
        assert list((tmp_path / "tmp").iterdir())
    assert executor.lifecycle is Lifecycle.DESTROYED and not daemon.is_running()
    assert not [*(tmp_path / "tmp").iterdir(), *(tmp_path / "home").iterdir()]


def test_a_lost_connection_ends_the_sandbox(ssh, tmp_path):
    with BriqExecutor(backend=CommandBackend(ssh, python=sys.executable), recover=True) as executor:
        daemon = psutil.Process(int(executor(START_A_DAEMON).output))
        (client,) = [each for each in psutil.Process().children() if each.cmdline()[: len(ssh)] == ssh]
        client.kill()
        with pytest.raises(TransportError, match=r"is gone.*'ssh' exited"):
            executor("1")
    wait_until(lambda: not daemon.is_running() and not list((tmp_path / "tmp").iterdir()))


def test_a_refused_login_is_quoted(ssh, tmp_path):
    (tmp_path / "user.pub").unlink()
    with pytest.raises(SetupError, match=r"(?s)status 255.*Permission denied"):
        BriqExecutor(backend=CommandBackend(ssh))


@pytest.mark.skipif(os.getuid() != 0, reason="only root's sshd can give a terminal to its user")
def test_a_terminal_is_refused_before_any_secret_is_sent(ssh):
    backend = CommandBackend(["ssh", "-tt", *ssh[1:]], python=sys.executable, secret_env={"KEY": SECRET})
    with pytest.raises(SetupError, match=r"^The command gives Python a terminal.*-t option.$") as caught:
        BriqExecutor(backend=backend)
    assert "KEY" not in str(caught.value)
