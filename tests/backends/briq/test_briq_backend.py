"""What is sent to briq, how often, and what follows when briq says no."""

import functools
import importlib
import sys
import time

import anyio
import pytest

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    ExecutorError,
    KernelDied,
    Lifecycle,
    Limits,
    SetupError,
    TransportError,
    _cli,
)
from smolagents_briq._core import channel
from support.fake_briq import (
    BriqError,
    Cloud,
    Held,
    ProcessMachine,
    dropped,
    forbidden,
    rate_limited,
    refused,
    unanswered,
)
from support.forgery import forge
from support.helpers import PATIENCE, agent_for, until, wait_until
from support.tools import Host, double

pytestmark = pytest.mark.anyio


def test_a_run_takes_few_requests_and_no_code_is_in_argv(cloud):
    actions = ["a = sum(rows)", "b = double(a)", "final_answer(b)"]
    with BriqExecutor(client=cloud.client()) as executor:
        agent = agent_for(executor, *actions * 2, tools=[double])
        assert agent.run("Once.", additional_args={"rows": [1, 2]}) == 6
        assert cloud.count() == 7  # the destroy makes eight
        assert agent.run("Again.") == 6
        assert cloud.count() == 7 + 3
    assert cloud.count() == 11
    assert max(len(word) for call in cloud.calls if call.op == "exec" for word in call.arguments["argv"]) < 200
    assert "double" not in str([call.arguments.get("argv") for call in cloud.calls])


def test_a_host_tool_call_takes_one_request_and_runs_once(cloud):
    calls = []
    with BriqExecutor(client=cloud.client(), host_tools=["host"], recover=True) as executor:
        executor.send_tools({"host": Host(calls.append)})
        before = cloud.count()
        executor("host(1); host(2)")
        assert cloud.count() - before == 3
        for skip in range(3):
            cloud.inject("exec", unanswered, skip=skip)
            executor("host(1); host(2)")
    assert calls == [1, 2] * 4


def test_a_long_action_is_waited_for_by_further_short_requests(cloud, monkeypatch):
    def release(call, apply):
        (cloud.machine.root / "work/released").touch()
        return apply()

    with BriqExecutor(client=cloud.client(), execution_timeout=90) as executor:
        before = cloud.count()
        executor("import os, time")  # the stand-in refuses an exec that asks for more than 60 s
        monkeypatch.setattr(channel, "_LONGEST_WAIT", 1)
        cloud.inject("exec", release, skip=1)
        assert executor("while not os.path.exists('released'): time.sleep(0.01)\nprint('done')").logs == "done\n"
        assert cloud.count() - before == 1 + 2


def test_the_create_has_our_name_our_key_and_only_what_was_given(memory_cloud):
    for options in ({}, {"size": "small", "sleep": "never", "image": "mine"}):
        BriqExecutor(client=memory_cloud.client(), **options).cleanup()
    default, custom = (call.arguments for call in memory_cloud.calls if call.op == "create_sandbox")
    assert default["name"].startswith("smolagents-") and default["idempotency_key"] != custom["idempotency_key"]
    assert [default[key] for key in ("image", "size", "sleep", "env")] == ["python:3.12-slim", None, "30m", None]
    assert [custom[key] for key in ("image", "size", "sleep")] == ["mine", "small", "never"]
    assert not any(client._is_closed for client in memory_cloud.clients)


def test_our_own_client_is_closed_even_when_the_create_fails(memory_cloud, install_sdk):
    install_sdk(memory_cloud.client)
    BriqExecutor().cleanup()
    memory_cloud.inject("create_sandbox", forbidden)
    with pytest.raises(BriqError, match="forbidden"):
        BriqExecutor()
    assert [client._is_closed for client in memory_cloud.clients] == [True, True]


def test_the_module_of_the_first_release_still_has_the_executor():
    assert importlib.import_module("smolagents_briq.executor").BriqExecutor is BriqExecutor


