"""A start with cached packages, and a cold set-up in an empty environment, from this machine's package index."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time

from measure import goal, in_turns, timed

from smolagents_briq import BriqBackend, BriqExecutor, Limits, LocalBackend
from smolagents_briq._backends.briq.backend import BriqSandbox
from support.fake_briq import Cloud, ProcessMachine
from support.helpers import installer_variables

VARIABLES = {**installer_variables(), "PIP_NO_CACHE_DIR": "1"}
PACKAGES = ["scikit-learn"]  # With SciPy, it has thousands of files, and the bench session installs neither.


@contextlib.contextmanager
def empty_image():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        yield f"{folder}/bin"


def pip_alone():
    with empty_image() as image:
        command = [f"{image}/pip", "install", "--quiet", *BriqSandbox.requirements]
        return timed(lambda: subprocess.run(command, env=VARIABLES, check=True, capture_output=True))


def ours():
    with empty_image() as image:
        cloud = Cloud(functools.partial(ProcessMachine, image=f"{image}:/usr/bin:/bin"))
        started = time.perf_counter()
        with BriqExecutor(
            backend=BriqBackend(client=cloud.client(), env=VARIABLES), limits=Limits(install_timeout=300)
        ):
            return time.perf_counter() - started


def first_result(packages, backend):
    started = time.perf_counter()
    with BriqExecutor(packages, backend=backend, limits=Limits(install_timeout=300)) as executor:
        executor("1")
        return time.perf_counter() - started


def cached_start(isolation):
    """The round that warms up also fills the cache."""
    plain, caching = LocalBackend(isolation=isolation), LocalBackend(isolation=isolation, install_network=True)
    contestants = {
        "no packages": functools.partial(first_result, [], plain),
        f"{', '.join(PACKAGES)} from the cache": functools.partial(first_result, PACKAGES, caching),
    }
    plain_time, cached_time = in_turns(f"A start under {isolation}", contestants, 20, self_timed=True).values()
    goal("cached packages / none", cached_time / plain_time, at_most=1.2)


def cold_install():
    contestants = {"pip, the install alone": pip_alone, "ours on the stand-in, until the kernel is ready": ours}
    pip_time, our_time = in_turns("A cold install", contestants, 3, self_timed=True).values()
    goal("pip / ours", pip_time / our_time, at_least=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for isolation in ("bubblewrap", "landlock"):
            cached_start(isolation)
    cold_install()
