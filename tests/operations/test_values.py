import datetime as dt
import sys
import types
import zoneinfo
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image
from smolagents import AgentImage, AgentText

from smolagents_briq import BriqBackend, BriqExecutor, CodeError, Lifecycle, Limits, OutputLimitError
from support.fake_briq import Cloud
from support.helpers import agent_for
from support.values import FRAME, shape

IMPORTS = "import collections, dataclasses, datetime, enum, uuid, numpy as np, pandas as pd, pydantic, sympy\n"


@pytest.fixture(scope="module")
def module_backend():
    """Nothing here depends on the backend, and the guest's coverage can be measured on this one."""
    with closing(Cloud()) as cloud:
        yield BriqBackend(client=cloud.client())


@pytest.fixture(scope="module")
def rich(module_backend):
    limits = Limits(value_bytes=10**6, image_pixels=10**6, transfer_bytes=10**7)
    with BriqExecutor(backend=module_backend, rich_values=True, limits=limits) as executor:
        yield executor


def test_plain_values_cross_both_ways(executor):
    value = [
        (1,), {2}, frozenset({3}), b"\xff", 1j, Decimal("1.10"), dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3),
        dt.time(1, 2), dt.timedelta(1, 2, 3), Path("a/b"), {1: 2, (3, 4): 5}, float("nan"), 2**200, None,
        "🙂 \\n \\\\ ' \"", {"__type__": "set", "data": [2, 2]},
    ]  # fmt: skip
    executor.send_variables({"value": value})
    assert shape(executor("final_answer(value)").output) == shape(value)


@pytest.mark.parametrize(
    ("source", "plain"),
    [
        ("np.arange(4).sum() > 5", True),
        ("np.int64(3)", 3),
        ("np.float64(0.5)", 0.5),
        ("np.str_('a')", "a"),
        ("np.datetime64('2020-01-02T03', 'ns')", dt.datetime(2020, 1, 2, 3)),
        ("[np.datetime64('NaT', 's'), pd.NaT, pd.NA]", [None] * 3),
        ("pd.Timestamp('2020-01-02')", dt.datetime(2020, 1, 2)),
        ("pd.Timedelta(days=1)", dt.timedelta(1)),
        ("pd.Index(['a'])", ["a"]),
        ("pd.Series(['a', 'a'], dtype='string').unique()", ["a"]),
        ("collections.Counter('aab')", {"a": 2, "b": 1}),
        ("collections.namedtuple('P', 'x y')(1, 2)", (1, 2)),
        ("collections.deque([1])", [1]),
        ("{'k': 1}.keys()", ["k"]),
        ("range(2)", [0, 1]),
        ("enum.Enum('E', {'A': 'a'}).A", "a"),
        ("uuid.UUID(int=1)", "00000000-0000-0000-0000-000000000001"),
        ("dataclasses.make_dataclass('D', ['x'])((1,))", {"x": (1,)}),
        ("pydantic.create_model('M', x=(int, 1))()", {"x": 1}),
        (
            "[sympy.Integer(3), sympy.Rational(1, 3), sympy.Float(0.1), -sympy.oo]",
            [3, Fraction(1, 3), 0.1, float("-inf")],
        ),
        (
            "[sympy.sqrt(2), 1 + sympy.I, sympy.pi.evalf(25)]",
            [2**0.5, 1 + 1j, Decimal("3.141592653589793238462643")],
        ),
        ("sympy.solve(sympy.Symbol('x') - 2, dict=True), sympy.true, sympy.eye(1)", ([{"x": 2}], True, [[1]])),
        ("sympy.FiniteSet(sympy.Tuple(1, 2)), __import__('mpmath').mpf(0.5)", ([(1, 2)], 0.5)),
        ("{pd.Period('2020-01'): 1, pd.Interval(0, 1): 2}", {"2020-01": 1, "(0, 1]": 2}),
        ("np.dtype('f4'), pd.CategoricalDtype()", ("float32", "category")),
        ("__import__('array').array('i', [1])", [1]),
    ],
)
def test_other_values_become_their_natural_plain_ones(executor, source, plain):
    assert shape(executor(f"{IMPORTS}final_answer(({source}))").output) == shape(plain)
    namespace = {"__name__": __name__}
    exec(IMPORTS, namespace)
    executor.send_variables({"sent": eval(source, namespace)})
    assert shape(executor("final_answer(sent)").output) == shape(plain)


