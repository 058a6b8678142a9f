import copy
import functools
import importlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyio
import psutil
import pytest
from smolagents import CodeAgent

from smolagents_briq import LocalBackend
from smolagents_briq.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
PATIENCE = 60  # for what should come at once; only a failing test waits this long

# For an async test that starts kernels, where nothing depends on which loop drives which backend.
on_one_loop_each = pytest.mark.parametrize(
    ("anyio_backend", "make_backend"), [("trio", "briq"), ("asyncio", "local")], indirect=True
)

# The start of a script that uses the stand-in, and says at its exit how many sandboxes are left.
IN_MEMORY = """
from support.fake_briq import Cloud, Held
from support.memory_machine import MemoryMachine
from smolagents_briq import AsyncBriqExecutor, BriqExecutor
import atexit, threading
cloud = Cloud(MemoryMachine)
atexit.register(lambda: print("left", len(cloud.machines)))
"""


def agent_for(executor, *actions, **options):
    options = {"tools": [], "model": ScriptedModel(*actions), "verbosity_level": -1, **options}
    if not options.get("use_structured_outputs_internally"):
        options.setdefault("prompt_templates", copy.deepcopy(_default_prompts()))
    return CodeAgent(executor=executor, **options)


@functools.cache
def _default_prompts():
    """Parsing them is most of what it costs to make an agent."""
    return CodeAgent([], ScriptedModel()).prompt_templates


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110 (threads and processes make it true)
            await anyio.sleep(0.005)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_script(source, *arguments, **options):
    env = {**os.environ, "PYTHONPATH": f"{ROOT}/tests:{ROOT}/docs/examples", **options.pop("env", {})}
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def run_script(source, *arguments, **options):
    with start_script(source, *arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return stdout, stderr


def run_as_nobody(script):
    """The output of a script that runs as a user who is not root."""
    require_bubblewrap()
    command = [sys.executable, "-c", textwrap.dedent(script)]
    if os.getuid() == 0:
        give_up_root = "import os, smolagents_briq; os.setgid(65534); os.setuid(65534)\n"
        command = [*readable_by_all(), sys.executable, "-c", give_up_root + textwrap.dedent(script)]
    env = {"PATH": os.environ["PATH"], "HOME": "/tmp"}
    result = subprocess.run(command, capture_output=True, text=True, cwd="/", env=env, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result.stdout


def readable_by_all():
    """A prefix under which root's processes can give up root, and still read this interpreter and project."""
    command, opened = ["bwrap", "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp"], {Path("/tmp")}
    for path in map(Path, (sys.base_prefix, sys.prefix, ROOT)):
        for parent in reversed(path.parents):
            if parent not in opened:
                opened.add(parent)
                command += ["--dir" if parent.stat().st_mode & 1 else "--tmpfs", parent]
        command += ["--ro-bind", path, path]
    return command


def save_coverage(executor):
    """A kernel is ended by SIGKILL, so one whose coverage is measured has to save it beforehand."""
    executor("if 'coverage' in __import__('sys').modules: __import__('coverage').Coverage.current().save()")


def is_forked(executor):
    """Whether its kernel is a fork of a template."""
    return executor("'template.server' in open('/proc/self/cmdline').read()").output == "True"


def installer_variables():
    """This machine's way to its package index, which a sandbox gets only by name."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_CERT_"))}
    if os.path.isdir(variables.get("PIP_FIND_LINKS", "")):  # The code cannot read a folder of the host's.
        del variables["PIP_FIND_LINKS"]
    return variables


def local_backend(**options):
    """An isolated backend: bubblewrap or else Landlock, unless TEST_ISOLATION names one."""
    isolation = os.environ.get("TEST_ISOLATION") or ("bubblewrap" if _has_bubblewrap() else "landlock")
    require_isolation(isolation)
    return LocalBackend(isolation=isolation, **options)


def require_isolation(name="auto"):
    """Skip the test if this machine cannot provide it, or fail where REQUIRE_ISOLATION is set."""
    if name in ("auto", "bubblewrap") and _has_bubblewrap():
        return
    if name == "none" or (name in ("auto", "landlock") and landlock_abi() >= 2):
        return
    (pytest.fail if os.environ.get("REQUIRE_ISOLATION") else pytest.skip)(f"isolation={name!r} does not work here")


def require_bubblewrap():
    require_isolation("bubblewrap")


def landlock_abi():
    return importlib.import_module("landlockpy").abi_version() if sys.platform == "linux" else 0


@functools.cache
def _has_bubblewrap():
    command = "bwrap --unshare-all --unshare-user --ro-bind / / --proc /proc true"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0
