"""A tool in the sandbox gives what it gives locally, or is refused with the remedy."""

import ast
import dataclasses
import enum
import functools
import inspect
import os
import re
import sqlite3
import urllib.parse
from contextlib import closing
from decimal import Decimal
from math import pi
from typing import NamedTuple, Optional

import psutil
import pydantic
import pytest
import requests
from smolagents import LocalPythonExecutor, Tool, default_tools, tool

from smolagents_briq import BriqBackend, BriqExecutor, CodeError, Lifecycle
from support.fake_briq import Cloud
from support.helpers import agent_for, run_script
from support.tools import Required, Scale, closure, pick

KEY = "sk-never-travels"
TIMEOUT, RATE, IS_STRICT, CEILING, PROXY, FEE = 10, -0.1, False, float("inf"), None, Decimal("0.10")
CALLS = 0


@pytest.fixture(scope="module")
def module_backend():
    """Nothing here depends on the backend, and the guest's coverage can be measured on this one."""
    with closing(Cloud()) as cloud:
        yield BriqBackend(client=cloud.client())


@tool
def constants(timeout: int = TIMEOUT) -> list:
    """Uses its module's numbers.

    Args:
        timeout: Seconds.
    """
    return [timeout, RATE, IS_STRICT, CEILING, PROXY, FEE]


@tool
def counted() -> int:
    """Changes its module's number."""
    global CALLS
    CALLS += 1
    return CALLS


class Inherited(Scale):
    name = "inherited"


class Lazy(Scale):
    def setup(self):
        self.table = {5: "five"}
        super().setup()

    def forward(self, x: int) -> str:
        return self.table[x]


class Async(Scale):
    async def forward(self, x):
        import asyncio

        return await asyncio.sleep(0, x + 1)


class Equipped(Scale):
    pattern = re.compile(r"\d")

    def __init__(self):
        super().__init__()
        self.settings = Settings()
        self.parts = {"set": {1, 2}, "join": ", ".join, "module": re}

    @property
    def doubled(self):
        return 2 * self.settings.factor

    @classmethod
    def digits(cls, x):
        return cls.pattern.findall(str(x))

    def forward(self, x):
        return self.digits(x * self.doubled)


class Settings:
    factor = 4


class Connected(Scale):
    def __init__(self, path=":memory:"):
        super().__init__()
        self.connection = sqlite3.connect(path)


class WithSession(Scale):
    def __init__(self):
        super().__init__()
        self.session = requests.Session()  # its pool is a mapping that raises when iterated


class Converting(Scale):
    def setup(self):
        self.k = float(self.k)


class Suffixed(Scale):
    def __init__(self, is_loud=True):
        super().__init__()
        if is_loud:
            self.suffix = "!"


class Config:
    rate = 1


Config.rate = 3


class Configured(Scale):
    def forward(self, x):
        return Config.rate * x


@functools.singledispatch
def kind_of(x):
    return "anything"


kind_of.register(int, lambda x: "int")


class Dispatching(Scale):
    def forward(self, x):
        return kind_of(x)


@tool
def defaulted(home: str = os.environ["HOME"]) -> str:
    """Has a default from the environment.

    Args:
        home: A folder.
    """
    return home


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: int = 2


class Typed(Scale):
    def forward(self, x):
        return [Colour(1).name, sum(Pair(x)), Model().n]


class Model(pydantic.BaseModel):
    n: int = 1


class Circular(Scale):
    def __init__(self):
        super().__init__()
        self.ring = []
        self.ring.append(self.ring)


class Deep(Scale):
    def __init__(self):
        super().__init__()
        self.k = functools.reduce(lambda inner, _: [inner], range(20), [])


class Relative(Scale):
    def forward(self, x):
        from . import sibling

        return sibling


class FromEnvironment(Scale):
    home = os.environ["HOME"]


class Unbuildable(Scale):
    def __init__(self):
        super().__init__(len(os.environ["PYTEST_CURRENT_TEST"]) and 1)


@dataclasses.dataclass
class Point:
    x: Optional[int]  # noqa: UP045


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


golden = fibonacci


@tool
def helped(x: int) -> list:
    """Uses its module's imports and helpers.

    Args:
        x: A number.
    """
    try:
        import not_installed_anywhere  # noqa: F401
    except ImportError:
        import yaml
    return [urllib.parse.quote("a b"), round(pi, 2), golden(x), Point(x).x, yaml.safe_load("[1]"), x and helped(0)]


@tool
def keyed() -> str:
    """Uses a module's data."""
    return KEY


@tool
def local_import() -> str:
    """Imports one of the caller's own files."""
    import support

    return support.__name__


@tool
def unknown_import() -> str:
    """Imports what no index has."""
    import smolagents_briq_no_such_module

    return smolagents_briq_no_such_module.__name__


def counter():
    count = 0

    @tool
    def tick() -> int:
        """Counts."""
        nonlocal count
        count += 1
        return count

    return tick


