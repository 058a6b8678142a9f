import pytest
from smolagents import ActionStep, CodeAgent, LocalPythonExecutor

from smolagents_briq import BriqExecutor, CodeError, ExecutionTimeout, Limits, attach_figures
from smolagents_briq.testing import ScriptedModel
from support.helpers import agent_for

RED, BLUE = "Image.new('RGB', (3, 2), 'red')", "Image.new('RGB', (4, 2), 'blue')"


@pytest.fixture(scope="module")
def module_executor(unisolated):
    limits = Limits(image_pixels=700_000)
    with BriqExecutor(backend=unisolated(), rich_values=True, recover=True, limits=limits) as executor:
        executor("import matplotlib.pyplot as plt, IPython.display, time\nfrom PIL import Image")
        yield executor


def sizes(executor):
    return [figure.size for figure in executor.figures]


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        (
            "plt.figure(figsize=(1, 1)); plt.figure(figsize=(2, 1)); plt.show(); plt.show()",
            [(100, 100), (200, 100)],
        ),
        ("plt.figure(figsize=(1, 1)).show(); plt.close()", [(100, 100)]),
        ("display(plt.figure(figsize=(1, 1))); plt.close()", [(100, 100)]),
        (f"display({RED}); IPython.display.display({BLUE})", [(3, 2), (4, 2)]),
        (f"{RED}.save('a.jpg'); display(IPython.display.Image('a.jpg'))", [(3, 2)]),
        (f"{RED}.show()", [(3, 2)]),
        ("plt.plot([1]); plt.close(); display('text')", []),
    ],
)
def test_figures_are_what_the_last_action_showed(executor, code, shown):
    logs = executor(code).logs
    assert sizes(executor) == shown and logs.count("went to the application") == len(shown)
    executor("pass")
    assert executor.figures == []


def test_code_that_is_refused_has_shown_nothing(executor):
    executor(f"display({RED})")
    with pytest.raises(ValueError, match="code_bytes"):
        executor("#" * (Limits().code_bytes + 1))
    assert executor.figures == []


def test_each_show_starts_a_new_chart(executor):
    result = executor("plt.plot([1, 2]); plt.show(); plt.plot([1, 2]); plt.show(); final_answer('done')")
    first, second = executor.figures
    assert result.output == "done" and first.tobytes() == second.tobytes() and len(first.getcolors(9999)) > 2


@pytest.mark.parametrize(("ending", "error"), [("1/0", CodeError), ("time.sleep(60)", ExecutionTimeout)])
def test_an_action_that_fails_keeps_its_figures(executor, ending, error):
    executor.execution_timeout = 1
    with pytest.raises(error):
        executor(f"display({RED}); {ending}")
    assert executor.figures[0].getpixel((0, 0)) == (255, 0, 0)


def test_a_figure_that_does_not_fit_is_left_out_and_explained(executor):
    logs = executor(f"big = Image.new('L', (800, 800)); display(big, big, {RED})").logs
    assert sizes(executor) == [(800, 800), (3, 2)] and "700,000 pixels (image_pixels)" in logs


def test_a_child_process_is_told_that_it_shows_nothing(executor):
    assert "not shown" in executor("!python -c 'import matplotlib.pyplot as plt; plt.figure().show()'").logs


def test_attach_figures_gives_each_step_its_own(executor):
    executor(f"display({BLUE})")
    agent = agent_for(executor, f"display({RED})", "1", "final_answer(1)", step_callbacks=[attach_figures])
    given = [executor.figures[0]]
    agent.run("Look.", images=given)
    seen = [[image.size for image in step.observations_images] for step in agent.memory.steps[1:]]
    assert seen == [[(4, 2), (3, 2)], [(4, 2)], [(4, 2)]] and len(given) == 1
    executor(f"display({RED})")
    attach_figures(step := ActionStep(1, timing=None), agent)
    assert step.observations_images is None  # It ran no code.


def test_attach_figures_refuses_another_executor():
    agent = CodeAgent(tools=[], model=ScriptedModel(), executor=LocalPythonExecutor([]))
    with pytest.raises(TypeError, match="rich_values=True"):
        attach_figures(ActionStep(1, timing=None), agent)
