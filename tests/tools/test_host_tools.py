import asyncio
import contextvars
import dataclasses
import json
import sqlite3
import sys
import threading
import types
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.lowlevel
import pandas as pd
import pydantic
import pytest
import requests
from smolagents import MCPClient, tool

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    BriqExecutor,
    CodeError,
    ExecutionInterrupted,
    ExecutorUnusable,
    Lifecycle,
    Limits,
)
from support.fake_briq import Cloud
from support.helpers import PATIENCE, ROOT, agent_for, until
from support.tools import Host, Required, closure, pick

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:host_tools names")]
REQUEST = contextvars.ContextVar("request")


@pytest.fixture(scope="module")
def module_backend():
    """Nothing here depends on the backend, and the guest's coverage can be measured on this one."""
    with closing(Cloud()) as cloud:
        yield BriqBackend(client=cloud.client())


@pytest.fixture(scope="module")
def hosting(module_backend):
    limits = Limits(host_tool_calls=30, value_bytes=10_000)
    names = ["host", "pick", "scale", "add", "helper", "final_answer_check"]
    with BriqExecutor(backend=module_backend, host_tools=names, limits=limits, recover=True) as executor:
        yield executor


def test_tools_that_the_sandbox_refuses_work(hosting):
    for scale in (Required(3), closure(3)):
        hosting.send_tools({"scale": scale})
        assert hosting("scale(5), scale(x=1), scale({'x': 2})").output == "(15, 3, 6)"


def test_a_tool_can_hold_a_connection_and_return_a_table(hosting):
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.executescript("create table t (n); insert into t values (1), (2)")
    hosting.send_tools({"host": Host(lambda query: pd.read_sql(query, connection))})
    assert hosting("int(host('select n from t').n.sum())").output == "3"
    connection.close()


def test_an_mcp_tool_works_only_on_the_host(hosting, executor):
    from mcp import StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=[str(ROOT / "tests/support/mcp_server.py")])
    with MCPClient(server, structured_output=False) as tools:
        assert agent_for(hosting, "final_answer([add(a=2, b=3), add(4)])", tools=tools).run("Add.") == ["5", "4"]
        with pytest.raises(ValueError, match=r"add cannot run in the sandbox(.|\n){,200}host_tools"):
            executor.send_tools({"add": tools[0]})


def test_a_managed_agent_runs_in_its_own_sandbox(hosting, executor):
    helper = agent_for(executor, "final_answer(n * 2)", name="helper", description="Doubles.")
    manager = agent_for(hosting, "final_answer(helper('Double it.', {'n': 21}))", managed_agents=[helper])
    assert manager.run("Delegate.").endswith("42")
    with pytest.raises(CodeError, match=r"TypeError: helper\(\) is missing .*: task"):
        hosting("helper()")


def test_a_name_that_matches_no_tool_is_warned_of(hosting):
    with pytest.warns(UserWarning, match="host_tools names .*final_answer_check"):
        hosting.send_tools({})


class Rejected(PermissionError):
    pass


class Refusal(requests.ConnectionError):
    pass


@pytest.mark.parametrize(
    ("error", "catch", "seen"),
    [
        (KeyError("k"), "KeyError", "('KeyError', \"'k'\")"),
        (Rejected("no"), "PermissionError", "('Rejected', 'no')"),
        (FileNotFoundError(2, "Gone", "f"), "FileNotFoundError", "('FileNotFoundError', \"[Errno 2] Gone: 'f'\")"),
        (SystemExit(3), "Exception", "('SystemExit', '3')"),
        (ExceptionGroup("g", [KeyError()]), "Exception", "('ExceptionGroup', 'g (1 sub-exception)')"),
        (requests.HTTPError("404"), "__import__('requests').HTTPError", "('HTTPError', '404')"),
        (Refusal("no"), "__import__('requests').ConnectionError", "('Refusal', 'no')"),
        (
            json.JSONDecodeError("Bad", "", 0),
            "__import__('json').JSONDecodeError",
            "('JSONDecodeError', 'Bad: line 1 column 1 (char 0)')",
        ),
        (UnicodeError("x"), "ValueError", "('UnicodeError', 'x')"),
    ],
)
def test_an_exception_crosses_without_its_traceback(hosting, error, catch, seen):
    def private_function(x):
        raise error

    hosting.send_tools({"host": Host(private_function)})
    assert hosting(f"try: host()\nexcept {catch} as e: r = type(e).__name__, str(e)\nr").output == seen
    with pytest.raises(CodeError) as caught:
        hosting("host()")
    assert "private_function" not in str(caught.value) and "test_host_tools" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("pick('12')", "items must be array of integer"),
        ("pick([1, '2'])", "items must be array of integer"),
        ("pick([True])", "items must be array of integer"),
        ("pick([1], 'middle')", r"mode must be \['min', 'max'\]"),
        ("pick([1], sanitize_inputs_outputs=True)", "no argument 'sanitize_inputs_outputs'"),
        ("pick([1], items=[2])", "two values"),
        ("pick([1], 'min', 1, 2)", "takes 3 arguments"),
        ("pick()", "missing 1 required"),
        ("pick([print])", "is a builtin_function"),
        ("pick([1] * 10_000)", "value_bytes"),
        ("pick(__import__('numpy').arange(2))", "Return arrays as lists"),
    ],
)
def test_arguments_are_checked(hosting, call, words):
    hosting.send_tools({"pick": pick})
    with pytest.raises(CodeError, match=words):
        hosting(call)
    assert hosting("pick([2, 1], limit=None)").output == "1"