def one() -> int:
    """Gives one."""
    return 1


def changed(instance, **attributes):
    vars(instance).update(attributes)
    return instance


@pytest.mark.parametrize(
    ("instance", "call"),
    [
        (Scale(), "scale(5)"),
        (Scale(k=1), "scale({'x': 5})"),
        (Lazy(), "scale(5)"),
        (Equipped(), "scale(5)"),
        (Circular(), "scale(5)"),
        (Typed(), "scale(5)"),
        (WithSession(), "scale(5)"),
        (changed(Scale(), name="renamed"), "renamed(5)"),
        (pick, "[pick([2, 1, 3]), pick([2, 1, 3], 'max', limit=2), pick({'items': [4]})]"),
        (helped, "helped(10)"),
        (tool(one), "one()"),
        (constants, "constants()"),
        (closure(3), "scale(5)"),
        (Inherited(), "inherited(5)"),
        (default_tools.PythonInterpreterTool(), "python_interpreter('print(1); 2')"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_it_gives_what_it_gives_locally(executor, instance, call):
    def answer(executor):
        return agent_for(executor, f"final_answer({call})", tools=[instance], max_steps=1).run("Call it.")

    assert answer(LocalPythonExecutor([])) == answer(executor)  # locally first, so that `setup` has run


def test_an_async_tool_is_a_plain_function(executor):
    executor.send_tools({"scale": Async()})
    assert executor("import asyncio\na = scale(1)\nawait asyncio.sleep(0)\na, scale(2)").output == "(2, 3)"
    assert executor("scale(5)").output == "6"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scale(k=3), "differ in k"),
        (lambda: Scale(k=KEY), "differ in k"),
        (lambda: changed(Scale(), extra=lambda: 1), "differ in extra"),
        (lambda: Connected(), "differ in connection"),
        (lambda: changed(Scale(), k=requests.Session()), "differ in k"),
        (lambda: Converting(k=3), "differ in k"),
        (lambda: Suffixed(is_loud=False), "differ in suffix"),
        (Configured, "differ in Config.rate"),
        (Dispatching, "differ in kind_of.registry"),
        (lambda: defaulted, r"differ in defaulted\(home=\)"),
        (Deep, "differ in k"),
        (Relative, "relative import"),
        (lambda: changed(tool(one), forward=lambda: 2), "forward has been replaced"),
        (FromEnvironment, "differ in home"),
        (Unbuildable, "raised KeyError"),
        (lambda: Required(2), "constructor needs k"),
        (lambda: closure("3"), "uses k, a str"),
        (lambda: counted, "uses CALLS, which a function reassigns"),
        (counter, "closure"),
        (lambda: keyed, "uses KEY"),
        (lambda: local_import, "imports support, which is your own module"),
        (lambda: tool(functools.wraps(one)(lambda: 2)), "wrapped by something"),
        (lambda: Tool.from_code("from smolagents import Tool\n" + inspect.getsource(Scale)), "source of Scale"),
        (lambda: agent_for(None, name="helper", description="Helps."), "managed agent"),
        (default_tools.UserInputTool, "asks the user"),
    ],
)
@pytest.mark.filterwarnings("ignore:The tool scale reads")
def test_it_is_refused_in_a_few_lines(executor, make, reason):
    executor.send_tools({"scale": Scale()})
    instance = make()
    with pytest.raises(ValueError, match=reason) as caught:
        executor.send_tools({instance.name: instance})
    text = str(caught.value)
    assert f"host_tools=[{instance.name!r}]" in text and len(text) < 400 and KEY not in text
    assert executor("scale(5)").output == "5"


def test_one_error_names_every_tool_that_cannot_travel(executor):
    tools = {"keyed": keyed, "one": tool(one), "scale": Scale(k=3), "local_import": local_import}
    with pytest.raises(ValueError, match=r"(?s)uses KEY.*differ in k.*your own module") as caught:
        executor.send_tools(tools)
    assert "host_tools=['keyed', 'scale', 'local_import']" in str(caught.value)


def test_a_changed_constant_travels_again(executor, monkeypatch):
    executor.send_tools({"constants": constants})
    monkeypatch.setitem(globals(), "RATE", 2.5)
    executor.send_tools({"constants": constants})
    assert executor("constants()[1]").output == "2.5"


def test_a_file_of_many_tools_is_parsed_once(executor, tmp_path, monkeypatch):
    source = "from smolagents import Tool\n" + inspect.getsource(Scale)
    for n in range(20):
        source += f"class Plain{n}(Scale):\n    name = 't{n}'\n"
        source += f"class Own{n}(Scale):\n    name = 'u{n}'\n    def forward(self, x): return x + {n}\n"
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kinds = [each for name, each in vars(__import__(tmp_path.name)).items() if name[-1].isdigit()]
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda text, *args, **kwargs: parsed.append(text) or parse(text, *args, **kwargs)
    )
    executor.send_tools({kind.name: kind() for kind in kinds})
    assert parsed.count(source) == 1 and executor("t19(2), u19(2)").output == "(2, 21)"


