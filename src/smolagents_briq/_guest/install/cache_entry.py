"""The installer of `LocalBackend(install_network=True)`. It runs in a sandbox of its own, which has the network.

It is given the packages that the code's sandbox has so far, read-only. If anything is missing, it leaves a copy
of them with the additions in the folder `result`. It ends when its standard input does.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from .. import processes
from .environment import SHARED_PACKAGES, Environment
from .installer import Installer, InstallFailed
from .projects import follow_projects


def main(folder: str) -> None:
    processes.become_supervisor()
    host_has_gone = threading.Event()
    threading.Thread(target=_watch_host, args=(host_has_gone,), daemon=True).start()
    try:
        _install(Path(folder), host_has_gone)
    except InstallFailed as error:
        sys.exit(str(error))
    finally:
        processes.kill_descendants(os.getpid())  # Nothing that a build started may change the result later.


def _watch_host(host_has_gone: threading.Event) -> None:
    os.read(0, 1)
    host_has_gone.set()


def _install(folder: Path, host_has_gone: threading.Event) -> None:
    request = json.loads((folder / "request.json").read_text())
    present = Environment(folder / "present")
    if not present.missing(request["needs"]):
        return
    own_files = [path.relative_to(present.root) for path in present.root.rglob("*") if not path.is_dir()]
    if os.path.isdir(so_far := os.environ.pop(SHARED_PACKAGES)):
        shutil.copytree(so_far, folder / "new" / present.root.name, symlinks=True)
    environment = Environment(folder / "new")
    environment.take_conflicts()  # Those of the packages so far have been reported.
    installer = Installer(environment, environment.state, request["timeout"], host_has_gone.is_set)
    copied = _files_in(request["originals"])
    installer.install(request["needs"])
    for path in _files_in(request["originals"]) - copied:  # The originals lack what a build has left in the copies.
        path.unlink()
    # pip skips a wheel whose version is installed already, though its contents may have changed.
    if wheels := [
        each for each in request["wheels"] if present.has_distribution(Path(each).name.partition("-")[0])
    ]:
        installer.reinstall(wheels)
    follow_projects(environment.site, request["originals"])
    for path in own_files:
        (environment.root / path).unlink(missing_ok=True)
    for script in (environment.root / "bin").iterdir():
        _use_python_on_path(script, environment.python)
    environment.root.rename(folder / "result")


def _files_in(folders: Iterable[str]) -> set[Path]:
    return {path for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def _use_python_on_path(script: Path, python: str) -> None:
    """A script names the Python that installed it, which no other sandbox has."""
    if script.is_symlink() or not script.is_file():
        return
    text, path = script.read_bytes(), os.fsencode(python)
    if text.startswith(b"#!") and path in text:
        # For a long path, or one with spaces, the first line names /bin/sh and the second has the path.
        script.write_bytes(text.replace(b"#!" + path, b"#!/usr/bin/env python", 1).replace(path, b"python", 1))
