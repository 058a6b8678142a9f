"""Cold set-up in an empty environment, with no cache, from this machine's package index."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time

from measure import goal, in_turns, timed

from smolagents_briq import BriqBackend, BriqExecutor, Limits
from smolagents_briq._backends.briq.backend import BriqSandbox
from support.fake_briq import Cloud, ProcessMachine
from support.helpers import installer_variables

VARIABLES = {**installer_variables(), "PIP_NO_CACHE_DIR": "1"}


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


if __name__ == "__main__":
    contestants = {"pip, the install alone": pip_alone, "ours on the stand-in, until the kernel is ready": ours}
    pip_time, our_time = in_turns("A cold install", contestants, 3, self_timed=True).values()
    goal("pip / ours", pip_time / our_time, at_least=3)
