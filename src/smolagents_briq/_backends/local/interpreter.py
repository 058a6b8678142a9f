"""The interpreter that runs the code, and the paths that it needs."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._errors import SetupError


@dataclass(frozen=True)
class Interpreter:
    """What `layout.py` prints when that interpreter runs it."""

    version: list[int]
    executable: str
    prefix: str
    base_prefix: str
    sites: list[str]
    user_site: str

    def paths(self) -> Iterator[str]:
        """Parts of the prefixes, never the whole: a virtual environment may be a project's own folder."""
        names = ["bin", "lib", "lib64", "include"]
        if Path(self.base_prefix, "conda-meta").is_dir():
            names += ["share", "ssl", "etc/fonts"]
        for base in (self.base_prefix, os.path.realpath(self.base_prefix)):
            yield from (os.path.join(base, name) for name in names)
        yield from (os.path.join(self.prefix, name) for name in ("bin", "pyvenv.cfg"))
        yield from filter(None, [*self.sites, self.user_site])


def find_interpreter(python: str) -> Interpreter:
    """Blocks. Raises `SetupError` if `python` is not a Python that we can use."""
    return _inspect(os.path.abspath(shutil.which(python) or python))


@functools.cache
def _inspect(python: str) -> Interpreter:
    try:
        script = str(Path(__file__).with_name("layout.py"))
        output = subprocess.run([python, "-E", script], capture_output=True, check=True, timeout=30).stdout
        interpreter = Interpreter(**json.loads(output.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-2000:]
        raise SetupError(
            f"{python} does not run as Python: {stderr or error}. Check LocalBackend's python=."
        ) from None
    if interpreter.version < [3, 10]:
        raise SetupError(f"{python} is older than Python 3.10. Give LocalBackend a newer python=.")
    return interpreter