def test_a_missing_sdk_or_key_names_the_fix(install_sdk, monkeypatch):
    install_sdk(functools.partial(forbidden, None, None))
    with pytest.raises(SetupError, match=r"BRIQ_API_KEY.*LocalBackend"):
        BriqExecutor()
    install_sdk(functools.partial(refused, None, None))
    with pytest.raises(BriqError):
        BriqExecutor()
    monkeypatch.setitem(sys.modules, "briq_cloud", None)
    with pytest.raises(SetupError, match=r"\[briq\].*LocalBackend"):
        BriqExecutor()


def test_the_check_command_walks_one_sandbox(cloud, install_sdk, capsys):
    install_sdk(cloud.client)
    assert _cli.main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 7 and "bq_000001 is confirmed destroyed" in lines[-1]
    cloud.inject("exec", dropped, skip=2)
    assert _cli.main(["check"]) == 1
    assert "reply was lost" in capsys.readouterr().err and not cloud.machines


def test_an_image_without_python_is_explained():
    cloud = Cloud(functools.partial(ProcessMachine, image="/nowhere"))
    with pytest.raises(SetupError, match=r"needs python3.*not found"):
        BriqExecutor(client=cloud.client())
    assert not cloud.machines


@pytest.mark.parametrize("op", ["create_sandbox", "exec", "destroy"])
async def test_retry_after_is_honoured(memory_cloud, op):
    memory_cloud.inject(op, functools.partial(rate_limited, retry_after=45))
    async with AsyncBriqExecutor(client=memory_cloud.client()):
        pass
    first, second = (call.time for call in memory_cloud.calls if call.op == op)
    assert second - first >= 45  # on the virtual clock


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (Cloud.close, "is gone"),
        (lambda cloud: cloud.inject("exec", rate_limited, times=99), "too many requests"),
        (
            lambda cloud: cloud.inject("exec", functools.partial(rate_limited, retry_after=9999)),
            "too many requests",
        ),
        (lambda cloud: cloud.inject("exec", dropped, times=99), "reply was lost"),
    ],
)
async def test_an_unreachable_sandbox_poisons_even_with_recover(memory_cloud, trouble, message):
    async with AsyncBriqExecutor(client=memory_cloud.client(), recover=True) as executor:
        trouble(memory_cloud)
        with pytest.raises(TransportError, match=message):
            await executor.execute("echo 1")
        assert executor.lifecycle is Lifecycle.POISONED and memory_cloud.count("exec") < 60


async def test_a_request_that_hangs_is_given_up(memory_cloud, monkeypatch):
    monkeypatch.setattr(channel, "_OVERRUN", 0.1)
    async with AsyncBriqExecutor(client=memory_cloud.client(), execution_timeout=0.1) as executor:
        monkeypatch.setattr(channel, "_SLACK", 0.1)
        memory_cloud.inject("exec", held := Held())
        with pytest.raises(TransportError, match="no answer in"):
            await executor.execute("echo 1")
        held.released.set()


async def test_a_create_that_stays_unanswered_is_named_and_found_later(memory_cloud, caplog):
    memory_cloud.inject("create_sandbox", unanswered, times=999)
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with pytest.raises(ExceptionGroup) as caught:
        await executor.start()
    first = memory_cloud.calls[0].arguments
    for text in (caplog.text, caught.value.exceptions[1].__notes__[0]):
        assert first["name"] in text and first["idempotency_key"] in text
    assert executor.lifecycle is Lifecycle.POISONED and memory_cloud.most_alive == 1
    memory_cloud.heal()
    await executor.aclose()
    assert not memory_cloud.machines


async def test_a_sandbox_that_the_sdk_could_not_destroy_is_destroyed_by_id(memory_cloud):
    def half_made(call, apply):
        raise BriqError("outcome_unknown", "it did not start", sandbox_id=apply())

    memory_cloud.inject("create_sandbox", half_made)
    with pytest.raises(BriqError, match="did not start"):
        await AsyncBriqExecutor(client=memory_cloud.client()).start()
    assert not memory_cloud.machines


