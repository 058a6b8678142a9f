"""What we are measured against. Each is a context manager that gives something to call with code."""

import contextlib
import secrets
import socket
import subprocess
import sys
import time

import requests
from jupyter_client.manager import KernelManager
from smolagents import AgentLogger
from smolagents.remote_executors import DockerExecutor, RemotePythonExecutor, _create_kernel_http

from smolagents_briq import BriqExecutor, CommandBackend, LocalBackend
from support.fake_briq import Cloud

RUN_FROM_A_FILE = """
import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file="kernel.json")
client.load_connection_file()
client.start_channels()
client.wait_for_ready(30)
client.execute_interactive(open("action.py").read())
"""
START_A_KERNEL = """
python3 -m ipykernel -f $PWD/kernel.json </dev/null >/dev/null 2>&1 &
until [ -s kernel.json ]; do sleep 0.01; done
"""


@contextlib.contextmanager
def raw_kernel():
    """A jupyter_client round trip, until the kernel is idle: the floor."""
    manager = KernelManager()
    manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(30)
        yield lambda code: client.execute_interactive(code, output_hook=lambda message: None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def docker_path():
    """smolagents' own DockerExecutor, on a kernel gateway on loopback in place of its container."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, address = secrets.token_hex(), f"127.0.0.1:{port}"
    options = [f"--KernelGatewayApp.{each}" for each in ("ip=127.0.0.1", f"port={port}", f"auth_token=t{token}")]
    with subprocess.Popen([sys.executable, "-m", "kernel_gateway", *options], stderr=subprocess.DEVNULL) as gateway:
        try:
            _wait_for(f"http://{address}/api")
            executor = DockerExecutor.__new__(DockerExecutor)
            RemotePythonExecutor.__init__(executor, [], AgentLogger(level=-1))
            kernel = _create_kernel_http(f"http://{address}/api/kernels?token=t{token}", executor.logger)
            executor.ws_url = f"ws://{address}/api/kernels/{kernel}/channels?token=t{token}"
            executor.installed_packages = ["numpy", "PIL"]  # in its favour: it would call pip on every run
            yield executor
        finally:
            gateway.terminate()


def _wait_for(url):
    for _ in range(1500):  # more often than its own once a second, which is in its favour
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(url, timeout=5)
        time.sleep(0.02)
    raise TimeoutError(url)


@contextlib.contextmanager
def stand_in(latency=0.0):
    with contextlib.closing(Cloud(latency=latency)) as cloud:
        yield cloud, cloud.client().create_sandbox()


@contextlib.contextmanager
def manner_of_0_1_0(latency=0.0):
    """Our own few lines: upload a file, start Python, import jupyter_client, wait for ready, run."""
    with stand_in(latency) as (cloud, sandbox):

        def run(code):
            sandbox.write_file(f"{cloud.machine.root}/work/action.py", code.encode())
            assert sandbox.exec(["python3", "-c", RUN_FROM_A_FILE]).exit_code == 0

        sandbox.exec(START_A_KERNEL)
        yield run


def ours_locally(isolation="bubblewrap", **options):
    return BriqExecutor(backend=LocalBackend(isolation=isolation), **options)


def ours_behind_a_command(**options):
    """Behind `env`, which adds no cost of its own and no isolation."""
    return BriqExecutor(backend=CommandBackend(["env"], python=sys.executable), **options)


@contextlib.contextmanager
def ours_on_briq(latency=0.0, **options):
    with (
        contextlib.closing(Cloud(latency=latency)) as cloud,
        BriqExecutor(client=cloud.client(), **options) as executor,
    ):
        yield executor