def test_a_tables_dtypes_come_back_as_text(executor, rich):
    code = f"{IMPORTS}final_answer(pd.DataFrame({{'a': [1], 'b': pd.Categorical(['x'])}}).dtypes)"
    assert executor(code).output == rich(code).output.to_dict() == {"a": "int64", "b": "category"}


@pytest.mark.parametrize("source", ["sympy.Symbol('x') + 1", "sympy.exp(10**4)", "sympy.zoo"])
def test_an_expression_that_is_no_number_is_refused(executor, source):
    with pytest.raises(CodeError, match=r"is a SymPy .*Use str\(\)") as caught:
        executor(f"{IMPORTS}final_answer({source})")
    assert "briq" not in str(caught.value)


@pytest.mark.parametrize(
    "source",
    [
        "'x' * 70_000",
        "[object()] * 20_000_000",
        "range(10**30)",
        "dict.fromkeys(range(50_000), object())",
        "[[['x' * 1000] * 1000] * 1000] * 1000",
        "[b'x' * 1000] * 1000 + [object()]",
        "pd.RangeIndex(10**12)",
    ],
)
def test_an_answer_far_over_the_limit_is_refused_before_it_is_read(executor, source):
    """Reading these to the end would take hours, or meet an object that gives another error."""
    with pytest.raises(OutputLimitError, match=r"\nOutputLimitError: The final answer is .* characters") as caught:
        executor(f"{IMPORTS}final_answer({source})")
    assert "briq" not in str(caught.value)


def test_an_earlier_runs_answers_go_in(executor):
    executor.send_variables({"text": AgentText("hi"), "image": AgentImage(Image.new("RGB", (2, 3)))})
    assert executor("type(text), text, image.size").output == "(str, 'hi', (2, 3))"


def test_rich_values_always_go_in(executor):
    executor.send_variables({"frame": FRAME, "array": np.eye(2, dtype="f4")})
    assert executor("final_answer([frame.to_csv(), str(frame.dtypes), str(array.dtype)])").output == [
        FRAME.to_csv(),
        str(FRAME.dtypes),
        "float32",
    ]


