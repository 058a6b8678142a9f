"""How the kernel extends ipykernel, and how a new one comes about."""

import inspect
import os
import signal

import psutil
import pytest

from smolagents_briq import BriqExecutor, KernelDied
from smolagents_briq._guest.kernel import jupyter
from support.helpers import wait_until

OUR_OWN_NAMES = {"briq_request", "listen", "stop_listening_in_fork"}


@pytest.mark.parametrize("kind", [jupyter.Kernel, jupyter.Shell, jupyter.Publisher])
def test_each_name_that_we_override_is_still_there_upstream(kind):
    (base,) = kind.__bases__
    overrides = {name for name in vars(kind) if f" {name}" in inspect.getsource(kind)} - OUR_OWN_NAMES
    assert overrides and not [name for name in overrides if not hasattr(base, name)]


def crash(executor):
    with pytest.raises(KernelDied):
        executor("import os; os._exit(1)")


def spare_of(executor):
    kernel = psutil.Process(int(executor("import os; os.getpid()").output))
    (spare,) = [process for process in kernel.parent().children() if process != kernel]
    return spare


@pytest.fixture(scope="module")
def module_backend(unisolated):
    return unisolated()


def test_a_new_kernel_is_the_spare_with_none_of_the_codes_state_and_its_own_random_numbers(executor):
    numbers = set()
    for _ in range(3):
        spare = spare_of(executor)
        numbers.add(executor("import json, random; json.marker = 1; random.random()").output)
        crash(executor)
        assert executor("import json, os; os.getpid(), hasattr(json, 'marker')").output == f"({spare.pid}, False)"
    assert len(numbers) == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_there_is_a_new_kernel_whatever_became_of_the_spare(executor, number):
    spare = spare_of(executor)
    os.kill(spare.pid, number)
    wait_until(lambda: spare.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED))
    crash(executor)
    assert executor("1 + 1").output == "2"


def test_a_new_kernel_sees_what_was_installed_since_the_first(unisolated):
    with BriqExecutor(backend=unisolated(), recover=True) as executor:
        executor(
            "import site; open(site.getsitepackages()[0] + '/new.pth', 'w').write('import sys; sys.is_new = 1')"
        )
        crash(executor)
        assert executor("import sys; sys.is_new").output == "1"
