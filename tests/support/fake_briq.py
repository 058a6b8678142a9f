"""A stand-in for the briq-cloud SDK and the service behind it, with faults on request.

`Cloud` is the service and the test's handle on it. `Briq` and `Sandbox` offer only what the SDK does.
A sandbox's machine runs real processes, unless the cloud is given another kind.
"""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil

from support.clock import CLOCK

MISSING_IMAGE = "no-such-image"
COVERAGE = {name: value for name, value in os.environ.items() if name.startswith("COVERAGE_")}
MEASURED_RELAY = (  # coverage saves its data in os._exit
    "import os, posix, runpy, sys; posix._exit = os._exit; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
_measured_relays = set()


class BriqError(Exception):
    def __init__(
        self, code, message, *, status=None, api_code=None, retry_after=None, idempotency_key=None, sandbox_id=None
    ):
        super().__init__(f"{message} ({code})")
        self.code, self.status, self.api_code, self.retry_after = code, status, api_code, retry_after
        self.message, self.idempotency_key, self.sandbox_id = message, idempotency_key, sandbox_id


def timestamp(seconds_ago=0):
    return (datetime.now(UTC) - timedelta(seconds=seconds_ago)).isoformat().replace("+00:00", "Z")


@dataclasses.dataclass(frozen=True)
class ExecResult:
    stdout: str
    stderr: str
    exit_code: int | None
    timed_out: bool = False


@dataclasses.dataclass(frozen=True)
class SandboxInfo:
    id: str
    name: str | None
    state: str
    cost_cents_so_far: float = 0


@dataclasses.dataclass(frozen=True)
class Call:
    op: str
    arguments: dict
    time: float
    cloud: "Cloud"


# A fault stands between a request and the service. It gets the call, and a function that applies it.


def refused(call, apply):
    raise BriqError("unavailable", "no connection")


def rate_limited(call, apply, retry_after=0):
    raise BriqError("quota", "too many requests", status=429, retry_after=retry_after)


def unanswered(call, apply):
    with contextlib.suppress(BriqError):
        apply()
    dropped(call, apply)


def dropped(call, apply):
    """Looks like `unanswered`, and was never applied."""
    raise BriqError("unavailable" if call.op == "write_file" else "outcome_unknown", "the answer was lost")


def forbidden(call, apply):
    raise BriqError("auth", "forbidden", status=403)


def over_spend_cap(call, apply):
    raise BriqError("quota", "Payment required", status=402, api_code="payment_required")


def service_unavailable(call, apply):
    """A 503 from in front of the API, so no key stores it. For a command or a create the SDK cannot know that."""
    code = "outcome_unknown" if call.op in ("exec", "create_sandbox") else "unavailable"
    raise BriqError(code, "HTTP 503", status=503)


def failed_early(call, apply):
    """A create gets a 500 before its sandbox is made, and its key replays that."""
    call.cloud.store_failure(call.arguments["idempotency_key"], 500)
    return apply()


def failed_late(call, apply):
    """The same, after its sandbox is made."""
    apply()
    return failed_early(call, apply)


def poll_failed(call, apply):
    """A create's poll fails, so the SDK destroys the sandbox, and its key will never make another."""
    call.cloud.destroy(apply())
    raise BriqError("unavailable", "HTTP 503", status=503)


def bad_checksum(call, apply):
    raise BriqError("provider", "the stored file differs")


def garbled(call, apply):
    return dataclasses.replace(apply(), stdout="\x00 not a reply", exit_code=0)


class Held:
    """A fault that keeps a request from the service until it is released."""

    def __init__(self):
        self.arrived, self.released, self.applied = threading.Event(), threading.Event(), threading.Event()

    def __call__(self, call, apply):
        self.arrived.set()
        assert self.released.wait(60)
        try:
            return apply()
        finally:
            self.applied.set()


class Cloud:
    """The service: its sandboxes, every request that it got, and the faults that await the next ones."""

    def __init__(self, machine=None, latency=0.0, max_file_bytes=100 * 2**20):
        self.make_machine = machine or ProcessMachine
        self.latency = latency
        self.max_file_bytes = max_file_bytes
        self.registry = ""  # what its replies put before an image's name
        self.calls = []
        self.machines = {}  # the live ones
        self.rows = {}  # what the listing says of each
        self.most_alive = 0
        self.clients = []
        self._by_key = {}
        self._faults = []
        self._outage = (0, None)
        self._ids = itertools.count(1)
        self._lock = threading.RLock()

    def client(self, max_connections=100):
        self.clients.append(Briq(self, max_connections))
        return self.clients[-1]

    def inject(self, op, fault, *, times=1, skip=0):
        """`op` is the name of an SDK method, or None for any."""
        self._faults.append([op, fault, times, skip])

    def begin_outage(self, seconds, fault=service_unavailable):
        """Every request meets the fault for that long, on the virtual clock."""
        self._outage = (CLOCK.now() + seconds, fault)

    def heal(self):
        self._faults.clear()
        self._outage = (0, None)

    def count(self, op=None):
        return sum(op in (None, call.op) for call in self.calls)

    @property
    def machine(self):
        (only,) = self.machines.values()
        return only

    def close(self):
        for id in list(self.machines):
            self.destroy(id)

    def request(self, op, arguments, apply):
        call = Call(op, arguments, CLOCK.now(), self)
        with self._lock:
            self.calls.append(call)
            fault = self._next_fault(op)
        if self.latency:
            time.sleep(self.latency)
        return fault(call, apply) if fault else apply()

    def _next_fault(self, op):
        if CLOCK.now() < self._outage[0]:
            return self._outage[1]
        for entry in self._faults:
            if entry[0] in (None, op) and entry[2]:
                if not entry[3]:
                    entry[2] -= 1
                    return entry[1]
                entry[3] -= 1
        return None

    def create(self, key, arguments):
        """Make a sandbox, or replay the key's first answer. The SDK destroys one that does not start."""
        with self._lock:
            if key not in self._by_key:
                self._by_key[key] = self._make(arguments)
            answer = self._by_key[key]
            if isinstance(answer, int):
                raise BriqError("outcome_unknown", "internal error", status=answer, idempotency_key=key)
            self.find(answer)
            if arguments["image"] == MISSING_IMAGE:
                self.destroy(answer)
                raise BriqError("unavailable", "The sandbox is error, not running: manifest unknown")
            return answer

    def store_failure(self, key, status):
        """Replay a 5xx for this key from now on."""
        self._by_key[key] = status

    def _make(self, arguments):
        id, env, secret_env = f"bq_{next(self._ids):06}", arguments["env"] or {}, arguments["secret_env"] or {}
        self.machines[id] = self.make_machine(env | secret_env)
        self.most_alive = max(self.most_alive, len(self.machines))
        self.rows[id] = {
            **{key: arguments[key] for key in ("name", "size")},
            "image": self.registry + (arguments["image"] or "briq-cloud/sandbox"),
            "id": id,
            "createdAt": timestamp(),
            "lastUsedAt": None,
            "costCentsSoFar": 0,
            "env": env | {name: {"secret": f"SECRET_{name}"} for name in secret_env},
        }
        return id

    def listing(self):
        return [{**self.rows[id], "state": machine.state} for id, machine in list(self.machines.items())]

    def info(self, id):
        state = self.find(id).state
        return SandboxInfo(id, self.rows[id]["name"], state, self.rows[id]["costCentsSoFar"])

    def find(self, id):
        machine = self.machines.get(id)
        if machine is None:
            raise BriqError("not_found", "no such sandbox", status=404)
        return machine

    def destroy(self, id):
        if machine := self.machines.get(id):
            machine.destroy()
            self.machines.pop(id, None)


class Briq:
    """The SDK's sync client."""

    def __init__(self, cloud, max_connections):
        self._cloud = cloud
        self._connections = threading.Semaphore(max_connections)
        self._is_closed = False

    def create_sandbox(
        self, *, name=None, size=None, image=None, env=None, secret_env=None, sleep=None, wait_timeout=120.0,
        idempotency_key=None,
    ):  # fmt: skip
        if name is not None and not (len(name) <= 32 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)):
            raise BriqError("invalid_argument", "bad name", status=422)
        given = {"name": name, "size": size, "image": image, "env": env, "secret_env": secret_env, "sleep": sleep}
        key = idempotency_key or str(uuid.uuid4())
        arguments = {**given, "idempotency_key": idempotency_key}
        id = self._request("create_sandbox", arguments, lambda: self._cloud.create(key, given))
        if image is not None and self._cloud.rows[id]["image"] != image:
            text = "briq answered with a sandbox that is not the one asked for"
            raise BriqError("outcome_unknown", text, idempotency_key=key)
        return Sandbox(self, SandboxInfo(id, name, "running"))

    def sandbox(self, id):
        return Sandbox(self, self._request("sandbox", {}, lambda: self._cloud.info(id)))

    def close(self):
        self._is_closed = True

    def _request(self, op, arguments, apply):
        if self._is_closed:
            raise RuntimeError("the client is closed")
        with self._connections:
            return self._cloud.request(op, arguments, apply)


