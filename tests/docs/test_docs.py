import inspect
import re

import pytest

import smolagents_briq
from smolagents_briq import testing
from support.helpers import ROOT, agent_for, require_isolation, run_script
from support.wheels import make_wheel

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_a_pages_examples_run_in_order(name, tmp_path):
    require_isolation()
    (tmp_path / "briq_cloud.py").write_text("from support import fake_briq\nBriq = fake_briq.Cloud().client")
    (tmp_path / "page.py").write_text("\n".join(blocks(name, "python")) + "print('The end.')")
    env = {}
    if "install_network" in (tmp_path / "page.py").read_text():  # A folder stands in for the index.
        make_wheel(tmp_path, "cowsay", "cowsay")
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    stdout, _ = run_script("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path, env=env)
    assert stdout.endswith("The end.\n")


@pytest.mark.parametrize("module_backend", ["local"], indirect=True)
def test_the_gradio_recipe_brings_an_upload_to_the_code(executor, tmp_path):
    recipe = {}
    exec(blocks("existing-agents.md", "python")[-1], recipe)
    (tmp_path / "my notes.txt").write_text("from the browser")
    agent = agent_for(executor, "final_answer(open('my notes.txt').read())")
    ui = recipe["SandboxUI"](agent, file_upload_folder=tmp_path / "uploads")
    *_, messages = ui.create_app().fn({"text": "Read it.", "files": [str(tmp_path / "my notes.txt")]}, [])
    assert "from the browser" in messages[-1].content
    assert "my notes.txt" in agent.task and str(tmp_path) not in agent.task


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        if anchor and anchor not in [heading.lower().replace(" ", "-") for heading in headings]:
            broken.append((path, anchor))
    assert not broken


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[1].strip() in (ROOT / ".ci/run").read_text()


def test_the_architecture_page_finds_every_folder_and_top_level_module():
    page, package = PAGES["architecture.md"].read_text(), ROOT / "src/smolagents_briq"
    folders = {f"{path.parent.name}/" for path in package.glob("*/**/__init__.py")}
    modules = {path.name for path in package.glob("*.py")} - {"__init__.py"}
    assert not [name for name in folders | modules if not re.search(rf"[`/]{name}", page)]


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES.values())
    things = {name: getattr(module, name) for module in (smolagents_briq, testing) for name in module.__all__}
    assert not [name for name, thing in things.items() if name not in manual or not thing.__doc__]
    members = [
        (name, member)
        for thing in things.values()
        for kind in getattr(thing, "__mro__", ())
        if kind.__module__.startswith("smolagents_briq")
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ]
    assert members and not [name for name, member in members if not member.__doc__]