@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
def test_a_missing_package_is_explained(make_backend):
    with BriqExecutor(backend=make_backend(env={"PIP_NO_INDEX": "1"})) as executor:
        with pytest.raises(
            ValueError, match=r"(?s)smolagents_briq_no_such_module in additional_imports.*No matching"
        ):
            executor.send_tools({"unknown_import": unknown_import})
        with pytest.raises(ValueError, match="not a smolagents Tool"):
            executor.send_tools({"one": one})
        assert executor.lifecycle is Lifecycle.READY


def test_an_unknown_part_of_a_namespace_is_named_and_not_guessed(unisolated):
    @tool
    def cloudy() -> None:
        """Imports one part of a namespace package."""
        from zope import absent  # noqa: F401

    with BriqExecutor(backend=unisolated(env={"PIP_NO_INDEX": "1"})) as executor:
        with pytest.raises(ValueError, match=r"List the distributions that provide zope\.absent"):
            executor.send_tools({"cloudy": cloudy})
        with pytest.raises(TypeError, match="tools must be a Mapping"):
            executor.send_tools([cloudy])


def test_a_rebound_tool_is_put_back(executor):
    executor.send_tools({"scale": Scale()})
    assert "scale is a tool" in executor("scale = scale(5)").logs
    assert executor("scale(1)").output == "1"


def test_a_tools_traceback_shows_its_source(executor):
    executor.send_tools({"scale": Lazy()})
    with pytest.raises(CodeError, match=r"(?s)<tool scale .*self.table\[x\].*KeyError: 6"):
        executor("scale(6)")


class Unavailable(Exception):
    pass


class Failing(Scale):
    def forward(self, x):
        raise Unavailable(x)


def test_a_tools_own_exception_names_no_module_of_ours(executor):
    executor.send_tools({"scale": Failing()})
    with pytest.raises(CodeError, match=r"\nUnavailable: 5"):
        executor("scale(5)")


@pytest.mark.parametrize("make_backend", ["local"], indirect=True)
def test_every_default_tool_is_built_or_refused(make_backend, monkeypatch):
    keys = {"SERPAPI_API_KEY": "serp-secret", "BRAVE_API_KEY": "brave-secret"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    classes = [each for each in vars(default_tools).values() if isinstance(each, type) and issubclass(each, Tool)]
    refused = {}
    with BriqExecutor(backend=make_backend(secret_env=keys, env={"PIP_NO_INDEX": "1"})) as executor:
        # SpeechToTextTool cannot be made without PyTorch and a model download.
        for kind in (
            each for each in classes if not issubclass(each, default_tools.PipelineTool) and each is not Tool
        ):
            try:
                executor.send_tools({kind.name: kind()})
                assert executor(f"callable({kind.name})").output == "True"
            except ValueError as error:
                refused[kind.__name__] = str(error)
    assert list(refused) == ["UserInputTool"], refused


def test_variables_reach_tools_and_secrets_stay_out_of_errors(make_backend, cloud, caplog):
    @tool
    def variable(name: str) -> str:
        """Reads the environment.

        Args:
            name: A variable.
        """
        return os.environ[name]

    caplog.set_level("DEBUG")
    backend = make_backend(env={"PLAIN": "plain"}, secret_env={"TOKEN": KEY})
    with BriqExecutor(backend=backend) as executor:
        executor.send_tools({"variable": variable})
        assert executor("final_answer([variable('PLAIN'), variable('TOKEN')])").output == ["plain", KEY]
        with pytest.raises(CodeError, match=r"ValueError: \*\*\*") as caught:
            executor("raise ValueError(variable('TOKEN'))")
        assert executor("import sys; 'smolagents' in sys.modules").output == "False"
        argvs = [
            each.info["cmdline"]
            for each in psutil.process_iter(["cmdline"])
            if "supervisor.server" in (each.info["cmdline"] or ())
        ]
        assert argvs
    sent = [call.arguments for call in cloud.calls if call.op == "exec"]
    assert KEY not in f"{backend!r} {executor!r} {caught.value.traceback} {caplog.text} {argvs} {sent}"


def test_a_class_from_a_notebook_cell_works():
    cell = "from smolagents import Tool\n" + inspect.getsource(Scale)
    stdout, _ = run_script(
        """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        from smolagents_briq import BriqExecutor, LocalBackend

        shell = InteractiveShell.instance()
        shell.run_cell(sys.argv[1].replace("self.k * x", "None"))
        shell.run_cell(sys.argv[1])
        with BriqExecutor(backend=LocalBackend(isolation="none")) as executor:
            executor.send_tools({"scale": shell.user_ns["Scale"]()})
            print(executor("scale(5)").output)
        """,
        cell,
    )
    assert stdout == "5\n"