class Sandbox:
    """The SDK's handle on one sandbox."""

    def __init__(self, client, info):
        self._client, self._cloud, self._id = client, client._cloud, info.id
        self.info = info

    @property
    def id(self):
        return self._id

    def exec(self, command, *, cwd=None, env=None, stdin=None, timeout=60.0, on_output=None):
        assert (cwd, env, on_output) == (None, None, None), "not imitated"
        assert timeout <= 60, "a long exec, which polls at 120 requests a minute"
        argv = ["sh", "-c", command] if isinstance(command, str) else list(command)
        if timeout < 1 or len("".join(argv).encode()) > 8192 or len((stdin or "").encode()) > 1_000_000:
            raise BriqError("invalid_argument", "over a limit of exec")

        def apply():
            result = self._running_machine("unavailable").exec(argv, stdin, timeout)
            if self._id not in self._cloud.machines or self._cloud.machines[self._id].state == "destroyed":
                raise BriqError("outcome_unknown", "the machine was lost mid-command")
            if max(len(result.stdout), len(result.stderr)) > 4 * 2**20:
                raise BriqError("quota", "too much output")
            return result

        arguments = {"argv": argv, "stdin": stdin and stdin[-4096:]}
        return self._client._request("exec", arguments, apply)

    def write_file(self, path, data, *, mode=None):
        if not path.startswith("/") or not isinstance(data, bytes):
            raise BriqError("invalid_argument", "a path must be absolute, and data bytes")

        def apply():
            if len(data) > self._cloud.max_file_bytes:
                raise BriqError("quota", "the file is too large", status=413)
            self._running_machine("provider").write_file(path, data)

        self._client._request("write_file", {"path": path}, apply)

    def refresh(self):
        self.info = self._client._request("refresh", {}, lambda: self._cloud.info(self._id))
        return self.info

    def stop(self, *, cold=False):
        machine = self._client._request("stop", {}, lambda: self._cloud.find(self._id))
        machine.state = "stopped"
        if cold:
            machine.wake_cold()

    def start(self):
        self._client._request("start", {}, lambda: self._cloud.find(self._id)).state = "running"

    def destroy(self):
        self._client._request("destroy", {}, lambda: self._cloud.destroy(self._id))

    def _running_machine(self, code):
        machine = self._cloud.find(self._id)
        if machine.state != "running":
            raise BriqError(code, "not running", status=409)
        self._cloud.rows[self._id]["lastUsedAt"] = timestamp()
        return machine


