"""`on_event`: what it is told, and that it can harm no run."""

import dataclasses
import json
import threading
import time

import anyio
import pytest

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    CodeError,
    Event,
    ExecutionTimeout,
    ExecutorUnusable,
    SetupError,
)
from smolagents_briq._core import events, provisioning
from smolagents_briq._core.events import EventQueue
from support.helpers import PATIENCE, until, wait_until
from support.tools import Host

SECRET = "a-secret-of-some-length"


def facts(trail, *kinds):
    return [
        (event.kind, {name: value for name, value in event.details.items() if name != "seconds"})
        for event in trail
        if event.kind in kinds
    ]


def test_a_life_is_told_in_order(make_backend):
    trail, began = [], time.time()
    backend = make_backend(secret_env={"KEY": SECRET}, env={"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"})
    with BriqExecutor(["anyio"], backend=backend, host_tools=["host"], on_event=trail.append) as executor:
        sandbox_id = executor.sandbox.id
        executor.send_tools({"host": Host(lambda x: 1 / x)})
        executor(f"host(2)  # {SECRET}")
        with pytest.raises(CodeError):
            executor("host(x=0)")
        executor.install_packages(["anyio>=4"])
        with pytest.raises(SetupError):
            executor.install_packages(["./no-such-folder"])
        executor.execution_timeout = 0.05
        with pytest.raises(ExecutionTimeout):
            executor("while True: pass")
    assert facts(trail, "state", "action", "tool", "install") == [
        ("install", {"packages": ["anyio"], "outcome": "ok"}),
        ("state", {"old": "creating", "new": "ready", "cause": "started"}),
        ("tool", {"name": "host", "arguments": {"x": 2}, "outcome": "ok"}),
        ("action", {"code": "host(2)  # ***", "outcome": "ok"}),
        ("tool", {"name": "host", "arguments": {"x": 0}, "outcome": "ZeroDivisionError"}),
        ("action", {"code": "host(x=0)", "outcome": "CodeError"}),
        ("install", {"packages": ["anyio>=4"], "outcome": "ok"}),
        ("install", {"packages": ["./no-such-folder"], "outcome": "SetupError"}),
        ("state", {"old": "ready", "new": "poisoned", "cause": "timed_out"}),
        ("action", {"code": "while True: pass", "outcome": "ExecutionTimeout"}),
        ("state", {"old": "poisoned", "new": "destroyed", "cause": "destroy_confirmed"}),
    ]
    assert {event.sandbox_id for event in trail} == {sandbox_id}
    assert began <= trail[0].time <= trail[-1].time <= time.time()
    assert trail[-2].details["seconds"] >= 0.05


def test_a_tools_arguments_are_cut_and_ready_for_json(unisolated):
    trail = []
    backend = unisolated(secret_env={"KEY": SECRET})
    cases = {
        "[1, 'a', None, {'b': (True, 0.5)}]": [1, "a", None, {"b": [True, 0.5]}],
        "{(1, 2): b'x', 3: float('nan'), 'big': 10**100}": {"[1, 2]": "<bytes>", "3": "nan", "big": "<int>"},
        "'x' * 10**6": "x" * 1992 + "...",
        "'x' * 1985 + os.environ['KEY'] * 9": "x" * 1985 + "*" * 7 + "...",
        "[0] * 10**5": [0] * 249 + ["..."],
        "dict.fromkeys(range(10**4))": {**dict.fromkeys(map(str, range(125))), "...": "..."},
    }
    with BriqExecutor(backend=backend, host_tools=["host"], on_event=trail.append) as executor:
        executor.send_tools({"host": Host(lambda x: None)})
        for argument in cases:
            executor(f"import os; host({argument})")
    assert [details["arguments"]["x"] for _, details in facts(trail, "tool")] == list(cases.values())
    assert json.dumps([dataclasses.asdict(event) for event in trail], allow_nan=False)


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_callback_that_raises_is_logged_once_and_still_told(memory_cloud, caplog, error):
    def on_event(event):
        kinds.append(event.kind)
        raise error

    kinds = []
    with BriqExecutor(client=memory_cloud.client(), on_event=on_event) as executor:
        executor("1")
    assert kinds == ["state", "action", "state", "state"]
    assert caplog.text.count("on_event failed") == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_callback_that_hangs_holds_up_nothing_and_misses_nothing(memory_cloud, monkeypatch, caplog, is_async):
    async def awaiting(event):
        await until(go_on.is_set)
        kinds.append(event.kind)

    monkeypatch.setattr(provisioning, "_DELIVERY_SECONDS", 0.01)
    go_on, kinds = threading.Event(), []
    on_event = awaiting if is_async else lambda event: go_on.wait(PATIENCE) and kinds.append(event.kind)
    with BriqExecutor(client=memory_cloud.client(), on_event=on_event) as executor:
        executor("1")
    assert (executor.lifecycle, kinds) == ("destroyed", []) and "on_event is slow" in caplog.text
    go_on.set()
    wait_until(lambda: kinds == ["state", "action", "state", "state"])