async def test_a_late_create_is_destroyed_when_it_arrives(memory_cloud):
    memory_cloud.inject("create_sandbox", held := Held())
    executor = AsyncBriqExecutor(client=memory_cloud.client(), limits=Limits(create_timeout=0.05))
    async with anyio.create_task_group() as tasks:

        async def start():
            with pytest.raises(SetupError, match=r"smolagents-.*create_timeout"):
                await executor.start()

        tasks.start_soon(start)
        tasks.start_soon(start)
    held.released.set()
    await until(lambda: executor.lifecycle is Lifecycle.DESTROYED)
    assert memory_cloud.most_alive == 1 and not memory_cloud.machines


async def test_a_destroy_has_a_deadline_and_can_be_retried(memory_cloud, caplog):
    memory_cloud.inject("destroy", held := Held())
    with pytest.raises(ExecutorError, match=r"bq_000001.*cleanup_timeout"):
        async with AsyncBriqExecutor(client=memory_cloud.client(), limits=Limits(cleanup_timeout=0.5)) as executor:
            pass
    assert [record.levelname for record in caplog.records if "bq_000001" in record.message] == ["ERROR"]
    held.released.set()
    await executor.aclose()
    assert executor.lifecycle is Lifecycle.DESTROYED


async def test_a_cancellation_is_never_grouped(memory_cloud):
    memory_cloud.inject("destroy", forbidden)
    with anyio.CancelScope() as scope:
        try:
            async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
                scope.cancel()
                await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class() as cancellation:
            notes = cancellation.__notes__
            raise
    assert scope.cancelled_caught and "bq_000001" in notes[0]
    await executor.aclose()


RECORD = "with open('ran', 'a') as file: file.write('x')\n"


def test_a_lost_reply_poisons_and_nothing_is_replayed(cloud):
    with BriqExecutor(client=cloud.client()) as executor:
        cloud.inject("exec", unanswered)
        with pytest.raises(TransportError, match="may or may not have run"):
            executor(RECORD)
        assert (cloud.machine.root / "work/ran").read_text() == "x" and executor.lifecycle is Lifecycle.POISONED


def test_a_kernel_lost_to_sleep_is_reported_as_that(cloud):
    with BriqExecutor(client=cloud.client()) as executor:
        executor("x = 1")
        cloud.machine.wake_warm()
        assert executor("x").output == "1"
        cloud.machine.wake_cold()
        with pytest.raises(KernelDied, match=r"slept or restarted.*did not run"):
            executor("x")
        assert executor.lifecycle is Lifecycle.POISONED


def test_recovery_from_lost_replies_and_cold_wakes_runs_nothing_twice(cloud):
    def wake_before_the_reply(call, apply):
        apply()
        cloud.machine.wake_cold()
        dropped(call, apply)

    cloud.inject("exec", unanswered)  # the boot, which finds its supervisor running the second time
    with BriqExecutor(client=cloud.client(), recover=True) as executor:
        executor.send_tools({"double": double})
        executor.send_variables({"given": 2})
        for fault in (unanswered, dropped):
            cloud.inject("exec", fault)
            assert executor(RECORD + "given").output == "2"
        cloud.inject("exec", wake_before_the_reply)
        with pytest.raises(KernelDied, match=r"may have run.*are gone"):
            executor(RECORD)
        assert executor("double(given), open('ran').read()").output == "(4, 'xxx')"
        cloud.machine.wake_cold()
        executor.send_variables({"more": 3})
        result = executor("given + more")
        assert result.output == "5" and "kernel was restarted" in result.logs


def test_code_that_kills_the_supervisor_takes_its_kernel_along(cloud):
    with BriqExecutor(client=cloud.client(), recover=True) as executor:
        with pytest.raises(KernelDied, match="may have run"):
            executor("import os; os.kill(os.getppid(), 9)\nwhile True: pass")
        wait_until(lambda: not cloud.machine.processes())
        assert executor("1").output == "1"


def test_a_kernel_that_died_between_actions_is_noticed(cloud):
    with BriqExecutor(client=cloud.client(), recover=True) as executor:
        pid = int(executor("import os; os.getpid()").output)
        (kernel,) = [process for process in cloud.machine.processes() if process.pid == pid]
        kernel.kill()
        wait_until(lambda: kernel.status() == "zombie" and kernel.num_threads() == 1)
        with pytest.raises(KernelDied, match="did not run"):
            executor(RECORD)
        assert executor.list_files() == []


