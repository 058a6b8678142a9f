import sys
import types

import pytest

from support.briq_server import BriqServer


@pytest.fixture
def install_sdk(monkeypatch):
    return lambda make: monkeypatch.setitem(sys.modules, "briq_cloud", types.SimpleNamespace(Briq=make))


@pytest.fixture
def server(memory_cloud, install_sdk, monkeypatch):
    """The memory cloud as the environment's account: the SDK reaches it, and so does the listing."""
    install_sdk(memory_cloud.client)
    with BriqServer(memory_cloud) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
