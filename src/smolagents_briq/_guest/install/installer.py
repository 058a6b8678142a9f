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
from .environment import Environment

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
_FIXED_VARIABLES = {"PIP_USER": "0", "PYTHONSAFEPATH": "1"}  # the code's own files must not shadow pip's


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
                self._run(["ensurepip"])
            # Fetching uv pays for itself only when there is a whole kernel to install.
            if environment.has_module("ipykernel") or not self._try_uv(missing):
                self._pip(missing)
        return missing

    def reinstall(self, wheels: list[str]) -> None:
        self._pip(wheels, "--force-reinstall", "--no-deps")

    def _pip(self, requirements: list[str], *options: str) -> None:
        # The check for conflicts only prints a warning, which nobody would see, and can take half of pip's time.
        quietly = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
        self._run(["pip", "install", *quietly, *options, "--", *requirements])

    def _try_uv(self, requirements: list[str]) -> bool:
        try:
            variables = _uv_variables(self._run(["pip", "config", "list"]))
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
            self._run(["uv", "pip", "install", *options, *python, "--", *requirements], variables)
        except InstallFailed:
            return False
        return True

    def _run(self, arguments: list[str], variables: dict[str, str] | None = None) -> str:
        state = self._environment.state
        with tempfile.TemporaryFile(dir=state) as output:
            process = subprocess.Popen(
                [self._environment.python, "-m", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._work,
                env=self._environment.variables | _FIXED_VARIABLES | {"TMPDIR": str(state)} | (variables or {}),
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
