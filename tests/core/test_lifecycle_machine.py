"""Random lives of the real executor, channel, briq backend and supervisor, against a small model."""

import contextlib
import itertools
import logging
import os
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    initialize,
    invariant,
    precondition,
    rule,
)
from smolagents import tool

from smolagents_briq import (
    AsyncBriqExecutor,
    CodeError,
    ExecutionInterrupted,
    ExecutionTimeout,
    ExecutorError,
    ExecutorUnusable,
    KernelDied,
    Limits,
    ProtocolError,
    SetupError,
    TransportError,
    calling_executor,
)
from support.briq_server import BriqServer
from support.fake_briq import (
    BriqError,
    Held,
    dropped,
    failed_early,
    failed_late,
    forbidden,
    garbled,
    over_spend_cap,
    poll_failed,
    rate_limited,
    refused,
    service_unavailable,
    unanswered,
)
from support.forgery import mismatched
from support.helpers import PATIENCE, until, wait_until
from support.state_machines import OnALoop

FAULTS = {
    "refused": refused,
    "429": rate_limited,
    "unanswered": unanswered,
    "dropped": dropped,
    "malformed": garbled,
    "mismatched": mismatched,
}
MALFORMED = ("malformed", "mismatched")
LOSSES = ("unanswered", "dropped", "late")
faults = st.sampled_from([None] * 6 + [*FAULTS, "late"])
outage_faults = st.sampled_from([service_unavailable, refused, rate_limited])


def outage_lengths(deadline):
    """Any length but those so near the deadline that real time could tip the outcome."""
    return st.floats(1, deadline - 20) | st.floats(deadline + 20, 10**6)


