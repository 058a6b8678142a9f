"""Unpack the guest in a briq sandbox, start the supervisor unless one runs, and relay a first message.

The host pipes this file to `python3 -I -`, followed by a call of `main`. Repeating it is harmless.
"""

import base64
import fcntl
import json
import os
import py_compile
import runpy
import socket
import subprocess
import sys
import time

RELAY = "guest/_backends/briq/relay.py"
OPTIONS = '{"reports_usage": true}'


def main(name: str, files: "dict[str, str]", message: str) -> None:
    if sys.version_info[:2] < (3, 10):  # noqa: UP036 (this is the image's Python)
        sys.exit("The image's python3 is older than 3.10. Use a newer image.")
    home = os.path.realpath(os.path.expanduser("~/." + name))  # on the disk, which outlasts a cold boot
    work = os.getcwd() if os.getcwd() != "/" else home + "/work"
    os.makedirs(home, 0o700, exist_ok=True)
    os.chdir(home)
    os.makedirs("spool", exist_ok=True)
    while not (_is_listening() or _start_supervisor(files, work)):
        time.sleep(0.02)  # another boot holds the lock, and is about to listen
    print(json.dumps([home, sys.executable]), flush=True)
    try:
        runpy.run_path(RELAY + "c")["send"](0, base64.b64decode(message))
    except SystemExit:
        with open("supervisor.log", errors="replace") as log:
            sys.exit("The supervisor did not start:\n" + log.read()[-4000:])


def _is_listening() -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex("supervisor") == 0


def _start_supervisor(files: "dict[str, str]", work: str) -> bool:
    with open("lock", "w") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the supervisor inherits it, for life
        except BlockingIOError:
            return False
        for path, source in files.items():
            os.makedirs(os.path.dirname("guest/" + path), exist_ok=True)
            with open("guest/" + path, "w", encoding="utf-8") as file:
                file.write(source)
        py_compile.compile(os.path.abspath(RELAY), RELAY + "c", doraise=True)
        if os.path.exists("supervisor"):
            os.unlink("supervisor")
        listener.bind("supervisor")
        listener.listen()  # here, so that the first message can queue while the supervisor starts
        with open("supervisor.log", "w") as log:
            subprocess.Popen(
                [sys.executable, "guest/_guest/__main__.py", "supervisor.server", "listen", work, OPTIONS],
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        return True
