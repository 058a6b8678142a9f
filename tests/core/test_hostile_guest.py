"""The code can replace the supervisor, so here the replies say whatever they like."""

import base64
import dataclasses
import json
import pickle
import time
import tracemalloc
import zlib

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqExecutor,
    ExecutorError,
    Lifecycle,
    Limits,
    ProtocolError,
)
from smolagents_briq._core import channel
from smolagents_briq._wire.parsing import Malformed
from smolagents_briq._wire.values.decoder import Decoder
from support.fake_briq import Cloud, ExecResult
from support.forgery import forge
from support.helpers import PATIENCE
from support.memory_machine import MemoryMachine, as_output, encoded
from support.tools import Host
from support.values import FRAME, OUTWARD

pytestmark = pytest.mark.anyio
MEMORY_CAP = 100 * 2**20  # the most that we allow, a million empty lists, takes 70 MB
MERSENNE = 2**61 - 1  # its multiples all hash to zero


def printing(stdout):
    return lambda call, apply: dataclasses.replace(apply(), stdout=stdout)


def value(node, attachment=b""):
    return b"safe:" + (node if isinstance(node, str) else json.dumps(node)).encode() + b"\n" + attachment


def tagged(tag, attachment=b"", **fields):
    return value({"__type__": tag, **fields}, attachment)


def array(dtype="<i8", shape=(1,), data=bytes(8), **fields):
    return tagged("ndarray", data, dtype=dtype, shape=shape, bytes=len(data), **fields)


def image(size, data=b"", mode="L"):
    return tagged("PIL.Image", data, mode=mode, size=size, bytes=len(data))


def series(rows, item=bytes(8), **column):
    data = {"__type__": "ndarray", "dtype": "<M8[s]", "shape": [1], "bytes": 8}
    index = {"names": [None], "range": [0, rows, 1]}
    return tagged("Series", item, name=None, index=index, values={"kind": "numpy", "data": data, **column})


def empty_frame(columns, nodes=b"[]"):
    index, labels = ({"names": [None], "range": [0, count, 1]} for count in (0, columns))
    return tagged("DataFrame", nodes, index=index, labels=labels, columns=len(nodes))


ONE = {"__type__": "ndarray", "dtype": "|b1", "shape": [1], "bytes": 1}
NONE = {"__type__": "ndarray", "dtype": "|b1", "shape": [0], "bytes": 0}
VALUES = {
    "pickle": b"pickle:" + base64.b64encode(pickle.dumps(print)),
    "no prefix": b"1",
    "not JSON": value("{"),
    "not UTF-8": b'safe:"\xff"',
    "a surrogate": value('"\\ud83d"'),
    "trailing bytes": value(1, b"more"),
    "deep lists": value("[" * 30_000 + "]" * 30_000),
    "fairly deep lists": value("[" * 200 + "]" * 200),
    "a giant integer": value("9" * 60_000),
    "a giant exponent": tagged("Fraction", data=["1e999999999"]),
    "too long": value('"' + "x" * 70_000 + '"'),
    "a repeated key": value('{"a":1,"a":2}'),
    "equal keys": tagged("dict_with_complex_keys", data=[[1, "a"], [1.0, "b"]]),
    "colliding keys": tagged("set", data=[n * MERSENNE for n in range(2000)]),
    "an unhashable key": tagged("set", data=[[]]),
    "an unknown type": tagged("dataclass", module="os", class_name="system", data={}),
    "a type that is no name": value({"__type__": []}),
    "bytes by count": tagged("bytes", data=10**12),
    "objects": array("|O"),
    "objects by list": tagged("ndarray", b"[1]", dtype="O", shape=[1], objects=3),
    "a giant dtype": array("<U99999999", data=b""),
    "a subarray dtype": array("(99999,99999)i8"),
    "a giant shape": array(shape=[10**9]),
    "a giant empty shape": array(shape=[0, 10**18], data=b""),
    "a negative shape": array(shape=[-1]),
    "a missing attachment": array()[:-1],
    "no code point": array("<U2", data=b"\xff" * 8),
    "dates without a unit": array("<M8"),
    "a broadcast field": tagged("ndarray", b"\0", shape=[10**9], fields={"a": ONE}),
    "a broadcast mask": tagged("ndarray", b"\0", shape=[1], masked=[NONE, ONE]),
    "a giant image": image([10**5, 10**5]),
    "a thin image": image([0, 10**9]),
    "a negative image": image([-1, 1]),
    "an image of no mode": image([1, 1], mode="../x"),
    "a short image": image([9, 9], zlib.compress(b"x")),
    "a broadcast column": series(10**8),
    "a giant index": series(10**18),
    "a zone that is a path": series(1, kind="zoned", zone="dateutil//etc/passwd"),
    "a year that cannot be printed": series(1, (2**43).to_bytes(8, "little"), kind="zoned", zone="Europe/Paris"),
    "an unknown column": series(1, kind="pickle"),
    "a flat column": series(1, data={**NONE, "shape": [0, 0]}),
    "a wide table": empty_frame(10**7),
    "missing columns": empty_frame(1),
}