def test_an_exception_keeps_only_the_attributes_that_its_text_shows(hosting):
    def fetch(x):
        raise urllib.error.HTTPError("https://host/?key=private", 404, "Not Found", {}, None)

    hosting.send_tools({"host": Host(fetch)})
    hosting("import urllib.error\ntry: host()\nexcept urllib.error.URLError as e: error = e")
    assert (
        hosting("error, error.code, error.reason").output
        == "(HTTPError('HTTP Error 404: Not Found'), 404, 'Not Found')"
    )
    assert "private" not in hosting("vars(error), error.args").output
    with pytest.raises(CodeError, match="came from a tool on the host, without any attribute 'url'"):
        hosting("error.url")


def test_exceptions_that_keep_their_data_out_of_sight_cross_too(hosting, tmp_path):
    hosting.send_tools({"host": Host(lambda x: Hit() if x else (tmp_path / "absent").read_text())})
    caught = hosting("import pydantic\ntry: host(1)\nexcept pydantic.ValidationError as e: r = str(e)\nr").output
    assert "4 validation errors for Hit" in caught
    assert hosting("try: host()\nexcept OSError as e: r = e.errno, e.filename[-6:]\nr").output == "(2, 'absent')"


def test_an_exception_does_not_import_a_file_of_the_working_folder(hosting):
    def fail(x):
        raise type("Custom", (KeyError,), {"__module__": "application"})("k")

    hosting.upload(b"print('ran')", "application.py")
    hosting.send_tools({"host": Host(fail)})
    assert "ran" not in hosting("try: host()\nexcept KeyError: pass").logs


@tool
def add(counts: dict[str, int], pair: tuple[int, str] = (1, "a"), rows: list[dict] = (), where: Path = "") -> str:
    """Takes containers.

    Args:
        counts: Numbers by name.
        pair: A number and a word.
        rows: Dicts.
        where: A class that smolagents calls an object.
    """
    return "called"


def test_arguments_are_checked_all_the_way_down(hosting):
    hosting.send_tools({"add": add})
    hosting("from pathlib import Path")
    assert hosting("add({'a': 1}, (2, 'b'), [{}], Path('p'))").output == "'called'"
    for arguments, words in [
        ("{'a': 'x'}", r"counts must be object of integer. At counts\['a'\]: this str is not"),
        ("b'x'", "this bytes is not of type object"),
        ("Path('p')", "Path is not of type object"),
        ("{'a': 1.0}, None", "this float is not of type integer"),
        ("{}, ('b', 2)", r"At pair\[0\]"),
        ("{}, rows=[{}, Path('p')]", r"At rows\[1\]"),
        ("{}, where='p'", "this str is not of type object"),
    ]:
        with pytest.raises(CodeError, match=words):
            hosting(f"add({arguments})")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": 1}, "1", "0"),
        ({"type": "string", "pattern": "^[a-z]+$"}, "'ab'", "'../ab'"),
        ({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}, "{'n': 1}", "{}"),
        ({"type": "string", "anyOf": [{"type": "integer"}, {"type": "null"}]}, "1", "'1'"),
        ({"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}, "{1, 2}", "(1, 3)"),
        ({"type": "array", "items": [{"type": "integer"}]}, "[1]", "['1']"),
        ({"type": ["array", "string"], "items": {"type": "array", "items": True}}, "'x'", "[1]"),
    ],
)
def test_any_json_schema_is_enforced(hosting, schema, good, bad):
    checked = Host(lambda x: "called")
    checked.inputs = {"x": {**schema, "description": "An input."}}
    hosting.send_tools({"host": checked})
    assert hosting(f"host(x={good})").output == "'called'"
    with pytest.raises(CodeError, match=r"TypeError: host\(\): x must be"):
        hosting(f"host(x={bad})")


