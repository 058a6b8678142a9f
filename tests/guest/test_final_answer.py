import pytest
from smolagents import CodeAgent, FinalAnswerTool, LocalPythonExecutor, Tool, tool

from smolagents_briq import CodeError, Lifecycle, OutputLimitError
from smolagents_briq.testing import ScriptedModel
from support.helpers import agent_for


@pytest.fixture(scope="module")
def module_backend(unisolated):
    return unisolated()


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("if True:\n    final_answer(\n        [1,\n         2])\nprint('late')", [1, 2]),
        ("try: final_answer('first')\nexcept: final_answer('second')", "first"),
        ("try: final_answer('first')\nexcept BaseException: print('late')", "first"),
        ("while True:\n    try: final_answer(1)\n    except: pass", 1),
        ("try: final_answer('first')\nfinally: final_answer('second')", "first"),
        ("x = [1]\ntry: final_answer(x)\nfinally: x.append(2)", [1]),
        ("import asyncio\nasync def f(): final_answer(2)\nawait f()", 2),
        ("final_answer(answer=None)", None),
        ("final_answer({})", {}),
        ("final_answer({'answer': 42})", {"answer": 42}),
        ("final_answer('語' * 11000)", "語" * 11000),
        ("final_answer('x' * 65534)", "x" * 65534),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_the_first_call_is_the_answer(executor, code, answer):
    result = executor(code)
    assert (result.output, result.logs, result.is_final_answer) == (answer, "", True)


def test_nothing_else_is_an_answer(executor):
    assert not executor("'final_answer(1)'").is_final_answer
    for name in ("FinalAnswerException", "Answered"):
        with pytest.raises(CodeError, match=name):
            executor(f"class {name}(BaseException): pass\nraise {name}('safe:1')")


def test_too_large_an_answer_is_refused(executor):
    with pytest.raises(OutputLimitError, match=r"final answer is 70,002 characters.*65,536 \(answer_chars\)"):
        executor("final_answer('x' * 70000)")
    assert executor.lifecycle is Lifecycle.READY


@pytest.mark.parametrize("value", ["np.arange(3)", "{'a': [np.zeros(2)]}", "(Image.new('L', (1, 1)),)"])
def test_arrays_and_images_are_refused_by_default(executor, value):
    with pytest.raises(CodeError, match="Return arrays as lists and images as bytes"):
        executor(f"import numpy as np\nfrom PIL import Image\nfinal_answer({value})")
    assert executor("final_answer(np.arange(2).tolist())").output == [0, 1]


def test_an_agent_answers_again_after_a_rejection_and_in_a_second_run(executor):
    checks = [lambda answer, memory, agent: answer > 1]
    agent = agent_for(executor, "final_answer(1)", "final_answer(2)", "final_answer(3)", final_answer_checks=checks)
    assert [agent.run("One."), agent.run("Two.")] == [2, 3]


class Cited(Tool):
    name = "final_answer"
    description = "Answers with a source."
    inputs = {"answer": {"type": "string", "description": "."}, "source": {"type": "string", "description": "."}}
    output_type = "string"

    def forward(self, answer, source):
        return self.cite(answer, source)

    def cite(self, answer, source):
        return f"{answer} [{source}]"


class Shouted(FinalAnswerTool):
    def forward(self, answer):
        return super().forward(answer).upper()


@tool
def final_answer(answer: str) -> str:
    """Answers twice.

    Args:
        answer: The answer.
    """
    return answer * 2


@pytest.mark.parametrize(
    ("custom", "code"),
    [
        (Cited(), "final_answer('a', source='b')"),
        (Shouted(), "final_answer('a')"),
        (final_answer, "final_answer('a')"),
    ],
    ids=["two inputs and a helper", "a subclass", "a function"],
)
def test_a_custom_tool_answers_as_it_does_locally(executor, custom, code):
    before = type(custom), dict(vars(custom))
    answer = agent_for(executor, code, tools=[custom]).run("Answer.")
    assert (type(custom), vars(custom)) == before
    assert answer == agent_for(LocalPythonExecutor([]), code, tools=[custom]).run("Answer.") != "a"
    assert agent_for(executor, "final_answer('a')").run("With the stock tool again.") == "a"


def test_an_agent_loaded_from_a_folder_answers(executor, tmp_path):
    from smolagents import InferenceClientModel

    CodeAgent(tools=[], model=InferenceClientModel("unused", token="unused")).save(tmp_path)
    agent = CodeAgent.from_folder(tmp_path, executor=executor, model=ScriptedModel("final_answer(7)"))
    assert agent.run("Answer.") == 7
