"""Creates and destroys that go wrong. No sandbox is lost track of, and no doubt is reported as `destroyed`."""

import time

import pytest

from smolagents_briq import AsyncBriqExecutor, ExecutorError, Lifecycle, Limits
from support.clock import CLOCK
from support.fake_briq import (
    MISSING_IMAGE,
    BriqError,
    dropped,
    failed_early,
    failed_late,
    forbidden,
    over_spend_cap,
    poll_failed,
    refused,
    service_unavailable,
    unanswered,
)

pytestmark = pytest.mark.anyio


def keys_sent(cloud):
    return [call.arguments["idempotency_key"] for call in cloud.calls if call.op == "create_sandbox"]


@pytest.mark.parametrize("borrowed", [False, True])
@pytest.mark.parametrize("fault", [service_unavailable, refused])
@pytest.mark.parametrize("seconds", [10, 60, 88])
async def test_a_create_and_a_destroy_ride_out_an_outage(server, memory_cloud, seconds, fault, borrowed):
    memory_cloud.begin_outage(seconds, fault)
    async with AsyncBriqExecutor(client=memory_cloud.client() if borrowed else None) as executor:
        memory_cloud.begin_outage(seconds, fault)
    assert executor.lifecycle is Lifecycle.DESTROYED and not memory_cloud.machines and memory_cloud.most_alive == 1


async def test_a_destroy_is_tried_until_its_deadline_and_then_raises_the_last_error(memory_cloud):
    with pytest.raises(BriqError, match="503") as caught:
        async with AsyncBriqExecutor(client=memory_cloud.client(), limits=Limits(cleanup_timeout=600)) as executor:
            memory_cloud.begin_outage(700)
            began = CLOCK.now()
    assert memory_cloud.calls[-1].time - began > 590 and "bq_000001" in caught.value.__notes__[0]
    await executor.aclose()
    assert not memory_cloud.machines


@pytest.mark.parametrize("refusal", [over_spend_cap, forbidden])
@pytest.mark.parametrize("loss", [unanswered, dropped])
async def test_a_refused_repeat_does_not_settle_a_doubt(server, memory_cloud, caplog, loss, refusal):
    memory_cloud.inject("create_sandbox", loss)
    memory_cloud.inject("create_sandbox", refusal, times=99)
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with pytest.raises(ExceptionGroup) as caught:
        await executor.start()
    name = memory_cloud.calls[0].arguments["name"]
    assert name in str(caught.value.exceptions[1].__notes__)
    assert [record.levelname for record in caplog.records if name in record.message] == ["ERROR"]
    assert executor.lifecycle is Lifecycle.POISONED
    assert not server.paths  # a borrowed client may be another account's
    memory_cloud.heal()
    await executor.aclose()
    assert not memory_cloud.machines


@pytest.mark.parametrize("failed_listings", [0, 3])
@pytest.mark.parametrize(
    ("first", "repeats"), [(unanswered, over_spend_cap), (unanswered, dropped), (failed_late, None)]
)
async def test_the_listing_finds_the_sandbox_of_a_create_in_doubt(
    server, memory_cloud, first, repeats, failed_listings
):
    server.other_rows = [{"id": "bq_other", "name": "smolagents-0123456789abcdef", "state": "running"}]
    memory_cloud.inject("create_sandbox", first)
    memory_cloud.inject("create_sandbox", repeats, times=99)
    memory_cloud.inject("list", service_unavailable, times=failed_listings)
    async with AsyncBriqExecutor() as executor:
        assert executor.sandbox.id == "bq_000001" and (await executor.execute("echo 1")).output == "1"
    assert not memory_cloud.machines and len(memory_cloud.rows) == 1


async def test_the_listing_shows_that_a_create_in_doubt_made_nothing(server, memory_cloud):
    memory_cloud.inject("create_sandbox", dropped)
    memory_cloud.inject("create_sandbox", over_spend_cap)
    executor = AsyncBriqExecutor()
    with pytest.raises(BriqError, match="Payment required"):
        await executor.start()
    assert executor.lifecycle is Lifecycle.DESTROYED and memory_cloud.count() == 3


