"""Unpack the guest in a temporary folder at the far end of a command, and start it.

The host types this file at Python's prompt as one line, which a terminal would cut at 4,096 characters.
"""

import binascii
import json
import os
import shutil
import site
import sys
import tempfile
from importlib.util import MAGIC_NUMBER, cache_from_source

READY = b"\0smolagents-briq boot\0"
HAS_TERMINAL = b"\0smolagents-briq terminal\0"
HOST_VARIABLES = "SMOLAGENTS_BRIQ_HOST_VARIABLES"  # names what the command may have let through from the host


def main() -> None:
    if os.isatty(0):  # A message from here would be lost in the terminal's echo of this file.
        os.write(1, HAS_TERMINAL)
        sys.exit(1)
    if sys.version_info[:2] < (3, 10):  # noqa: UP036 (this is the far end's Python)
        sys.exit("The Python there is older than 3.10. Name a newer one with python=.")
    os.write(1, MAGIC_NUMBER.hex().encode() + READY)  # which tells the host whether we can use its bytecode
    try:
        _start(**json.loads(_read(int.from_bytes(_read(8), "big"))))
    except Exception as error:  # or Python would go back to its prompt
        sys.exit("The guest could not be started: " + str(error))


def _read(size: int) -> bytes:
    """Read no further, since what follows is for the supervisor."""
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            raise EOFError("the host has hung up")
        data += chunk
    return data


def _start(
    name: str,
    python: str,
    files: "dict[str, str]",
    bytecode: "dict[str, str]",
    variables: "dict[str, str]",
    options: str,
) -> None:
    executable = shutil.which(os.path.expanduser(python or sys.executable))
    if executable is None:
        raise FileNotFoundError("there is no program " + repr(python))
    executable = os.path.abspath(executable)
    root = os.path.realpath(tempfile.mkdtemp(prefix=name + "-", dir=variables.get("TMPDIR")))
    try:
        os.chdir(root)
        for path, source in files.items():
            _write("guest/" + path, source.encode())
        for path, encoded in bytecode.items():
            _write(cache_from_source("guest/" + path), binascii.a2b_base64(encoded))
        command = [executable, root + "/guest/_guest/__main__.py", "watchdog", "stream", "work", options]
        os.execve(executable, command, {**_environment(root), **variables})
    finally:
        shutil.rmtree(root)


def _write(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)


def _environment(root: str) -> "dict[str, str]":
    """The code gets a home of its own, and keeps the packages and the pip settings of the real one."""
    inherited = [HOST_VARIABLES, *os.environ.get(HOST_VARIABLES, "").split()]
    variables = {name: value for name, value in os.environ.items() if name not in inherited}
    variables.setdefault("LANG", "C.UTF-8")
    variables.update(HOME=root + "/home", TMPDIR=root + "/tmp", PYTHONUSERBASE=site.getuserbase())
    for path in map(os.path.expanduser, ["~/.config/pip/pip.conf", "~/.pip/pip.conf"]):
        if os.path.exists(path):
            variables.setdefault("PIP_CONFIG_FILE", path)
    return variables
