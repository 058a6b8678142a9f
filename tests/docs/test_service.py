"""The example service, under a real uvicorn on loopback."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.helpers import PATIENCE, start_script, wait_until

SERVER = """
    import json, socket, sys, uvicorn, service
    from support import fake_briq
    from smolagents_briq import BriqBackend

    cloud, model_calls = fake_briq.Cloud(), []

    class Model(service.TaskAsCode):
        def generate(self, *args, **options):
            model_calls.append(1)
            return super().generate(*args, **options)

    app = service.create_app(Model(), BriqBackend(client=cloud.client()), **json.loads(sys.argv[2]))

    @app.get("/cloud")
    def report():
        busy = [id for id, machine in list(cloud.machines.items()) if (machine.root / "work/busy").exists()]
        return {"alive": len(cloud.machines), "busy": len(busy), "model_calls": len(model_calls)}

    import signal
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    print("left", len(cloud.machines))
    cloud.close()
"""
SPIN = "open('busy', 'w').close()\nimport time; time.sleep(600)\n---\nfinal_answer('too late')"


@contextlib.contextmanager
def serving(**options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = start_script(SERVER, listener.fileno(), json.dumps(options), pass_fds=[listener.fileno()])
    with process, httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        try:
            yield client
        finally:
            process.send_signal(signal.SIGTERM)
            stdout, client.stderr = process.communicate(timeout=PATIENCE)
        assert stdout == "left 0\n", client.stderr


@pytest.fixture(scope="module")
def client():
    with serving(warm=1, limit=3, patience=PATIENCE) as client:
        yield client
    assert client.stderr == ""


@contextlib.contextmanager
def spinning(client, path):
    """A request that is in the middle of an action, until the block ends and it disconnects."""
    body = json.dumps({"task": SPIN})
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: client.get("/cloud").json()["busy"])
        yield


def ask(client, path, task):
    return client.post(path, json={"task": task})


def test_an_answer_and_a_stream(client):
    task = "x = 6; print(x)\n---\n1/0\n---\nfinal_answer(x * 7)"
    assert ask(client, "/run", task).json() == {"answer": "42"}
    lines = ask(client, "/stream", task).text.splitlines()
    assert lines[::3] == ["event: step"] * 3 + ["event: answer"]
    assert "ZeroDivisionError" in lines[4] and lines[10] == 'data: {"answer": "42"}'


@pytest.mark.parametrize("path", ["/run", "/stream"])
def test_a_disconnect_stops_the_run_and_frees_the_sandbox(client, path):
    with spinning(client, path):
        calls = client.get("/cloud").json()["model_calls"]
    wait_until(lambda: client.get("/cloud").json() == {"alive": 1, "busy": 0, "model_calls": calls})
    wait_until(
        lambda: client.get("/stats").json() == {"starting": 0, "warm": 1, "leased": 0, "closing": 0, "waiting": 0}
    )


def test_a_chat_keeps_its_sandbox_and_tenants_are_apart(client):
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


def test_deadlines_a_full_pool_and_idle_chats():
    with serving(warm=1, limit=1, deadline=1, patience=0.1, idle=3) as client:

        def wait_for_warm():
            wait_until(lambda: client.get("/stats").json()["warm"])

        wait_for_warm()
        assert ask(client, "/run", SPIN).status_code == 504
        wait_for_warm()
        assert "event: error" in ask(client, "/stream", SPIN).text
        wait_for_warm()
        chat = client.post("/chats").json()["id"]
        with ThreadPoolExecutor() as threads:
            full = threads.map(lambda path: ask(client, path, "1").status_code, ["/run", "/stream", "/chats"])
        assert list(full) == [503] * 3
        wait_for_warm()  # which takes the chat's eviction
        assert ask(client, f"/chats/{chat}/turns", "1").status_code == 404


def test_sigterm_during_a_run_and_a_chat_leaves_no_sandbox():
    with contextlib.ExitStack() as connections, serving(warm=1, limit=3, patience=PATIENCE) as client:
        client.post("/chats")
        connections.enter_context(spinning(client, "/run"))
        wait_until(lambda: client.get("/cloud").json()["alive"] == 3)