def calling(arguments, name="host", times=1):
    return forge(arguments * times, type="Running", calls=[[name, len(arguments)]] * times)


REPLIES = {
    **{name: forge(body, status="final") for name, body in VALUES.items()},
    "a wrong id": forge(id=1),
    "a wrong boot": forge(boot="another"),
    "an unknown status": forge(status="eval"),
    "an unknown message": forge(type="Request"),
    "an unknown failure": forge(status="error", failure="x"),
    "an unknown field": forge(traceback="x"),
    "a wrong type": forge(logs=["x"]),
    "surrogate logs": forge(logs="\ud83d"),
    "long logs": forge(logs="x" * 70_000),
    "a long header": forge(logs="x" * 10**6),
    "a long name": forge(status="error", name="x" * 999),
    "an uncalled-for stop": forge(status="stopped"),
    "a tool that was not offered": calling(encoded([[], {}]), name="eval"),
    "more calls at once than are allowed": calling(encoded([[], {}]), times=2),
    "a call in the kernel's own form": forge(encoded([[], {}]), type="ToolCall", number=1, name="host"),
    "a call that is longer than its message": forge(type="Running", calls=[["host", 1]]),
    "a call with no size": forge(type="Running", calls=[["host"]]),
    "a call whose name is not one": calling(encoded([[], {}]), name="\ud800"),
    "malformed arguments": calling(encoded([[], {1: 2}])),
    "a million lists as arguments": calling(value("[[" + "[]," * 10**6 + "1],{}]")[:2_900_000]),
    "nothing": printing(""),
    "no header": printing(as_output(b"x")),
    "a header that is a list": printing(as_output(b"[]\n")),
    "bad base64": printing("1 A\n"),
    "a giant length": printing("999999999999 AAAA\n"),
    "a cut reply": printing("99 AAAA\n"),
    "more than briq carries": "flood",
}  # fmt: skip


def flood(cloud):
    cloud.machine.exec = lambda *args: ExecResult("x" * 5 * 2**20, "", 0)


@pytest.mark.parametrize("name", REPLIES)
async def test_a_forged_reply_is_a_protocol_error_in_bounded_memory(memory_cloud, name):
    calls = []
    options = {"recover": True, "rich_values": True, "host_tools": ["host"]}
    async with AsyncBriqExecutor(client=memory_cloud.client(), **options) as executor:
        await executor.send_tools({"host": Host(calls.append)})
        flood(memory_cloud) if REPLIES[name] == "flood" else memory_cloud.inject("exec", REPLIES[name])
        tracemalloc.start()
        try:
            with pytest.raises(ProtocolError), anyio.fail_after(PATIENCE):
                await executor.execute("echo 1")
            assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
        finally:
            tracemalloc.stop()
        assert executor.lifecycle is Lifecycle.POISONED and not calls


@pytest.mark.parametrize(
    "body", [encoded([{"deep": (FRAME,)}]), array(), image([1, 1], zlib.compress(b"x"))], ids=len
)
async def test_rich_values_are_refused_on_the_host_unless_asked_for(memory_cloud, body):
    assert Decoder(OUTWARD).decode(body) is not None
    async with AsyncBriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject("exec", forge(body, status="final"))
        with pytest.raises(ProtocolError):
            await executor.execute("echo 1")


def test_bombs_do_not_go_off():
    deflater = zlib.compressobj(1)
    bomb = b"".join(deflater.compress(bytes(2**20)) for _ in range(200)) + deflater.flush()
    lists = value("[" + "[]," * 10**6 + "[]]")
    tracemalloc.start()
    try:
        assert Decoder(OUTWARD).decode(image([2, 2], bomb)).size == (2, 2)
        with pytest.raises(Malformed, match="containers"):
            Decoder(OUTWARD).decode(lists)
        assert tracemalloc.get_traced_memory()[1] < MEMORY_CAP
    finally:
        tracemalloc.stop()


async def test_a_guest_that_never_finishes_is_neither_awaited_nor_hammered(monkeypatch):
    cloud = Cloud(MemoryMachine)
    async with AsyncBriqExecutor(client=cloud.client(), execution_timeout=0.5) as executor:
        monkeypatch.setattr(channel, "_OVERRUN", 1)
        cloud.inject("exec", forge(type="Running"), times=999)
        with pytest.raises(ProtocolError, match="deadline"), anyio.fail_after(PATIENCE):
            await executor.execute("echo 1")
    assert cloud.count("exec") <= 5  # the boot, the action, two polls a second apart, and one once it is overdue


