import getpass
import os
import socketserver
import subprocess
import threading

import pytest

SSHD = "/usr/sbin/sshd"


@pytest.fixture
def ssh(tmp_path):
    """The words of an ssh command that reaches a real sshd on loopback, with a home and keys of the test's own."""
    if not os.path.exists(SSHD) or (os.getuid() == 0 and not os.path.isdir("/run/sshd")):
        (pytest.fail if os.environ.get("REQUIRE_SSHD") else pytest.skip)("openssh-server is not set up")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "banner").write_text("Authorised users only.\n")
    (tmp_path / "sshd_config").write_text(f"""
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        Banner {tmp_path}/banner
        SetEnv HOME={tmp_path}/home TMPDIR={tmp_path}/tmp
        ForceCommand echo Welcome; eval "$SSH_ORIGINAL_COMMAND"
        StrictModes no
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        PermitUserRC no
    """)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):  # as inetd would, so that no port has to be guessed
            command = [SSHD, "-i", "-f", tmp_path / "sshd_config", "-E", tmp_path / "log"]
            subprocess.run(command, stdin=self.request, stdout=self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield [
            *("ssh", "-F", "none", "-p", str(server.server_address[1]), "-i", f"{tmp_path}/user"),
            *("-oIdentityAgent=none", "-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={tmp_path}/known"),
            f"{getpass.getuser()}@127.0.0.1",
        ]
        server.shutdown()
        thread.join()