async def test_a_refused_listing_leaves_the_doubt(server, memory_cloud):
    memory_cloud.inject("create_sandbox", unanswered)
    memory_cloud.inject(None, forbidden, times=99)
    executor = AsyncBriqExecutor()
    with pytest.raises(ExceptionGroup):
        await executor.start()
    assert executor.lifecycle is Lifecycle.POISONED and memory_cloud.machines
    memory_cloud.heal()
    await executor.aclose()
    assert not memory_cloud.machines


def failed_and_broken(call, apply):
    call.cloud.machines[apply()].state = "error"
    return failed_early(call, apply)


@pytest.mark.parametrize("fault", [failed_early, failed_and_broken, poll_failed])
async def test_a_key_that_can_never_give_a_sandbox_is_replaced(server, memory_cloud, fault):
    memory_cloud.inject("create_sandbox", fault)
    async with AsyncBriqExecutor():
        first, repeat, new = keys_sent(memory_cloud)
    assert first == repeat != new and memory_cloud.most_alive == 1 and not memory_cloud.machines


@pytest.mark.parametrize("fault", [failed_early, failed_late])
async def test_a_replayed_failure_with_a_borrowed_client_soon_gets_advice_that_works(memory_cloud, caplog, fault):
    memory_cloud.inject("create_sandbox", fault)
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with pytest.raises(ExceptionGroup) as caught:
        await executor.start()
    name = memory_cloud.calls[0].arguments["name"]
    for error in caught.value.exceptions:
        assert name in error.__notes__[0] and "sweep" in error.__notes__[0]
    assert name in caplog.text and len(keys_sent(memory_cloud)) == 6 and executor.lifecycle is Lifecycle.POISONED


async def test_a_key_that_briq_has_forgotten_settles_nothing(memory_cloud, monkeypatch):
    memory_cloud.inject("create_sandbox", unanswered)
    memory_cloud.inject("create_sandbox", over_spend_cap, times=2)
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with pytest.raises(ExceptionGroup):
        await executor.start()
    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    with pytest.raises(ExecutorError, match=r"forgotten.*sweep"):
        await executor.aclose()
    assert executor.lifecycle is Lifecycle.POISONED and len(keys_sent(memory_cloud)) == 3


async def test_an_image_that_does_not_exist_takes_one_attempt(memory_cloud):
    executor = AsyncBriqExecutor(client=memory_cloud.client(), image=MISSING_IMAGE)
    with pytest.raises(BriqError, match="manifest unknown"):
        await executor.start()
    assert executor.lifecycle is Lifecycle.DESTROYED and memory_cloud.count() == 1 and not memory_cloud.machines


@pytest.mark.parametrize("status", [301, 405])
async def test_a_wrong_address_takes_one_attempt(memory_cloud, status):
    def turned_away(call, apply):
        raise BriqError("provider", f"HTTP {status}", status=status)

    memory_cloud.begin_outage(999, turned_away)
    executor = AsyncBriqExecutor(client=memory_cloud.client())
    with pytest.raises(BriqError, match=str(status)):
        await executor.start()
    assert executor.lifecycle is Lifecycle.DESTROYED and memory_cloud.count() == 1


@pytest.mark.parametrize("first", [None, unanswered, dropped, poll_failed])
async def test_a_reply_that_spells_the_image_in_full_gives_one_sandbox_of_that_image(memory_cloud, first):
    memory_cloud.registry = "docker.io/library/"
    memory_cloud.inject("create_sandbox", first)
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        assert memory_cloud.rows[executor.sandbox.id]["image"] == "docker.io/library/python:3.12-slim"
    assert memory_cloud.most_alive == 1 and not memory_cloud.machines and len(keys_sent(memory_cloud)) <= 4
