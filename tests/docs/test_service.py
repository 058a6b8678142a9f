"""The example service, under a real uvicorn on loopback."""

import contextlib
import json
import re
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chats
import httpx
import psutil
import pytest

from support.helpers import PATIENCE, ROOT, agent_for, start_script, wait_until

SERVER = """
    import json, socket, sys, uvicorn, service
    from support import fake_briq
    from smolagents_briq import BriqBackend

    cloud, model_calls = fake_briq.Cloud(), []

    class Model(service.TaskAsCode):
        def generate(self, *args, **options):
            model_calls.append(1)
            return super().generate(*args, **options)

    app = service.create_app(Model(), BriqBackend(client=cloud.client()), sys.argv[3], **json.loads(sys.argv[2]))

    @app.get("/cloud")
    def report():
        busy = [id for id, machine in list(cloud.machines.items()) if (machine.root / "work/busy").exists()]
        return {"alive": len(cloud.machines), "busy": len(busy), "model_calls": len(model_calls)}

    @app.get("/creates")
    def creates():
        return cloud.count("create_sandbox")

    import signal
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    print("left", len(cloud.machines))
    cloud.close()
"""
SPIN = "open('busy', 'w').close()\nimport time; time.sleep(600)\n---\nfinal_answer('too late')"


@contextlib.contextmanager
def serving(folder, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = start_script(
            SERVER, listener.fileno(), json.dumps(options), folder / "chats.db", pass_fds=[listener.fileno()]
        )
    with process, httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        try:
            yield client
        finally:
            process.send_signal(signal.SIGTERM)
            stdout, client.stderr = process.communicate(timeout=PATIENCE)
        assert stdout == "left 0\n", client.stderr


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), warm=1, limit=3, patience=PATIENCE) as client:
        yield client
    assert client.stderr == ""


@contextlib.contextmanager
def spinning(client, path):
    """A request that is in the middle of an action, until the block ends and it disconnects."""
    with unanswered_request(client.base_url.port, path, SPIN):
        wait_until(lambda: client.get("/cloud").json()["busy"])
        yield


