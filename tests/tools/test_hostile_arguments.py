"""No argument can keep the host's loop or its CPU busy past a host tool's deadline."""

import threading
import time

import anyio
import pytest

from smolagents_briq._tools.arguments import bind
from support.helpers import until
from support.tools import Host

pytestmark = pytest.mark.anyio

SLOW, BAIT = "^(a|aa)+$", "a" * 200 + "!"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EITHER = {"anyOf": [{"items": {"$ref": "#"}, "minItems": 2}, {"items": {"$ref": "#"}, "minItems": 3}]}


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name == "smolagents-briq"}


def nested(depth):
    return [nested(depth - 1)] if depth else []


async def check(schema, value):
    tool = Host(lambda x: None)
    tool.inputs = {"x": schema}
    return await bind("host", tool, [value], {})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, BAIT),
        ({"items": {**DRAFT_7, "pattern": SLOW}}, [BAIT]),
        ({"propertyNames": {"pattern": SLOW}}, {BAIT: 1}),
        ({"patternProperties": {SLOW: {}}}, {BAIT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {BAIT: 1}),
        (EITHER, nested(60)),
    ],
    ids=lambda each: next(iter(each))[:20] if isinstance(each, dict) else "",
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_check_that_would_never_end_stops_at_the_deadline(schema, value):
    await check({}, None)  # The first one imports jsonschema.
    before = our_threads()
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await check(schema, value)
    await until(lambda: our_threads() <= before)


async def test_cancelling_ends_a_check_that_has_no_deadline():
    before = our_threads()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(check, EITHER, nested(60))
        await until(lambda: our_threads() - before)
        tasks.cancel_scope.cancel()
    await until(lambda: our_threads() <= before)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_unique_items_take_linear_time_even_where_hashes_collide():
    started = time.process_time()
    for many in ([{"n": n} for n in range(20_000)], [[n * (2**61 - 1)] for n in range(20_000)]):
        assert await check({"uniqueItems": True}, many) == {"x": many}
        with pytest.raises(TypeError, match="non-unique"):
            await check({"uniqueItems": True}, [*many, many[7]])
    assert time.process_time() - started < 30  # Comparing each pair would take ten minutes.


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(\w+\s?)*$"}, "two words", "abcdefghijklmnopqrstuvwxyz!"),
        ({"uniqueItems": True}, [1, True, "1", [1], {1}, {"a": 1}], [{"a": 1, "b": (2,)}, {"b": [2.0], "a": 1}]),
        ({"patternProperties": {"^n": {"type": "integer"}}}, {"n": 1, "s": "x", 1: 1}, {"n": "x"}),
        ({"properties": {"a": {}}, "patternProperties": {"^n": {}}, "additionalProperties": False}, {"a": 1, "n": 1}, {"b": 1}),
        ({"prefixItems": [{}], "unevaluatedItems": {"type": "integer"}}, ["a", 1], [1] * 1001),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ],
)  # fmt: skip
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_keywords_keep_their_meaning(schema, good, bad):
    assert await check(schema, good) == {"x": good}
    with pytest.raises((TypeError, TimeoutError), match=r"x must be|only 1,000 items|took too long"):
        await check(schema, bad)


async def test_a_schema_that_cannot_be_bounded_is_refused():
    with pytest.raises(TypeError, match="use additionalProperties"):
        await check({"allOf": [{"patternProperties": {SLOW: {}}}], "unevaluatedProperties": False}, {BAIT: 1})
