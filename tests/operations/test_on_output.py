import base64
import json
import threading

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, ExecutionTimeout, ExecutorUnusable
from smolagents_briq._operations import action
from support.fake_briq import refused, unanswered
from support.helpers import PATIENCE, on_one_loop_each

pytestmark = pytest.mark.anyio
COUNT = "import time\nfor n in range(15): print(n, 'é'); time.sleep(0.1)"
COUNTED = "".join(f"{n} é\n" for n in range(15))


@on_one_loop_each
async def test_an_async_callback_gets_text_while_the_action_runs(backend):
    async def on_output(text):
        pieces.append(text)

    pieces = []
    async with AsyncBriqExecutor(backend=backend, on_output=on_output) as executor:
        assert (await executor.execute(COUNT)).logs == "".join(pieces) == COUNTED
    assert len(pieces) > 1


def test_text_comes_once_across_retries_at_a_request_a_second(cloud):
    pieces = []
    with BriqExecutor(client=cloud.client(), on_output=pieces.append, recover=True) as executor:
        executor(COUNT)
        commands = [
            json.loads(base64.b64decode(call.arguments["stdin"]).partition(b"\n")[0]) for call in cloud.calls[2:]
        ]
        assert {command["text_interval"] for command in commands} == {1}  # The guest holds text back that long.
        cloud.inject("exec", unanswered, times=2)
        cloud.inject("exec", refused)
        executor(COUNT)
    assert "".join(pieces) == COUNTED * 2


def test_a_flood_is_thinned_and_the_gap_is_marked(executor):
    executor.on_output = (pieces := []).append
    assert executor.on_output == pieces.append
    executor("import sys; sys.stdout.write('x' * 30_000_000 + 'END')")
    text = "".join(pieces)
    assert "bytes skipped" in text and text.endswith("END") and max(map(len, pieces)) < 2**20 + 100


def test_a_failing_callback_is_logged_once_and_harms_nothing(executor, caplog):
    def on_output(text):
        pieces.append(text)
        with pytest.raises(ExecutorUnusable, match="own host tool or on_output"):
            executor("1")
        raise ValueError("broken")

    pieces, executor.on_output = [], on_output
    assert executor(COUNT).logs == "".join(pieces) == COUNTED
    (record,) = [record for record in caplog.records if "on_output failed" in record.message]
    assert str(record.exc_info[1]) == "broken"


@on_one_loop_each
async def test_a_stuck_callback_does_not_hold_up_the_timeout(backend, monkeypatch):
    monkeypatch.setattr(action, "_CALLBACK_GRACE", 0.1)
    release = threading.Event()
    async with AsyncBriqExecutor(
        backend=backend, on_output=lambda text: release.wait(), execution_timeout=0.7
    ) as executor:
        with pytest.raises(ExecutionTimeout), anyio.fail_after(PATIENCE):
            await executor.execute(COUNT)
    release.set()
