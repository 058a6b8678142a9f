import functools
import os
import sys

import pytest
import smolagents.agents
from hypothesis import HealthCheck, settings

from smolagents_briq import BriqBackend, BriqExecutor, CommandBackend, LocalBackend
from smolagents_briq._backends import backoff
from smolagents_briq._backends.briq import backend as briq
from support.clock import CLOCK
from support.fake_briq import COVERAGE, Cloud
from support.helpers import local_backend, save_coverage
from support.memory_machine import MemoryMachine

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("soak", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("soak" if os.environ.get("SOAK") else "seeded")
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
for name in ("BRIQ_API_KEY", "BRIQ_API_URL"):  # no test may reach a developer's real account
    os.environ.pop(name, None)
# smolagents compiles its prompt anew for each agent and each run, which is most of what a scripted one costs.
smolagents.agents.Template = functools.cache(smolagents.agents.Template)


@pytest.fixture(scope="session", autouse=True)
def coverage_only_for_the_guest():
    """Measuring every script that a test starts would double the suite's time."""
    for name in COVERAGE:
        del os.environ[name]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def quick_retries(monkeypatch):
    """The same retries, with the pauses between them on a virtual clock."""
    monkeypatch.setattr(backoff, "clock", CLOCK)
    monkeypatch.setattr(briq.BriqSandbox, "poll_interval", 0.001)


@pytest.fixture
def cloud():
    cloud = Cloud()
    yield cloud
    cloud.close()


@pytest.fixture
def memory_cloud(quick_retries):
    cloud = Cloud(MemoryMachine)
    yield cloud
    cloud.close()


def backend_maker(kind, cloud):
    if kind == "briq":
        return lambda **options: BriqBackend(client=cloud.client(), **options)
    if kind == "command":
        return lambda **options: CommandBackend(["env"], python=sys.executable, **options)
    if kind == "local":
        return local_backend
    return lambda env=(), **options: LocalBackend(isolation="none", env=COVERAGE | dict(env), **options)


@pytest.fixture(params=["briq", "local"])
def make_backend(request, cloud):
    return backend_maker(request.param, cloud)


@pytest.fixture
def backend(make_backend):
    return make_backend()


@pytest.fixture(scope="session")
def unisolated():
    return backend_maker("none", None)


@pytest.fixture(scope="module", params=["briq", "local", "command"])
def module_backend(request):
    cloud = Cloud()
    yield backend_maker(request.param, cloud)()
    cloud.close()


@pytest.fixture(scope="module")
def module_executor(module_backend):
    with BriqExecutor(backend=module_backend, recover=True) as executor:
        yield executor


@pytest.fixture
def executor(module_executor):
    """One that recovers, shared by a module's tests, since a kernel takes a second to start."""
    module_executor.execution_timeout, module_executor.on_output = 30, None
    module_executor("pass")  # takes any late text, and any news of a restart
    yield module_executor
    if COVERAGE and module_executor.lifecycle == "ready":
        module_executor.execution_timeout, module_executor.on_output = 30, None
        save_coverage(module_executor)  # the next test may kill the kernel