async def test_a_create_that_is_still_running_is_waited_for(memory_cloud):
    def in_progress(call, apply):
        raise BriqError("outcome_unknown", "in progress", status=409, api_code="idempotency_in_progress")

    memory_cloud.inject("create_sandbox", unanswered)
    memory_cloud.inject("create_sandbox", in_progress, times=30)
    async with AsyncBriqExecutor(client=memory_cloud.client()):
        assert memory_cloud.count("create_sandbox") == 32 and memory_cloud.most_alive == 1


def test_a_full_disk_refuses_an_upload_but_cannot_leave_an_action_waiting(cloud):
    cloud.max_file_bytes = 0
    with BriqExecutor(client=cloud.client(), host_tools=["host"]) as executor:
        executor.send_tools({"host": Host(bytes)})
        with pytest.raises(ValueError, match="free some of the sandbox's disk"):
            executor.upload(bytes(10**6), "f")
        with pytest.raises(TransportError, match="too large"):
            executor("host(10**6)")


async def test_a_reply_that_is_read_late_is_not_taken_for_an_overrun(memory_cloud, monkeypatch):
    def stale(call, apply):
        reply = forge(type="Running")(call, apply)
        time.sleep(0.3)
        return reply

    async with AsyncBriqExecutor(client=memory_cloud.client(), execution_timeout=0.1) as executor:
        monkeypatch.setattr(channel, "_OVERRUN", 0.1)
        memory_cloud.inject("exec", stale)
        assert (await executor.execute("echo 1")).output == "1"


async def test_a_cancelled_block_stays_for_its_destroy(memory_cloud, monkeypatch):
    monkeypatch.setattr("smolagents_briq._core.owner.CANCEL_GRACE", 0)  # as if the destroy outlasted it
    memory_cloud.inject("destroy", held := Held())

    async def live():
        with anyio.CancelScope() as scope:
            async with AsyncBriqExecutor(client=memory_cloud.client()):
                scope.cancel()
        assert not memory_cloud.machines

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(live)
        await until(lambda: memory_cloud.count("destroy"))
        await anyio.wait_all_tasks_blocked()
        held.released.set()


async def test_a_sandbox_that_is_already_gone_counts_as_destroyed(memory_cloud):
    def gone(call, apply):
        raise BriqError("not_found", "no such sandbox", status=404)

    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject("destroy", gone)
        memory_cloud.destroy(executor.sandbox.id)
    assert executor.lifecycle is Lifecycle.DESTROYED and memory_cloud.count("destroy") == 1


def test_the_cost_is_fetched_when_it_is_old_and_outlasts_the_sandbox(memory_cloud, monkeypatch):
    with BriqExecutor(client=memory_cloud.client()) as executor:
        row = memory_cloud.rows[executor.sandbox.id]
        row["costCentsSoFar"] = 3
        executor("echo 1")
        assert executor.usage().cost_cents == 0 and not memory_cloud.count("refresh")
        monkeypatch.setattr("smolagents_briq._backends.briq.sandbox._PRICE_SECONDS", 0)
        monkeypatch.setattr("smolagents_briq._backends.briq.sandbox._LAST_PRICE_SECONDS", PATIENCE)
        executor("echo 2")
        wait_until(lambda: executor.usage().cost_cents == 3)
        row["costCentsSoFar"] = 4
    assert executor.usage().cost_cents == 4


def test_a_forged_usage_is_still_a_number_that_never_falls(memory_cloud):
    with BriqExecutor(client=memory_cloud.client()) as executor:
        for figure in (10**400, -1):
            memory_cloud.inject("exec", forge(cpu_ms=figure, peak_bytes=figure))
            executor("echo 1")
            assert 0 < executor.usage().cpu_seconds < 1e20 and 0 < executor.usage().peak_memory_mb < 1e20
