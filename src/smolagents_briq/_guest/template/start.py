"""Makes the folders and the environment that a sandbox would have, and starts the template as its kernel would."""

from __future__ import annotations

import fcntl
import os
import select
import sys
from pathlib import Path

from ..install.environment import Environment
from ..supervisor.folders import Folders
from ..supervisor.options import Options


def main(work: str, *limits: str) -> None:
    # The host says nothing until the template is ready. So SIGIO, which ends a process, means that it has gone.
    control = os.dup(0)
    fcntl.fcntl(control, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(control, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([control], [], [], 0)[0]:
        return
    os.set_inheritable(control, True)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2, 1)
    folders = Folders(Path.cwd(), work, Options())
    environment = Environment(folders.state)
    os.chdir(folders.state)
    arguments = ["template.server", str(control), str(folders.work), *limits]
    os.execve(environment.python, [environment.python, sys.argv[0], *arguments], environment.variables)