class Span(NamedTuple):
    index: int
    count: int


@dataclasses.dataclass
class Author:
    name: str


class Hit(pydantic.BaseModel):
    title: str
    url: pydantic.HttpUrl
    authors: dict[str, list[Author]]
    span: Span
    token: str = pydantic.Field("private", exclude=True)


@dataclasses.dataclass
class Page:
    items: list
    extra: object


def test_the_fields_of_a_result_are_attributes_and_keys(hosting):
    hit = Hit(title="T", url="https://example.com/", authors={"main": [Author("A")]}, span=Span(3, 4))
    page = Page([hit, pydantic.RootModel[list[Hit]]([hit])], types.SimpleNamespace(span=Span(1, 2)))
    hosting.send_tools({"host": Host(lambda x: page)})
    hosting("import copy, json\npage = copy.deepcopy(host())\nhit = page.items[0]\nhit.title += '!'")
    read = "hit.title, hit['title'], hit.authors['main'][0].name, hit.span.count, page['items'][1][0].url"
    assert hosting(f"final_answer([{read}])").output == ["T!", "T!", "A", 4, "https://example.com/"]
    assert (
        hosting("page.extra.span._asdict(), json.dumps(page.extra)").output
        == """({'index': 1, 'count': 2}, '{"span": [1, 2]}')"""
    )
    hosting(
        "import multiprocessing, operator\nwith multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "    assert pool.map(operator.attrgetter('span.index'), [hit]) == [3]"
    )
    answer = hosting("final_answer(page)").output
    assert type(answer) is dict and answer["extra"] == {"span": (1, 2)} and "private" not in str(answer)
    with pytest.raises(CodeError, match=r"no field 'token'. It is a dict with the keys \['title'"):
        hosting("hit.token")


def test_audio_is_data_and_never_a_path_on_the_host(hosting):
    listener = Host(len)
    listener.inputs = {"x": {"type": "audio", "description": "A sound."}}
    hosting.send_tools({"host": listener})
    assert hosting("host((16_000, [0.0]))").output == "2"
    for path in ("'speech.wav'", "__import__('pathlib').Path('speech.wav')"):
        with pytest.raises(CodeError, match="x must be audio"):
            hosting(f"host({path})")


def test_a_result_that_cannot_cross_is_an_error_in_the_action(hosting):
    hosting.send_tools({"host": Host(lambda x: {"lock": threading.Lock()})})
    with pytest.raises(CodeError, match=r"result of host\['lock'\] is a lock"):
        hosting("host()")


def test_calls_are_capped_for_each_action(hosting):
    calls = []
    hosting.send_tools({"host": Host(calls.append)})
    with pytest.raises(CodeError, match=r"30 times \(host_tool_calls\)"):
        hosting("for n in range(99): host(n)")
    hosting("host(30)")
    assert calls == list(range(31))


def test_threads_can_call_and_processes_are_told_that_they_cannot(hosting):
    hosting.send_tools({"host": Host(lambda x: x * x)})
    code = "from concurrent.futures import ThreadPoolExecutor as T\nwith T(8) as t: r = list(t.map(host, range(16)))\nr"
    assert hosting(f"{code} == [n * n for n in range(16)]").output == "True"
    with pytest.raises(CodeError, match="child process cannot call"):
        hosting("import multiprocessing as m\ndef f(n): return host(n)\nwith m.Pool(1) as p: p.map(f, [1])")


def test_a_tool_that_is_no_longer_offered_is_gone(hosting):
    hosting.send_tools({"host": Host(str)})
    hosting("alias = host")
    hosting.send_tools({})
    for name in ("host", "alias"):
        with pytest.raises(CodeError, match="NameError"):
            hosting(f"{name}(1)")


