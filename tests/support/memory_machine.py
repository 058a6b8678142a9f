"""A machine with no processes, for the stand-in: the real supervisor's bookkeeping around a toy kernel.

An action is one word and a tag, such as `echo 7`. The words are the branches of `_execute`.
"""

import ast
import base64
import threading
import time

from smolagents_briq._backends.briq.relay import HUNG_UP, NOT_LISTENING
from smolagents_briq._guest.supervisor.jobs import Supervisor
from smolagents_briq._wire.messages import Reply, ToolCall, pack, unpack_command
from smolagents_briq._wire.parsing import dump_json
from smolagents_briq._wire.values.decoder import Decoder
from smolagents_briq._wire.values.encoder import Encoder
from smolagents_briq._wire.values.format import Allowance
from support.fake_briq import ExecResult

NOTHING_MISSING = dump_json({"missing": {}, "packages": []})


class MemoryMachine:
    def __init__(self, env):
        self.state = "running"
        self.ran = []  # every action that started, in order
        self.files = {}
        self.spinning = threading.Event()  # while an action waits to be stopped
        self.has_kernel = False
        self.stall = None  # if set, where a snapshot or a restore waits to be stopped
        self._supervisor = None
        self._spool = []
        self._lock = threading.Lock()

    def exec(self, argv, stdin, timeout):
        is_boot = argv[-1] == "-"
        with self._lock:
            if is_boot and self._supervisor is None and self.state == "running":
                self._supervisor = Supervisor(self._perform)
                threading.Thread(target=self._supervisor.work, name="memory-machine", daemon=True).start()
            supervisor = self._supervisor
        if supervisor is None:
            return ExecResult("", "", NOT_LISTENING)
        message = ast.literal_eval(stdin.rstrip()[:-1].rpartition(", ")[2]) if is_boot else stdin
        parts = 0 if is_boot else int(argv[-1])
        data = b"".join(self._spool[-parts:]) if parts else base64.b64decode(message)
        reply = pack(supervisor.handle(unpack_command(data)))
        if supervisor is not self._supervisor:
            return ExecResult("", "", HUNG_UP)
        return ExecResult('["/home", "python3"]\n' * is_boot + as_output(reply), "", 0)

    def wake_warm(self):
        """Nothing in memory notices one."""

    def wake_cold(self):
        with self._lock:
            supervisor, self._supervisor, self.has_kernel = self._supervisor, None, False
        if supervisor:
            supervisor.close()

    def write_file(self, path, data):
        self._spool.append(data)

    def destroy(self):
        self.state = "destroyed"
        self.wake_cold()

    def _perform(self, job):
        request = job.request
        if request.op == "upload":
            self.files[request.args["path"]] = bytes(request.body)
        elif request.op == "download":
            if request.args["path"] not in self.files:
                return Reply("error", failure="missing_file")
            return Reply("ok", body=self.files[request.args["path"]])
        elif request.op == "start":
            self.has_kernel = True
        elif request.op == "restore":
            return self._restore(job)
        elif not self.has_kernel:
            return Reply("died", result="The kernel exited.", kernel_lost=True)
        elif request.op == "tools":
            return Reply("ok", body=dump_json({digest: {} for digest in request.args["definitions"]}))
        elif request.op == "inventory":
            figures = {"name_count": len(self.files), "memory_mb": 1024, "disk_mb": 2000}
            return Reply(
                "ok", body=dump_json({"python": [3, 12], "modules": [], "names": [*self.files], **figures})
            )
        elif request.op == "snapshot":
            return self._snapshot(job)
        elif request.op == "execute":
            return self._execute(job, bytes(request.body).decode())
        return Reply("ok")

    def _snapshot(self, job):
        if self.stall:
            return self._spin(job)
        return Reply(
            "ok", split=len(NOTHING_MISSING), is_committed=True, body=NOTHING_MISSING + repr(self.files).encode()
        )

    def _restore(self, job):
        if self.stall == "before the change":
            return self._spin(job)
        self.files = ast.literal_eval(bytes(job.request.body).decode())
        self.has_kernel = not self.stall
        if self.stall:
            return Reply(self._spin(job).status, is_committed=True, kernel_lost=True)
        return Reply("ok", is_committed=True, body=NOTHING_MISSING)

    def _execute(self, job, code):
        self.ran.append(code)
        word, _, tag = code.partition(" ")
        if word == "raise":
            return Reply("error", name="ValueError", result=tag)
        if word == "fault":
            raise OSError(f"a fault in the supervisor, at {tag}")
        if word == "answer":
            return Reply("final", body=encoded(tag))
        if word == "die":
            self.has_kernel = False
            return Reply("died", result="The kernel exited.", kernel_lost=True)
        if word == "spin_then_call":
            self._spin(job)
            self._call(job, [tag])
            time.sleep(0.05)  # as the kernel unwinds
            return Reply("stopped")
        if word == "call":
            return self._call(job, tag.split())
        if word == "spin":
            return self._spin(job)
        return Reply("ok", result=tag, logs=tag)

    def _call(self, job, tags):
        """Call `note` with each tag, as from that many threads, and give the results in the order of the tags."""
        waiting, results, has_result = list(enumerate(tags)), {}, threading.Event()
        job.on_result = has_result.set
        while len(results) < len(tags):
            while waiting and len(tags) - len(waiting) - len(results) < job.request.args["concurrency"]:
                number, tag = waiting.pop(0)
                job.ask_host(ToolCall("note", number, body=encoded([[tag], {}])))
            if job.is_stopping:
                return Reply("stopped")
            has_result.wait(0.002)
            has_result.clear()
            results |= {result.number: result for result in job.take_results()}
        texts = [
            result.error["message"] if result.error else Decoder(Allowance()).decode(result.body)
            for _, result in sorted(results.items())
        ]
        status = "error" if any(result.error for result in results.values()) else "ok"
        return Reply(status, result=" ".join(map(str, texts)))

    def _spin(self, job):
        deadline = time.monotonic() + job.request.timeout
        self.spinning.set()
        while not job.is_stopping and time.monotonic() < deadline:
            time.sleep(0.001)
        self.spinning.clear()
        return Reply("stopped" if job.is_stopping else "timeout")


def encoded(value):
    return Encoder(Allowance()).encode(value, "value")


def as_output(reply):
    """What the relay prints for a reply."""
    return f"{len(reply)} {base64.b64encode(reply).decode()}\n"
