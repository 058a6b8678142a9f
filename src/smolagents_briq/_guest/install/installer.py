"""Installing packages: with pip, or for a cold set-up with uv where it can do as pip would."""

from __future__ import annotations

import ast
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ..._wire.text import DETAIL_CHARS, clip
from .. import processes
from .environment import RUNNER, Environment
from .projects import follow_projects

# uv gets pip's settings as variables, which keeps an index's password out of argv.
_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}
# These do not affect what is installed. With any setting that is in neither group, we use pip.
_IGNORED_SETTINGS = {
    *("timeout", "default-timeout", "retries", "cache-dir", "no-cache-dir", "progress-bar", "no-input"),
    *("disable-pip-version-check", "root-user-action", "break-system-packages", "user", "config-file"),
}
_CONFLICTS = "pip's dependency resolver does not currently take into account"
_RESOLVE = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])"


class InstallFailed(Exception):
    """The installer exited with an error, passed its deadline or was cancelled. The message has its output."""


class Installer:
    """Installs into one environment. All of its commands share one deadline, and are killed when it passes."""

    def __init__(self, environment: Environment, work: Path, timeout: float, is_stopping: Callable[[], bool]):
        self._environment = environment
        self._work = work
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._is_stopping = is_stopping

    def ensure(self, needs: list[list[str]]) -> list[str]:
        """Make all of these ready for the code to use, and return the requirements that had to be installed."""
        self._environment.link_shared()
        if installed := self.install(needs):
            follow_projects(self._environment.site, {})
        # A distribution that is present may lack a submodule, since those of others can share its package.
        doubtful = [module for module, requirement in needs if "." in module or not requirement]
        if absent := [module for module in doubtful if not self._can_import(module)]:
            raise InstallFailed(
                f"{', '.join(absent)} cannot be imported, and the name of a distribution is never guessed. List "
                "the distribution that provides it too, or its wheel. If that name has a dot, add a version, as "
                "in 'flufl.lock>=1'."
            )
        return installed

    def install(self, needs: list[list[str]]) -> list[str]:
        """Install each `[module, requirement]` of which neither is present, and return those requirements."""
        environment = self._environment
        missing = environment.missing(needs)
        for requirement in missing:
            if source := environment.hidden_source(requirement):
                raise InstallFailed(
                    f"{requirement} is an editable install of {source}, which the sandbox cannot read. Install "
                    "it without -e, or name that folder in its place and use LocalBackend(install_network=True)."
                )
        if missing:
            if not environment.has_module("pip"):
                self._run(["-m", "ensurepip"], environment.state)
            # Fetching uv pays for itself only when there is a whole kernel to install.
            if environment.has_module("ipykernel") or not self._try_uv(missing):
                self._pip(missing)
        return missing

    def reinstall(self, wheels: list[str]) -> None:
        self._pip(wheels, "--force-reinstall", "--no-deps")

    def _can_import(self, module: str) -> bool:
        if self._environment.has_module(module):
            return True
        try:  # It may have no file of its own, as six.moves has none.
            self._run(["-c", _RESOLVE, module], self._environment.state)
        except InstallFailed:
            return False
        return True

    def _pip(self, requirements: list[str], *options: str) -> None:
        quietly = ["--quiet", "--no-input", "--disable-pip-version-check"]
        output = self._run([*RUNNER, "pip", "install", *quietly, *options, "--", *requirements], self._work)
        if _CONFLICTS in output:
            self._environment.note_conflicts(clip(output[output.index(_CONFLICTS) :], DETAIL_CHARS))

    def _try_uv(self, requirements: list[str]) -> bool:
        try:
            variables = _uv_variables(self._run([*RUNNER, "pip", "config", "list"], self._work))
            if variables is None:
                return False
            # uv does not see the base's packages, and must not hide them behind other versions.
            pins = self._environment.state / "pins.txt"
            pins.write_text("".join(f"{name}=={v}\n" for name, v in self._environment.versions().items()))
            variables["UV_CONSTRAINT"] = f"{variables.get('UV_CONSTRAINT', '')} {pins}".strip()
            if not self._environment.has_module("uv"):
                self._pip(["uv"])
            options = ["--quiet", "--no-config", "--no-cache", "--index-strategy", "unsafe-best-match"]
            python = ["--python", self._environment.python]
            self._run(
                [*RUNNER, "uv", "pip", "install", *options, *python, "--", *requirements], self._work, variables
            )
        except InstallFailed:
            return False
        return True

    def _run(self, arguments: list[str], folder: Path, variables: dict[str, str] | None = None) -> str:
        state = self._environment.state
        with tempfile.TemporaryFile(dir=state) as output:
            process = subprocess.Popen(
                [self._environment.python, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=self._variables() | (variables or {}),
            )
            finished = self._wait(process)
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2**20))
            text = output.read().decode(errors="replace").strip()
        if not finished:
            raise InstallFailed(
                f"The installer did not finish in {self._timeout:g} s. Raise Limits.install_timeout, or use an "
                f"image that has the packages.\n{clip(text, DETAIL_CHARS // 2)}"
            )
        if process.returncode:
            raise InstallFailed(clip(text, DETAIL_CHARS) or processes.describe_exit(process.returncode))
        return text

    def _variables(self) -> dict[str, str]:
        variables = self._environment.variables | {"PIP_USER": "0", "TMPDIR": str(self._environment.state)}
        # Python imports from these before the runner can act, and so do the processes that pip starts.
        entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
        if kept := [each for each in entries if os.path.isabs(each) and Path(each).resolve() != self._work]:
            variables["PYTHONPATH"] = os.pathsep.join(kept)
        return variables

    def _wait(self, process: subprocess.Popen[bytes]) -> bool:
        while process.poll() is None:
            if time.monotonic() > self._deadline or self._is_stopping():
                processes.send_signal([*processes.descendants(process.pid), process.pid], signal.SIGKILL)
                process.wait()
                return False
            time.sleep(0.01)
        return True


def _uv_variables(listing: str) -> dict[str, str] | None:
    """Translate the output of `pip config list`, or return None if uv would not respect all of it."""
    variables = {}
    sections = ("global", "install", ":env:")  # each overrides the one before
    lines = [line for section in sections for line in listing.splitlines() if line.startswith(section + ".")]
    for line in lines:
        key, _, literal = line.partition("=")
        setting, value = key.partition(".")[2], ast.literal_eval(literal)
        if setting in _UV_VARIABLES:
            separator = "," if setting == "find-links" else " "
            variables[_UV_VARIABLES[setting]] = separator.join(value.split())
        elif setting not in _IGNORED_SETTINGS:
            return None
    return variables