@contextlib.contextmanager
def unanswered_request(port, path, task):
    body = json.dumps({"task": task})
    with socket.create_connection(("127.0.0.1", port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        yield


def ask(client, path, task):
    return client.post(path, json={"task": task})


def test_an_answer_and_a_stream(client):
    task = "x = 6; print(x)\n---\n1/0\n---\nfinal_answer(x * 7)"
    assert ask(client, "/run", task).json() == {"answer": "42"}
    lines = ask(client, "/stream", task).text.splitlines()
    assert lines[::3] == ["event: step"] * 3 + ["event: answer"]
    assert "ZeroDivisionError" in lines[4] and lines[10] == 'data: {"answer": "42"}'


def test_a_task_in_english_is_told_that_there_is_no_model(client):
    response = ask(client, "/run", "What is six times seven?")
    assert response.status_code == 502 and "MODEL is not set" in response.json()["error"]


@pytest.mark.parametrize("path", ["/run", "/stream"])
def test_a_disconnect_stops_the_run_and_frees_the_sandbox(client, path):
    with spinning(client, path):
        calls = client.get("/cloud").json()["model_calls"]
    wait_until(lambda: client.get("/cloud").json() == {"alive": 1, "busy": 0, "model_calls": calls})
    wait_until(
        lambda: client.get("/stats").json() == {"starting": 0, "warm": 1, "leased": 0, "closing": 0, "waiting": 0}
    )


def test_a_chat_keeps_its_state_and_tenants_are_apart(client):
    first, second = (f"/chats/{client.post('/chats').json()['id']}" for _ in range(2))
    assert client.put(f"{first}/files/in/a b.txt", content=b"mine").status_code == 204
    ask(
        client, f"{first}/turns", "text = open('in/a b.txt').read(); final_answer(open('out', 'w').write(text * 2))"
    )
    look = "import os; final_answer(['text' in globals(), sorted(os.listdir())])"
    assert ask(client, f"{first}/turns", look).json() == {"answer": "[True, ['in', 'out']]"}
    assert (
        ask(client, f"{second}/turns", look).json() == ask(client, "/run", look).json() == {"answer": "[False, []]"}
    )
    assert client.get(f"{first}/files/out").content == b"minemine"
    assert client.get(f"{second}/files/out").status_code == 404
    assert client.get(f"{first}/files/in").status_code == 400
    for chat in (first, second):
        client.delete(chat)
        assert ask(client, f"{chat}/turns", "1").status_code == 404


def test_idle_chats_and_invalid_requests_take_no_sandbox(client):
    idle = {"starting": 0, "warm": 1, "leased": 0, "closing": 0, "waiting": 0}
    wait_until(lambda: client.get("/stats").json() == idle)
    creates = client.get("/creates").json()
    *_, chat = [f"/chats/{client.post('/chats').json()['id']}" for _ in range(200)]
    assert [client.post(path, json={}).status_code for path in ("/run", "/stream", f"{chat}/turns")] == [422] * 3
    assert client.put(f"{chat}/files//etc/name", content=b"").status_code == 422
    assert ask(client, "/chats/unknown/turns", "1").status_code == 404
    assert client.get("/stats").json() == idle and client.get("/creates").json() == creates


def test_only_a_turn_that_ends_well_and_first_is_kept(client):
    chat = f"/chats/{client.post('/chats').json()['id']}/turns"
    ask(client, chat, "1/0\n---\nturns = ['first']; final_answer(1)")
    assert ask(client, chat, "turns.append('failed')").status_code == 502  # The model has no more to say.
    with unanswered_request(client.base_url.port, chat, f"turns.append('cancelled'); {SPIN}"):
        wait_until(lambda: client.get("/cloud").json()["busy"])
    wait_until(lambda: not client.get("/cloud").json()["busy"])
    with ThreadPoolExecutor() as threads, tempfile.TemporaryDirectory() as folder:
        wait = f"import os, time\nopen('busy', 'w')\nwhile not os.listdir({folder!r}): time.sleep(0.01)\n"
        slow = threads.submit(ask, client, chat, wait + "final_answer(turns.append('slow'))")
        wait_until(lambda: client.get("/cloud").json()["busy"])
        assert ask(client, chat, "final_answer(turns.append('quick'))").status_code == 200
        Path(folder, "go").touch()
        assert slow.result().status_code == 409
    assert ask(client, chat, "final_answer(turns)").json() == {"answer": "['first', 'quick']"}


def test_stored_steps_tell_the_model_the_same(executor):
    agent = agent_for(executor, "print('said'); 1/0", "final_answer(1)")
    agent.run("Work.")
    messages = agent.write_memory_to_messages()
    stored = json.dumps([chats.step_to_json(step) for step in agent.memory.steps])
    agent.memory.steps = [chats.step_from_json(step) for step in json.loads(stored)]
    assert agent.write_memory_to_messages() == messages


def test_deadlines_and_a_full_pool(tmp_path):
    with serving(tmp_path, warm=1, limit=1, deadline=3, patience=0.1) as client:

        def wait_for_warm():
            wait_until(lambda: client.get("/stats").json()["warm"])

        wait_for_warm()
        assert "event: error" in ask(client, "/stream", SPIN).text
        wait_for_warm()
        chat = f"/chats/{client.post('/chats').json()['id']}/turns"
        with ThreadPoolExecutor() as threads:
            late = threads.submit(ask, client, "/run", SPIN)
            wait_until(lambda: client.get("/stats").json()["leased"])
            full = threads.map(lambda path: ask(client, path, "1").status_code, ["/run", "/stream", chat])
        assert list(full) == [503] * 3 and late.result().status_code == 504


def test_a_tenant_is_charged_until_its_budget_is_spent_and_all_is_in_the_audit_log(tmp_path):
    def lines():
        return [json.loads(line) for line in (tmp_path / "chats.audit.jsonl").read_text().splitlines()]

    def run_as(tenant):
        return client.post("/run", json={"task": f"final_answer({tenant!r})"}, headers={"X-Tenant": tenant})

    with serving(tmp_path, warm=0, limit=1, patience=PATIENCE, budget=0.01) as client:
        assert run_as("acme").status_code == 200
        wait_until(lambda: any(line["kind"] == "usage" for line in lines()))
        assert [run_as(tenant).status_code for tenant in ("acme", "other")] == [429, 200]
    tenants = {line["sandbox_id"]: line["details"]["tenant"] for line in lines() if line["kind"] == "lease"}
    actions = [
        (tenants[line["sandbox_id"]], line["details"]["code"]) for line in lines() if line["kind"] == "action"
    ]
    assert actions == [("acme", "final_answer('acme')"), ("other", "final_answer('other')")]


def test_sigterm_during_a_run_leaves_no_sandbox(tmp_path):
    with contextlib.ExitStack() as connections, serving(tmp_path, warm=1, limit=3, patience=PATIENCE) as client:
        connections.enter_context(spinning(client, "/run"))
        wait_until(lambda: client.get("/cloud").json()["alive"] == 2)


@contextlib.contextmanager
def two_workers(folder):
    """The docs' command. It gives a client for each worker, by the worker's process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "docs/examples", "--factory"]
        command += ["service:from_environment", "--workers", "2", "--fd", str(listener.fileno())]
        # If uvicorn pings a worker just as we kill it, it ignores signals until that check has timed out.
        command += ["--timeout-keep-alive", "600", "--timeout-worker-healthcheck", str(PATIENCE // 2)]
        with (folder / "log").open("w") as log:
            server = psutil.Popen(command, cwd=folder, pass_fds=[listener.fileno()], stdout=log, stderr=log)

    def connect():
        client = httpx.Client(
            base_url=url, timeout=PATIENCE, trust_env=False, limits=httpx.Limits(keepalive_expiry=600)
        )
        address = (
            stack.enter_context(client).get("/stats").extensions["network_stream"].get_extra_info("client_addr")
        )
        (worker,) = [each for each in server.children() if address in [c.raddr for c in each.net_connections()]]
        clients.setdefault(worker, client)
        if clients[worker] is not client:
            client.close()
        return len(clients) == 2

    clients = {}
    try:
        with contextlib.ExitStack() as stack:
            wait_until(connect)
            yield clients
    finally:
        server.terminate()
        server.wait(PATIENCE)


def test_a_chat_moves_between_workers_and_outlives_them(tmp_path):
    def turn(client, chat, name):
        code = f"names = [*globals().get('names', []), {name!r}]\nwith open('names', 'a') as file: file.write({name!r})\n"
        return ask(client, chat, code + "final_answer(''.join(names) + ' ' + open('names').read())").json()[
            "answer"
        ]

    with two_workers(tmp_path) as clients:
        (victim, first), (_, second) = clients.items()
        mine, theirs = (f"/chats/{first.post('/chats').json()['id']}/turns" for _ in range(2))
        assert [turn(first, mine, "a"), turn(second, mine, "b"), turn(first, theirs, "x")] == [
            "a a",
            "ab ab",
            "x x",
        ]
        with ThreadPoolExecutor() as threads:
            killed = threads.submit(ask, first, mine, "names.append('killed'); import os; os.system('sleep 300')")
            wait_until(lambda: has_child_named(victim, "sleep"))
            victim.kill()
            assert isinstance(killed.exception(), httpx.TransportError)
        assert turn(second, mine, "c") == "abc abc"
    assert re.search(r"is ready, under (bubblewrap|landlock)", (tmp_path / "log").read_text())
    with two_workers(tmp_path) as clients:
        first, second = clients.values()
        assert [turn(first, mine, "d"), turn(second, theirs, "y")] == ["abcd abcd", "xy xy"]


def has_child_named(process, name):
    with contextlib.suppress(psutil.NoSuchProcess):
        return name in [child.name() for child in process.children(recursive=True)]
