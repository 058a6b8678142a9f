"""The example service under load: three-step runs, 20 at a time, with every third client disconnecting."""

import contextlib
import gc
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import traceback
from pathlib import Path

import anyio
import httpx
from measure import goal, percentile

TASKS = {
    "kernels": "x = 1\n---\nx += 1\n---\nfinal_answer(x)",
    "no kernels": "echo 1\n---\necho 2\n---\nanswer 2",
}
ABANDONED = {"kernels": "x = 1\n---\nimport time; time.sleep(60)", "no kernels": "echo 1\n---\nspin"}
BLOCKING_EVENTS = {"open", "subprocess.Popen", "time.sleep", "socket.connect", "os.listdir", "os.scandir", "import"}
TICK = 0.002
ROOT = Path(__file__).resolve().parents[1]
RELEASE_0_2_0 = "08cf6c9"


async def watch_stalls(stalls):
    while True:
        started = time.perf_counter()
        await anyio.sleep(TICK)
        stalls[0] = max(stalls[0], time.perf_counter() - started - TICK)


async def idle():
    """A loop with nothing to do, which shows how long the CPU load alone stalls one."""
    stalls = [0]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch_stalls, stalls)
        await anyio.wait_readable(0)
        tasks.cancel_scope.cancel()
    print(stalls[0])


async def serve(kind, descriptor, local):
    import service
    import uvicorn

    from smolagents_briq import BriqBackend, LocalBackend
    from support.fake_briq import Cloud, ProcessMachine

    if kind == "kernels":
        machine = ProcessMachine
    else:
        from support.memory_machine import MemoryMachine as machine

    def audit(event, arguments):
        if event in BLOCKING_EVENTS and threading.current_thread() is threading.main_thread():
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            blocking.extend([event] * any("/smolagents_briq/" in frame.f_code.co_filename for frame in frames))

    def time_collection(phase, info):
        collections.append(time.thread_time() - (collections.pop() if phase == "stop" else 0))

    def holdings():
        gc.collect()
        ours = [thread for thread in threading.enumerate() if thread.name == "smolagents-briq"]
        return len(cloud.machines), len(ours), len(os.listdir("/proc/self/fd"))

    cloud, stalls, blocking = Cloud(machine), [0], []
    collections = []  # the garbage collector's, each of which stops every thread
    backend = LocalBackend(**local) if local else BriqBackend(client=cloud.client())
    app = service.create_app(service.TaskAsCode(), backend, warm=4, limit=20, patience=600)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    before = holdings()
    async with anyio.create_task_group() as serving:
        serving.start_soon(server.serve, [socket.socket(fileno=descriptor)])
        await anyio.wait_readable(0)  # the client has warmed it up
        os.read(0, 1)
        sys.addaudithook(audit)
        gc.callbacks.append(time_collection)
        async with anyio.create_task_group() as watching:
            watching.start_soon(watch_stalls, stalls)
            await anyio.wait_readable(0)
            watching.cancel_scope.cancel()
        gc.callbacks.remove(time_collection)
        longest_collection = max(collections[:-1])
        server.should_exit = True
    await anyio.sleep(1)
    left = [max(0, now - then) for now, then in zip(holdings(), (*before[:2], before[2] - 1), strict=True)]
    print(json.dumps({"stall": stalls[0], "gc": longest_collection, "left": left, "blocking": blocking}))


async def request(client, kind, number, times):
    if number % 3 == 2:  # it goes once its first step is done, so during its second
        async with client.stream("POST", "/stream", json={"task": ABANDONED[kind]}) as response:
            await anext(lines := response.aiter_lines())
            await anyio.sleep(0.1)
            await lines.aclose()
        return
    started = time.perf_counter()
    assert (await client.post("/run", json={"task": TASKS[kind]})).json() == {"answer": "2"}
    times.append(time.perf_counter() - started)


@contextlib.contextmanager
def checkout(commit):
    """The library and its example service as they were, from this repository's history."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        subprocess.run([sys.executable, "-m", "compileall", "-q", f"{folder}/src"], check=True)
        yield Path(folder)


async def load(kind, runs, tree=ROOT, local=None):
    """Print how the service in that tree fared, and return its runs a second. `local` is for a `LocalBackend`."""

    def start(*arguments, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return stack.enter_context(subprocess.Popen([sys.executable, __file__, *arguments], **pipes, **options))

    async def worker():
        for number in numbers:
            await request(client, kind, number, times)

    with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        env = {**os.environ, "PYTHONPATH": f"{tree}/src:{tree}/docs/examples:{ROOT}/tests"}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        arguments = ("serve", kind, str(listener.fileno()), json.dumps(local))
        server = start(*arguments, pass_fds=[listener.fileno()], env=env, cwd=folder)
        url, numbers, times = f"http://127.0.0.1:{listener.getsockname()[1]}", iter(range(runs)), []
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            for number in (0, 2):
                await request(client, kind, number, [])
            idler = start("idle")
            os.write(server.stdin.fileno(), b"!")
            started = time.perf_counter()
            async with anyio.create_task_group() as tasks:
                for _ in range(20):
                    tasks.start_soon(worker)
            seconds = time.perf_counter() - started
        idle_stall, report = float(idler.communicate()[0]), json.loads(server.communicate()[0])
    if local:
        return runs / seconds
    version = "The service" if tree == ROOT else "0.2.0's service"
    print(f"\n{version} on the briq stand-in at 0 ms a request, with {kind}: {runs} runs")
    print(f"  {runs / seconds:.1f} runs/s; p50 {percentile(times, 50):.2f} s, p99 {percentile(times, 99):.2f} s")
    print(f"  the longest garbage collection took {report['gc'] * 1e3:.0f} ms of CPU")
    goal(
        f"longest stall, {report['stall'] * 1e3:.0f} ms / an idle loop's {idle_stall * 1e3:.0f} ms",
        report["stall"] / idle_stall,
        at_most=20,
    )
    goal(
        f"blocking calls of ours on the loop {sorted(set(report['blocking']))}", len(report["blocking"]), at_most=0
    )
    for name, count in zip(("sandboxes", "threads", "descriptors"), report["left"], strict=True):
        goal(f"{name} left", count, at_most=0)
    return runs / seconds


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["idle"]:
            anyio.run(idle)
        case ["serve", kind, descriptor, local]:
            anyio.run(serve, kind, int(descriptor), json.loads(local))
        case _:
            with checkout(RELEASE_0_2_0) as old_tree:
                old, new, newer, older = (
                    anyio.run(load, "kernels", 60, tree) for tree in (old_tree, ROOT, ROOT, old_tree)
                )
            goal("runs a second / 0.2.0's", (new + newer) / (old + older), at_least=1.5)
            anyio.run(load, "no kernels", 1000)
