"""The interpreter that runs the code, and the paths that it needs."""

from __future__ import annotations

import csv
import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._errors import SetupError

_NOT_PACKAGES = {"", ".", "..", "/", "bin", "__pycache__", ".lock"}  # What installers leave beside them.
_PRINT_LAYOUT = """
import sys
del sys.path[0]  # It is the current folder.
import json, os, site
user_site = site.getusersitepackages() if site.ENABLE_USER_SITE else ""
print(json.dumps({
    "version": sys.version_info[:2],
    "executable": sys.executable,
    "prefix": sys.prefix,
    "base_prefix": sys.base_prefix,
    "sites": site.getsitepackages(),
    "user_site": user_site if os.path.isdir(user_site) else "",
    "path": sys.path,
}))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python and its installed packages.

    `sites` are the folders that hold nothing else, in the order of the import path. A package that was installed
    among other files, as by `pip install --target .`, is in `loose_packages`, so that those files stay hidden.
    """

    version: list[int]
    executable: str
    prefix: str
    base_prefix: str
    sites: list[str]
    loose_packages: dict[str, str]

    def paths(self) -> Iterator[str]:
        """Parts of the prefixes, never the whole: a virtual environment may be a project's own folder."""
        names = ["bin", "lib", "lib64", "include"]
        if Path(self.base_prefix, "conda-meta").is_dir():
            names += ["share", "ssl", "etc/fonts"]
        for base in (self.base_prefix, os.path.realpath(self.base_prefix)):
            yield from (os.path.join(base, name) for name in names)
        yield from (os.path.join(self.prefix, name) for name in ("bin", "pyvenv.cfg"))
        for site in self.sites:
            yield site
            yield from _linked_stores(site)


def find_interpreter(python: str) -> Interpreter:
    """Blocks. Raises `SetupError` if `python` is not a Python that we can use."""
    python = os.path.abspath(shutil.which(python) or python)
    # Our own import path also has what PYTHONPATH or a launcher has added.
    is_ours = python == os.path.abspath(sys.executable)
    return _inspect(python, tuple(map(os.path.abspath, sys.path)) if is_ours else ())


@functools.cache
def _inspect(python: str, host_path: tuple[str, ...]) -> Interpreter:
    layout = _read_layout(python)
    known_sites = list(filter(None, [layout["user_site"], *layout["sites"]]))
    sites: list[str] = []
    loose_packages: dict[str, str] = {}
    for folder in dict.fromkeys([*host_path, *layout["path"], *known_sites]):
        if folder in known_sites or Path(folder).name in ("site-packages", "dist-packages"):
            sites.append(folder)
        elif installed := _installed_names(folder):
            if set(os.listdir(folder)) <= installed | _NOT_PACKAGES:
                sites.append(folder)
            else:
                loose_packages = {name: os.path.join(folder, name) for name in installed} | loose_packages
    return Interpreter(
        layout["version"], layout["executable"], layout["prefix"], layout["base_prefix"], sites, loose_packages
    )


def _read_layout(python: str) -> dict[str, Any]:
    try:
        argv = [python, "-E", "-c", _PRINT_LAYOUT]
        output = subprocess.run(argv, capture_output=True, check=True, timeout=30).stdout
        layout: dict[str, Any] = json.loads(output.splitlines()[-1])
        version = tuple(layout["version"])
    except (OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError) as error:
        stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-2000:]
        raise SetupError(
            f"{python} does not run as Python: {stderr or error}. Check LocalBackend's python=."
        ) from None
    if version < (3, 10):
        raise SetupError(f"{python} is older than Python 3.10. Give LocalBackend a newer python=.")
    return layout


def _installed_names(folder: str) -> set[str]:
    """The names in the folder that an installer has recorded as its work."""
    names = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        for row in filter(None, csv.reader(record.read_text(errors="replace").splitlines())):
            names.add(row[0].partition("/")[0])
    return {name for name in names - _NOT_PACKAGES if os.path.exists(os.path.join(folder, name))}


@functools.cache
def _linked_stores(site: str) -> set[str]:
    """Where the packages really are, if the site holds only links to them, as with uv's symlink mode."""
    stores = {path.resolve().parents[1] for path in Path(site).glob("*.dist-info/METADATA")}
    return {str(store) for store in stores - {Path(site).resolve()}}