async def test_tools_run_in_the_right_thread_with_the_callers_context(memory_cloud):
    seen = []

    async def on_loop(x):
        await anyio.lowlevel.checkpoint()
        seen.append((threading.get_ident() == loop_thread, REQUEST.get()))

    loop_thread = threading.get_ident()
    async with AsyncBriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        REQUEST.set("r1")
        await executor.send_tools({"note": Host(on_loop)})
        await executor.execute("call 1")
        await executor.send_tools({"note": Host(lambda x: anyio.run(on_loop, x))})
        await anyio.to_thread.run_sync(executor.blocking, "call 2")
    assert seen == [(True, "r1"), (False, "r1")]


@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_actions_clock_stops_and_the_tool_has_its_own(backend):
    release = threading.Event()
    limits = Limits(host_tool_timeout=1.5)
    async with AsyncBriqExecutor(
        backend=backend, host_tools=["host"], limits=limits, execution_timeout=1
    ) as executor:
        await executor.send_tools({"host": Host(lambda x: release.wait(PATIENCE))})
        with pytest.raises(CodeError, match=r"TimeoutError: host did not return in 1.5 s"):
            await executor.execute("host()")
        release.set()
        assert (await executor.execute("host()")).output == "True"


@pytest.mark.parametrize(("anyio_backend", "make_backend"), [("asyncio", "briq"), ("trio", "local")], indirect=True)
async def test_an_action_can_be_interrupted_or_cancelled_during_a_call(backend):
    calls, release = [], threading.Event()
    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], recover=True) as executor:
        await executor.send_tools({"host": Host(lambda x: (calls.append(x), release.wait(PATIENCE), x)[2])})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(executor.execute, "kept = 1; host('cancelled')")
            await until(lambda: calls)
            tasks.cancel_scope.cancel()
        release.set()
        assert (await executor.execute("kept, host('next')")).output == "(1, 'next')"
        await executor.send_tools({"host": Host(lambda x: executor.interrupt())})
        with pytest.raises(ExecutionInterrupted, match="Variables are kept"):
            await executor.execute("host(); import time; time.sleep(60)")


def test_a_tool_cannot_call_its_own_executor_but_can_close_it(memory_cloud):
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"]) as executor:
        executor.send_tools({"note": Host(executor)})
        with pytest.raises(CodeError, match="own host tool or on_output cannot call it"):
            executor("call 1")
        executor.send_tools({"note": Host(lambda x: executor.cleanup())})
        with pytest.raises(ExecutorUnusable, match="closed"):
            executor("call 2")
    assert executor.lifecycle is Lifecycle.DESTROYED


def test_a_call_that_races_with_an_interrupt_is_not_made(memory_cloud):
    with BriqExecutor(client=memory_cloud.client(), host_tools=["note"], recover=True) as executor:
        executor.send_tools({"note": Host((calls := []).append)})
        with ThreadPoolExecutor() as threads:
            action = threads.submit(executor, "spin_then_call 1")
            memory_cloud.machine.spinning.wait()
            executor.interrupt()
        assert isinstance(action.exception(), ExecutionInterrupted) and not calls


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio has no cancelled futures
@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
async def test_a_tools_or_callbacks_own_cancellation_is_not_the_callers(backend):
    async def await_cancelled(x):
        future = asyncio.Future()
        future.cancel()
        await future

    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], on_output=await_cancelled) as executor:
        await executor.send_tools({"host": Host(await_cancelled)})
        with pytest.raises(CodeError, match="awaited something that had been cancelled"):
            await executor.execute("print(1); host()")
        assert executor.lifecycle is Lifecycle.READY


@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
async def test_cancelling_the_caller_cancels_an_async_tool(backend):
    async def give_up(x):
        scope.cancel()
        await anyio.sleep_forever()

    async with AsyncBriqExecutor(backend=backend, host_tools=["host"], recover=True) as executor:
        await executor.send_tools({"host": Host(give_up)})
        with anyio.CancelScope() as scope:
            await executor.execute("went_on = False\ntry: host()\nexcept Exception: went_on = True")
        assert scope.cancelled_caught and (await executor.execute("went_on")).output == "False"


@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
def test_a_numpy_array_fits_an_array_input(backend):
    with BriqExecutor(backend=backend, host_tools=["pick"], rich_values=True) as executor:
        executor.send_tools({"pick": pick})
        assert executor("import numpy; pick(numpy.array([3, 2]))").output == "2"
        for array in ("numpy.array([0.5])", "numpy.zeros((1, 1), int)", "numpy.array(1)"):
            with pytest.raises(CodeError, match="items must be array of integer"):
                executor(f"pick({array})")