class ExecutorMachine(OnALoop):
    def __init__(self):
        super().__init__()
        self.tags = map(str, itertools.count())
        self.executor = None
        self.machines = set()
        self.late = []
        self.noted = []
        self.during_call = str
        self.snapshots = []  # each with the files that it holds; they outlive their executors
        self.never = set()  # actions that must not run

    @initialize(
        recover=st.booleans(), fault=faults, at=st.sampled_from(["create_sandbox", "exec"]), together=st.booleans()
    )
    def begin(self, recover, fault, at, together):
        self.together, self.limits = together, Limits()
        self.executor = AsyncBriqExecutor(
            client=self.cloud.client(),
            recover=recover,
            host_tools=["note"],
            host_tool_concurrency=3 if together else 1,
            limits=self.limits,
        )
        self.recover, self.files = recover, {}
        self.kernel = "alive"  # or, unknown to the host, "dead", "cold" or "gone"; or "known dead"
        assert self.outcome(self.executor.execute, "echo early") is ExecutorUnusable
        at = "exec" if fault in MALFORMED else at
        fails = fault in MALFORMED
        assert self.outcome(self.executor.start, fault=fault, at=at) is (SetupError if fails else None)
        self.state = "destroyed" if fails else "ready"
        if not fails:
            self.machine = self.cloud.machine
            self.machines.add(self.machine)
            self.portal.call(self.executor.send_tools, {"note": self.note_tool()})

    def note_tool(self):
        @tool
        def note(tag: str) -> str:
            """Notes a call.

            Args:
                tag: The action's.
            """
            self.noted.append(tag)
            return self.during_call(tag)

        return note

    @precondition(lambda self: self.state != "ready")
    @rule(
        recover=st.booleans(), fault=faults, at=st.sampled_from(["create_sandbox", "exec"]), together=st.booleans()
    )
    def begin_again(self, recover, fault, at, together):
        self.close(None)
        self.begin(recover, fault, at, together)

    @precondition(lambda self: self.state != "ready")
    @rule(
        first=st.sampled_from([unanswered, dropped, failed_early, failed_late, poll_failed]),
        refusal=st.sampled_from([None, over_spend_cap, forbidden]),
        is_borrowed=st.booleans(),
        outage=st.sampled_from([0, 0, 10]),
    )
    def create_in_doubt(self, first, refusal, is_borrowed, outage):
        """Only the key's replay or the listing settles it, and a borrowed client has no listing."""
        self.close(None)
        if first is poll_failed:  # the SDK has destroyed what it made
            expected = "destroyed" if refusal else "ready"
        elif is_borrowed:
            expected = "poisoned" if refusal or first in (failed_early, failed_late) else "ready"
        else:
            expected = "destroyed" if refusal and first in (dropped, failed_early) else "ready"

        def fail(call, apply):
            self.cloud.begin_outage(outage, refused)
            first(call, apply)

        self.cloud.inject("create_sandbox", fail)
        self.cloud.inject("create_sandbox", refusal, times=999)
        with self.environment_account():
            executor = AsyncBriqExecutor(client=self.cloud.client() if is_borrowed else None)
            error = self.portal.start_task_soon(executor.start).exception()
            assert executor.lifecycle == expected and (error is None) == (expected == "ready")
            if expected == "poisoned":
                name = next(
                    call.arguments["name"] for call in reversed(self.cloud.calls) if "name" in call.arguments
                )
                assert name in str(error.exceptions[1].__notes__)
                assert any(name in record.getMessage() for record in self.log if record.levelname == "ERROR")
            self.cloud.heal()
            if expected == "poisoned" and first in (failed_early, failed_late):
                assert isinstance(self.portal.start_task_soon(executor.aclose).exception(), BriqError)
                self.cloud.close()  # as a sweep would
            else:
                self.portal.call(executor.aclose)

    @contextlib.contextmanager
    def environment_account(self):
        with BriqServer(self.cloud) as server, pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "briq_cloud", types.SimpleNamespace(Briq=self.cloud.client))
            for name, value in server.environment.items():
                patch.setenv(name, value)
            yield

    def outcome(self, function, *args, fault=None, at="exec", skip=0):
        """The result, or the class of the error, with the fault at one request."""

        def late(call, apply):
            self.late.append(apply)
            dropped(call, apply)

        if fault:
            self.cloud.inject(at, FAULTS.get(fault, late), skip=skip)
        try:
            return self.portal.call(function, *args)
        except (ExecutorError, FileNotFoundError) as error:
            return type(error)
        finally:
            self.cloud.heal()

    def predict(self, kind, fault, result, is_repeatable=False):
        """The model: what a call gives, and the state that it leaves."""
        is_repeatable = is_repeatable or self.recover
        if self.state != "ready":
            return ExecutorUnusable
        if self.kernel == "gone" or fault in MALFORMED or (fault in LOSSES and not is_repeatable):
            self.state = "poisoned"
            if self.kernel == "known dead" or (self.kernel == "gone" and self.was_known_dead):
                return SetupError
            return ProtocolError if fault in MALFORMED and self.kernel != "gone" else TransportError
        finds_no_kernel = self.kernel == "cold" or (self.kernel == "dead" and kind not in ("file", "restore"))
        if finds_no_kernel and (kind in ("action", "snapshot") or not self.recover):
            result = KernelDied
        if not (self.kernel == "dead" and kind == "file"):
            self.kernel = "known dead" if result is KernelDied else "alive"
        if result in (KernelDied, ExecutionTimeout, ExecutionInterrupted) and not self.recover:
            self.state = "poisoned"
        return result

    def check(self, kind, fault, result, function, *args, skip=0):
        requests = self.cloud.count()
        expected = self.predict(kind, fault, result, is_repeatable=skip > 0)
        assert self.outcome(function, *args, fault=fault, skip=skip) == expected
        if expected is ExecutorUnusable:
            assert self.cloud.count() == requests
        return expected

    async def execute(self, code, timeout=PATIENCE):
        if self.executor.lifecycle != "ready":
            self.never.add(code)
        self.executor.execution_timeout = timeout
        return (await self.executor.execute(code)).output

    @rule(word=st.sampled_from(["echo", "answer", "raise", "die", "fault", "spin"]), fault=faults)
    def act(self, word, fault):
        tag = next(self.tags)
        result = {"raise": CodeError, "fault": CodeError, "die": KernelDied, "spin": ExecutionTimeout}.get(
            word, tag
        )
        self.check("action", fault, result, self.execute, f"{word} {tag}", 0.002 if word == "spin" else PATIENCE)

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive" and not self.together)
    @rule(
        seconds=outage_lengths(120), fault=outage_faults, word=st.sampled_from(["echo", "call"]), skip=st.booleans()
    )
    def act_through_an_outage(self, seconds, fault, word, skip):
        """With `skip`, it begins once the action has run, or has called its host tool."""

        def begin_outage(call, apply):
            self.cloud.begin_outage(seconds, fault)
            if skip and word == "call":
                return apply()
            if skip and fault is service_unavailable:
                apply()
            return fault(call, apply)

        tag = next(self.tags)
        self.cloud.inject("exec", begin_outage)
        assert self.outcome(self.execute, f"{word} {tag}") == (tag if seconds < 120 else TransportError)
        if seconds > 120:
            self.state = "poisoned"

    @precondition(lambda self: self.state == "poisoned")
    @rule(seconds=outage_lengths(90), fault=outage_faults)
    def close_through_an_outage(self, seconds, fault):
        self.cloud.begin_outage(seconds, fault)
        error = self.portal.start_task_soon(self.executor.aclose).exception()
        self.cloud.heal()
        if seconds > 90:
            assert isinstance(error, BriqError)
            self.assert_named([error])
        else:
            assert error is None
            self.state = "destroyed"

    @precondition(lambda self: not self.together)  # Otherwise the fault might meet a poll that is dropped.
    @rule(fault=faults, at_answer=st.booleans())
    def call_a_host_tool(self, fault, at_answer):
        tag = next(self.tags)
        skip = int(at_answer and self.kernel == "alive")
        if self.check("action", fault, tag, self.execute, f"call {tag}", skip=skip) == tag:
            assert tag in self.noted

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive" and self.together)
    @rule(
        ending=st.sampled_from(["results", "timeout", "interrupt", "cancel"]),
        fault=st.sampled_from([None, "refused", "429", *LOSSES]),
        skip=st.integers(1, 6),
    )
    def call_host_tools_together(self, ending, fault, skip):
        """Five calls move a file each, and the first outlasts the others. The fault meets any later request."""
        tags = [next(self.tags) for _ in range(5)]
        threads, done, release = set(threading.enumerate()), [], threading.Event()

        def during_call(tag):
            calling_executor().upload(tag.encode(), tag)
            result = calling_executor().download(tag).decode()
            done.append(tag)
            if len(done) == len(tags) and ending == "results":
                release.set()
            if tag == tags[0]:
                release.wait(PATIENCE)
            return result

        async def stop(scope):
            await until(lambda: len(done) == len(tags))
            scope.cancel() if ending == "cancel" else await self.executor.interrupt()

        async def run():
            async with anyio.create_task_group() as tasks:
                if ending in ("interrupt", "cancel"):
                    tasks.start_soon(stop, tasks.cancel_scope)
                try:
                    return (await self.execute(f"call {' '.join(tags)}")).split()
                except ExecutorError as error:
                    return error

        self.during_call = during_call
        vars(self.limits)["host_tool_timeout"] = 0.1 if ending == "timeout" else PATIENCE
        outcome = self.outcome(run, fault=fault, skip=skip)
        release.set()
        wait_until(
            lambda: not [each for each in set(threading.enumerate()) - threads if each.name == "smolagents-briq"]
        )
        if ending == "results":
            assert outcome == tags
        elif ending == "timeout":  # On a loaded machine, the others may run out of time too.
            first, *others = re.sub(r"note did not return in .*? running\.", "late", str(outcome)).split()
            assert first == "late" and all(got in (tag, "late") for got, tag in zip(others, tags[1:], strict=True))
        else:
            assert outcome is None if ending == "cancel" else isinstance(outcome, ExecutionInterrupted)
            self.predict("action", None, ExecutionInterrupted)

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive")
    @rule(cancel=st.booleans(), fault=st.sampled_from([None, "refused", "429", *LOSSES]), early=st.booleans())
    def stop_an_action(self, cancel, fault, early):
        """The fault meets the stop, which is repeated whatever `recover` says. An early one overtakes its action."""
        arrived, overtaken = threading.Event(), threading.Event()

        def overtake(call, apply):
            arrived.set()
            overtaken.wait(PATIENCE)
            return apply()

        async def stop(scope):
            await until(arrived.is_set if early else self.machine.spinning.is_set)
            scope.cancel() if cancel else await self.executor.interrupt()

        async def run():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stop, tasks.cancel_scope)
                with pytest.raises(ExecutionInterrupted):
                    await self.execute(code)

        code = f"spin {next(self.tags)}"
        if early:
            self.cloud.inject("exec", overtake)
            self.never.add(code)
        self.predict("action", None, ExecutionInterrupted)
        assert self.outcome(run, fault=fault, skip=not early) is None
        overtaken.set()
        wait_until(lambda: not self.machine.spinning.is_set())

    @rule(fault=faults)
    def send(self, fault):
        self.check("values", fault, None, self.executor.send_variables, {"x": next(self.tags)})

    @rule(name=st.sampled_from("ab"), fault=faults)
    def upload(self, name, fault):
        data = next(self.tags).encode()
        if self.check("file", fault, None, self.executor.upload, data, name) is None:
            self.files[name] = data

    @rule(name=st.sampled_from("ab"), fault=faults)
    def download(self, name, fault):
        self.check("file", fault, self.files.get(name, FileNotFoundError), self.executor.download, name)

    @rule(fault=faults)
    def snapshot(self, fault):
        async def take():
            self.snapshots.append((await self.executor.snapshot(), dict(self.files)))

        self.check("snapshot", fault, None, take)

    @precondition(lambda self: self.snapshots)
    @rule(index=st.integers(0, 9), fault=faults)
    def restore(self, index, fault):
        snapshot, files = self.snapshots[index % len(self.snapshots)]
        if self.check("restore", fault, {}, self.executor.restore, snapshot) == {}:
            self.files = dict(files)

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive" and self.snapshots)
    @rule(stall=st.sampled_from(["in a snapshot", "before the change", "after the change"]))
    def cancel_a_snapshot_or_a_restore(self, stall):
        snapshot, files = self.snapshots[0]
        call = [self.executor.snapshot] if stall == "in a snapshot" else [self.executor.restore, snapshot]

        async def run():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(*call)
                await until(self.machine.spinning.is_set)
                tasks.cancel_scope.cancel()

        self.machine.stall = stall
        self.predict("values", None, ExecutionInterrupted)
        assert self.outcome(run) is None
        wait_until(lambda: not self.machine.spinning.is_set())
        self.machine.stall = None
        if stall == "after the change":
            self.files, self.kernel = dict(files), "known dead"

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive")
    @rule(close=st.booleans())
    def call_concurrently(self, close):
        tags = [next(self.tags) for _ in range(4)]
        calls = [self.portal.start_task_soon(self.execute, f"echo {tag}") for tag in tags]
        if close:
            self.close(None)
        for tag, call in zip(tags, calls, strict=True):
            assert (close and isinstance(call.exception(), ExecutorError)) or call.result() == tag

    @precondition(lambda self: self.state == "ready" and self.kernel == "alive" and self.library == "asyncio")
    @rule()
    def give_up_a_blocking_call_while_the_loop_is_paused(self):
        """The call waits for its turn behind an action. Once it has raised, it must never run."""
        tag, held = next(self.tags), Held()
        self.cloud.inject("exec", held)
        first = self.portal.start_task_soon(self.execute, f"echo {tag}")
        assert held.arrived.wait(PATIENCE)
        self.never.add(f"echo late {tag}")
        tasks = self.count_tasks()
        with ThreadPoolExecutor(1) as thread:
            late = thread.submit(self.executor.blocking, f"echo late {tag}")
            wait_until(lambda: self.count_tasks() > tasks)
            with self.loop_paused():
                assert isinstance(late.exception(PATIENCE), ExecutorUnusable)
                held.released.set()
                assert held.applied.wait(PATIENCE)
        assert first.result() == tag

    @rule()
    def interrupt_between_actions(self):
        self.portal.call(self.executor.interrupt)

    @precondition(lambda self: self.late)
    @rule()
    def deliver_a_late_request(self):
        def deliver(apply):
            with contextlib.suppress(BriqError):
                apply()

        thread = threading.Thread(target=deliver, args=[self.late.pop()])
        thread.start()
        thread.join(0.2)  # one that opens a job waits for it

    @precondition(lambda self: self.state == "ready" and self.kernel != "gone")
    @rule(mishap=st.sampled_from(["warm", "warm", "dead", "dead", "cold", "cold", "gone"]))
    def disturb(self, mishap):
        self.was_known_dead = self.kernel == "known dead"
        if mishap == "warm":
            return self.machine.wake_warm()
        self.machine.has_kernel = False
        if mishap != "dead":
            self.machine.wake_cold() if mishap == "cold" else self.cloud.close()
        if mishap == "gone" or self.kernel in ("alive", "dead"):
            self.kernel = mishap

    @rule(fault=st.sampled_from([None, refused, rate_limited, unanswered, dropped, forbidden]))
    def close(self, fault):
        if fault:
            self.cloud.inject("destroy", fault)
        if fault is forbidden and self.state != "destroyed":
            with pytest.raises(BriqError) as caught:
                self.portal.call(self.executor.aclose)
            self.assert_named([caught.value])
            self.state = "poisoned"
        else:
            self.portal.call(self.executor.aclose)
            self.state = "destroyed"
        self.cloud.heal()

    @invariant()
    def the_state_is_the_models(self):
        assert self.executor.lifecycle == self.state
        assert self.cloud.most_alive <= 1
        if self.state == "destroyed":
            assert not self.cloud.machines and self.executor.sandbox is None

    @invariant()
    def nothing_runs_twice_or_when_it_must_not(self):
        ran = [code for machine in self.machines for code in machine.ran]
        assert len(set(ran)) == len(ran) and len(set(self.noted)) == len(self.noted)
        assert not self.never & set(ran)

    def finish(self):
        if self.executor is not None:
            self.portal.call(self.executor.aclose)
        assert not self.cloud.machines


@pytest.mark.timeout(3600 if os.environ.get("SOAK") else 240)
def test_the_executor_follows_its_model(anyio_backend, quick_retries, caplog, monkeypatch):
    monkeypatch.setattr("smolagents_briq._concurrency.tasks._POLL_SECONDS", 0.005)
    caplog.set_level(logging.INFO, "smolagents_briq")
    ExecutorMachine.explore(anyio_backend, examples=24)