@pytest.mark.parametrize("cue", ["ok", "poisoned"])
def test_a_callback_can_close_its_executor(memory_cloud, caplog, cue):
    def on_event(event):
        if cue in event.details.values():
            executor.cleanup()
        kinds.append(event.kind)

    kinds = []
    with BriqExecutor(client=memory_cloud.client(), on_event=on_event) as executor:
        executor("echo 1")
        wait_until(lambda: cue == "poisoned" or executor.lifecycle == "destroyed")
    assert kinds == ["state", "action", "state", "state"] and "on_event" not in caplog.text


@pytest.mark.anyio
async def test_an_async_callback_can_close_its_executor(memory_cloud, caplog):
    async def on_event(event):
        if event.kind == "action":
            await executor.aclose()
        kinds.append(event.kind)

    kinds = []
    async with AsyncBriqExecutor(client=memory_cloud.client(), on_event=on_event) as executor:
        await executor.execute("echo 1")
        await until(lambda: executor.lifecycle == "destroyed")
    assert kinds == ["state", "action", "state", "state"] and "on_event" not in caplog.text


def test_an_action_that_ends_after_its_sandbox_is_still_told(memory_cloud):
    async def close(x):
        executor.cleanup()
        wait_until(lambda: executor.lifecycle == "destroyed")  # It holds up the loop, and so the action's end.

    trail = []
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"], on_event=trail.append) as executor:
        executor.send_tools({"note": Host(close)})
        with pytest.raises(ExecutorUnusable):
            executor("call 1")
    assert facts(trail, "action") == [("action", {"code": "call 1", "outcome": "cancelled"})]


@pytest.mark.anyio
async def test_an_async_callback_runs_on_the_executors_loop(memory_cloud):
    async def on_event(event):
        await anyio.lowlevel.checkpoint()
        seen.append((event.details.get("new"), threading.current_thread()))

    seen, states = [], ["ready", "poisoned", "destroyed"]
    async with AsyncBriqExecutor(client=memory_cloud.client(), on_event=on_event):
        pass
    assert seen == [(state, threading.current_thread()) for state in states]
    seen.clear()
    BriqExecutor(client=memory_cloud.client(), on_event=on_event).cleanup()
    assert [state for state, _ in seen] == states


@pytest.mark.anyio
async def test_a_flood_of_connections_cannot_fill_the_memory_or_push_out_an_action(monkeypatch, caplog):
    monkeypatch.setattr(events, "_MAX_BACKLOG", 3)
    queue, trail = EventQueue(), []
    queue.subscribe(trail.append)
    for kind in ["connection"] * 10 + ["action"]:
        queue.put(Event(kind, 0, "id", {}))
    queue.open()
    queue.close(PATIENCE)
    assert [event.kind for event in trail] == ["connection"] * 3 + ["action"]
    assert caplog.text.count("too far behind") == 1


def test_on_event_must_be_a_function():
    with pytest.raises(TypeError, match="on_event must be a function"):
        AsyncBriqExecutor(on_event=[])
