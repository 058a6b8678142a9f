"""Running one program as a script and as an action, to compare the two."""

import subprocess
import sys
import textwrap

from smolagents_briq import CodeError


def as_script(source, folder):
    """Whether it succeeded, and its output, with only as much of an environment as a local sandbox has."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    env = {"PATH": f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin", "HOME": str(folder), "LANG": "C.UTF-8"}
    command = [sys.executable, "-u", "script.py"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(command, cwd=folder, env=env, timeout=200, **streams)
    return result.returncode == 0, result.stdout.decode()


def as_action(source, executor):
    try:
        return True, executor(textwrap.dedent(source)).logs
    except CodeError as error:
        return False, error.logs