class ProcessMachine:
    """Real processes in a temporary folder. Its image is a Python environment, by default the tests' own."""

    def __init__(self, env, image=None):
        self.state = "running"
        self.root = Path(tempfile.mkdtemp(prefix="fake-briq-")).resolve()
        for name in ("root", "work", "tmp"):
            (self.root / name).mkdir()
        self._env = {
            "PATH": image or f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(self.root / "root"),
            "TMPDIR": str(self.root / "tmp"),
            "FAKE_BRIQ_MACHINE": str(self.root),  # marks the processes that are ours
            **COVERAGE,
            **env,
        }
        self._has_woken_cold = False
        self._lock = threading.Lock()

    def exec(self, argv, stdin, timeout):
        if COVERAGE:
            argv, stdin = self._measurable(argv, stdin)
        with self._lock:
            if self.state == "destroyed":
                return ExecResult("", "", 137)
            try:
                pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
                process = subprocess.Popen(argv, cwd=self.root / "work", env=self._env, process_group=0, **pipes)
            except FileNotFoundError:
                return ExecResult("", f"{argv[0]}: not found", 127)
            except PermissionError:
                return ExecResult("", f"{argv[0]}: not runnable", 126)
        with process:
            streams, timed_out = _communicate(process, (stdin or "").encode(), timeout)
        stdout, stderr = ((stream or b"").decode(errors="replace") for stream in streams)
        status = process.returncode if process.returncode >= 0 else 128 - process.returncode
        return ExecResult(stdout, stderr, None if timed_out else status, timed_out)

    def _measurable(self, argv, stdin):
        """The same command in a form that coverage can follow: with site, and from a file."""
        if argv[-1] != "-":
            kind = argv[-3], argv[-1] == "0", self._has_woken_cold  # one of each is enough
            is_new = kind not in _measured_relays
            _measured_relays.add(kind)
            return [argv[0], "-I", "-c", MEASURED_RELAY, *argv[-4:]] if is_new else argv, stdin
        script = self.root / "guest/_backends/briq/boot.py"
        self.write_file(script, stdin.encode())
        return [argv[0], "-I", str(script)], None

    def write_file(self, path, data):
        target = Path(path)
        assert target.is_relative_to(self.root), "outside the machine's own folder"
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = self.root / f"draft-{uuid.uuid4()}"
        draft.write_bytes(data)
        draft.replace(target)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FAKE_BRIQ_MACHINE") == str(self.root):
                    found.append(process)
        return found

    def wake_warm(self):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            _signal_all(self.processes(), number)

    def wake_cold(self):
        with self._lock:
            self._has_woken_cold = True
            self._kill_all()
            shutil.rmtree(self.root / "tmp")
            (self.root / "tmp").mkdir()

    def destroy(self):
        with self._lock:
            self.state = "destroyed"
            self._kill_all()
            shutil.rmtree(self.root, ignore_errors=True)

    def _kill_all(self):
        if COVERAGE:  # which saves its data on SIGTERM; the kernel first, as it dies with its parent
            for process in sorted(self.processes(), key=lambda each: -each.pid):
                _signal_all([process], signal.SIGTERM)
                deadline = time.monotonic() + 1
                with contextlib.suppress(psutil.Error):
                    while process.status() != "zombie" and time.monotonic() < deadline:
                        time.sleep(0.01)
        while victims := self.processes():
            _signal_all(victims, signal.SIGKILL)
            time.sleep(0.001)


def _communicate(process, data, timeout):
    deadline, exited = time.monotonic() + timeout, None
    while True:
        try:
            return process.communicate(data, timeout=min(1, max(0, deadline - time.monotonic()))), False
        except subprocess.TimeoutExpired as so_far:
            data = None
            if process.poll() is None and time.monotonic() >= deadline:
                os.killpg(process.pid, signal.SIGKILL)
                return (so_far.stdout, so_far.stderr), True
            if process.returncode is not None:  # a child still holds the pipes
                exited = exited or time.monotonic()
                if time.monotonic() >= min(exited + 1, deadline):
                    return (so_far.stdout, so_far.stderr), False


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