async def test_a_guest_cannot_gain_time_by_calling_host_tools(memory_cloud, monkeypatch):
    def slow_call(number):
        forged = calling(encoded([[number], {}]))
        return lambda call, apply: time.sleep(0.1) or forged(call, apply)

    calls = []
    async with AsyncBriqExecutor(
        client=memory_cloud.client(), host_tools=["host"], execution_timeout=0.1
    ) as executor:
        await executor.send_tools({"host": Host(calls.append)})
        monkeypatch.setattr(channel, "_OVERRUN", 0.1)
        for number in range(1, 20):
            memory_cloud.inject("exec", slow_call(number))
        with pytest.raises(ProtocolError, match="deadline"):
            await executor.execute("echo 1")
    assert len(calls) <= 3


async def test_a_guest_cannot_call_past_the_cap(memory_cloud):
    calls = []
    limits = Limits(host_tool_calls=3)
    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["host"], limits=limits) as executor:
        await executor.send_tools({"host": Host(calls.append)})
        for n in range(1, 9):
            memory_cloud.inject("exec", calling(encoded([[n], {}])))
        with pytest.raises(ProtocolError):
            await executor.execute("echo 1")
    assert calls == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda executor: executor.list_files(), forge(b'["../../.bashrc"]')),
        (lambda executor: executor.list_files(), forge(b"{}")),
        (lambda executor: executor.download("f"), forge(bytes(101))),
        (lambda executor: executor.download("f"), forge(status="final")),
        (lambda executor: executor.download("f"), calling(b"")),
        (lambda executor: executor.send_tools({"host": Host(str)}), forge(b"{}")),
    ],
)
async def test_other_calls_distrust_their_replies_too(memory_cloud, call, fault):
    limits = Limits(transfer_bytes=100)
    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["host"], limits=limits) as executor:
        memory_cloud.inject("exec", fault)
        with pytest.raises(ProtocolError):
            await call(executor)


WORDS = [
    "__type__",
    "data",
    "dtype",
    "shape",
    "bytes",
    "kind",
    "index",
    "values",
    "names",
    "range",
    "levels",
    "codes",
    "freq",
    "zone",
    "mode",
    "size",
    "exact",
]
TAGS = [
    "ndarray",
    "PIL.Image",
    "Series",
    "DataFrame",
    "set",
    "tuple",
    "Decimal",
    "datetime",
    "timedelta",
    "dict_with_complex_keys",
    "<i8",
    "L",
]
nodes = st.recursive(
    st.one_of(
        st.none(), st.integers(), st.integers(-1, 9), st.floats(), st.text(max_size=5), st.sampled_from(TAGS)
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=5),
    max_leaves=10,
)
HONEST = encoded([FRAME, FRAME.set_index(["kind", "when"]).amount, {(1, b"x"): {2.5}}])


@settings(max_examples=300)
@given(
    st.builds(value, nodes.map(json.dumps), st.binary(max_size=16))
    | st.tuples(st.integers(0, len(HONEST)), st.binary(max_size=3), st.integers(0, 3)).map(
        lambda edit: HONEST[: edit[0]] + edit[1] + HONEST[edit[0] + edit[2] :]
    )
)
def test_a_generated_value_is_malformed_or_printable(data):
    try:
        decoded = Decoder(OUTWARD).decode(data)
    except Malformed:
        return
    assert str(decoded).encode() is not None  # as CodeAgent is about to


STATUSES = ["ok", "final", "error", "timeout", "stopped", "skipped", "died", "foreign"]
KINDS = [{"type": "Running"}, {"type": "ToolCall"}, *({"status": status} for status in STATUSES)]
FIELDS = ["id", "boot", "name", "failure", "result", "logs", "text", "cursor", "calls", "kernel_lost"]


@settings(max_examples=100)
@given(st.sampled_from(KINDS), st.dictionaries(st.sampled_from(FIELDS), nodes | st.booleans(), max_size=2), nodes)
def test_a_generated_reply_gives_a_result_or_one_of_our_errors(kind, fields, node):
    cloud = Cloud(MemoryMachine)
    with BriqExecutor(client=cloud.client(), rich_values=True) as executor:
        cloud.inject("exec", forge(value(json.dumps(node)), **kind, **fields))
        try:
            assert isinstance(executor("echo 1").logs, str)
        except ExecutorError as error:
            assert str(error).encode() is not None
    assert not cloud.machines