def test_a_fault_is_reported_with_its_place_and_changes_nothing(executor):
    loop = [1]
    loop.append(loop)
    deep = []
    for _ in range(2000):
        deep = [deep]
    executor.send_variables({"first": 1})
    for value, words in [
        ({"rows": loop}, r"data\['rows'\]\[1\] contains itself"),
        ([sys.__stdout__], r"data\[0\] is a TextIOWrapper.*plain data"),
        ({pd.offsets.Day(): 1}, r"data\[<Day>\] is a Day"),
        (dt.time(1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")), "zone needs a date"),
        (deep, "nested more than 100"),
    ]:
        with pytest.raises(ValueError, match=words):
            executor.send_variables({"first": 2, "data": value})
    assert executor("first").output == "1"
    with pytest.raises(CodeError, match=r"final answer\['f'\] is a TextIOWrapper"):
        executor("final_answer({'f': open('/dev/null')})")


def test_keys_that_would_merge_are_refused(executor):
    with pytest.raises(CodeError, match="keys collide"):
        executor("import enum\nfinal_answer({enum.Enum('E', 'A').A: 'a', 1: 'b'})")


def test_a_second_run_resets_what_was_given(executor):
    agent = agent_for(executor, "rows.append(3)", "final_answer(rows)", "final_answer(rows)", "final_answer(rows)")
    assert agent.run("Change it.", additional_args={"rows": [1, 2]}) == [1, 2, 3]
    assert agent.run("Look again.") == [1, 2]
    assert agent.run("A new one.", additional_args={"rows": [9]}) == [9]


def test_polars_and_arrow_tables_go_in_and_come_back(rich, executor):
    frame = pl.DataFrame({"shop": ["a", "b", "a"], "tags": [["x"], [], None], "day": [dt.date(2020, 1, 2)] * 3})
    arrow = frame.to_pandas(use_pyarrow_extension_array=True).astype({"shop": pd.ArrowDtype(pa.string())})
    rich.send_variables({"frame": frame, "arrow": arrow})
    kept, series, same = rich("final_answer([frame.filter(shop='a'), frame['day'], arrow])").output
    assert (
        kept.schema == frame.schema
        and kept.equals(frame.filter(shop="a"))
        and series.equals(frame["day"], check_names=True)
    )
    pd.testing.assert_frame_equal(same, arrow)
    executor.send_variables({"frame": frame})
    assert executor("final_answer(frame.schema)").output == {
        "shop": "String",
        "tags": "List(String)",
        "day": "Date",
    }
    with pytest.raises(CodeError, match="rich_values=True"):
        executor("final_answer(frame)")


def test_rich_values_come_back(rich):
    rich.send_variables({"frame": FRAME})
    frame, series, array, image, figure, axes = rich(
        "import numpy as np, matplotlib.pyplot as plt\nfrom PIL import Image\n"
        "figure, axes = plt.subplots(figsize=(2, 1), dpi=50)\n"
        "final_answer([frame, frame.amount, np.ones((100, 200), 'i2'), Image.new('RGB', (3, 2), 'red'), figure, axes])"
    ).output
    pd.testing.assert_frame_equal(frame, FRAME)
    pd.testing.assert_series_equal(series, FRAME.amount)
    assert (array.dtype, array.shape, array.sum()) == ("int16", (100, 200), 20_000)
    assert image.getpixel((2, 1)) == (255, 0, 0)
    assert figure.size == axes.size == (100, 50)


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("np.zeros(10**6)", "value_bytes"),
        ("pd.DataFrame({'a': ['x' * 1000] * 1001})", "value_bytes"),
        ("Image.new('1', (1001, 1000))", "image_pixels"),
        ("[Image.new('1', (800, 800))] * 2", "image_pixels"),
        ("Figure((1000, 1000))", "image_pixels"),
        ("'x' * 70000", "answer_chars"),
    ],
)
def test_rich_values_have_limits(rich, value, limit):
    with pytest.raises(OutputLimitError, match=limit):
        rich(f"{IMPORTS}from PIL import Image\nfrom matplotlib.figure import Figure\nfinal_answer({value})")
    assert rich.lifecycle is Lifecycle.READY


def test_values_going_in_have_a_limit(rich):
    unread = {"a": [0.123456789] * 2 * 10**6 + [object()]}
    for variables in (unread, {"a": np.zeros(2 * 10**6)}, {"a": np.zeros(10**6), "b": np.ones(10**6)}):
        with pytest.raises(ValueError, match="transfer_bytes"):
            rich.send_variables(variables)


def test_a_host_without_the_library_says_so(rich, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(CodeError, match=r"host cannot take.*pandas"):
        rich("import pandas as pd\nfinal_answer(pd.Series([1]))")
    assert rich("final_answer(1)").output == 1


def test_a_variables_name_must_be_text(executor):
    with pytest.raises(ValueError, match="name must be a str"):
        executor.send_variables({1: 2})


def test_json_takes_a_record_whose_field_hides_the_method_that_it_calls(executor):
    executor.send_variables({"order": types.SimpleNamespace(items=[types.SimpleNamespace(items=1)])})
    for options in ("", "indent=1, sort_keys=True"):  # These choose between json's two encoders.
        code = f"import json; json.loads(json.dumps(order, {options})), order.items[0].items"
        assert executor(code).output == "({'items': [{'items': 1}]}, 1)"
