"""An agent fixes a failing test in a copy of a git repository. Its change is shown as a diff, and then applied.

Needs git and pytest. The model is scripted: put a real one in its place.
"""

import subprocess
import tempfile
import venv
from pathlib import Path

from smolagents import CodeAgent

from smolagents_briq import LocalBackend, sandboxed
from smolagents_briq.testing import ScriptedModel

FILES = {
    "stats.py": "def mean(numbers):\n    return sum(numbers) // len(numbers)\n",
    "test_stats.py": "from stats import mean\n\n\ndef test_mean():\n    assert mean([1, 2]) == 1.5\n",
    ".gitignore": ".venv/\n.env\n__pycache__/\n.pytest_cache/\n",
    ".env": "API_KEY=stays-on-this-machine\n",
}
ACTIONS = (
    "import subprocess\nsubprocess.run(['python', '-m', 'pytest', '-q'], cwd='repo')",
    "from pathlib import Path\nfile = Path('repo/stats.py')\nfile.write_text(file.read_text().replace('//', '/'))",
    "tests = subprocess.run(['python', '-m', 'pytest', '-q'], cwd='repo', capture_output=True, text=True)\n"
    "final_answer(tests.stdout.splitlines()[-1])",
)


def make_project(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    venv.create(folder / ".venv", symlinks=True)
    for arguments in (["init", "--quiet"], ["add", "--all"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)


def fix(folder, backend):
    """Return the agent's answer and its changes. The folder is not touched."""
    agent = CodeAgent(tools=[], model=ScriptedModel(*ACTIONS))
    with sandboxed(agent, backend=backend, additional_imports=["pytest"]) as executor:
        executor.upload(folder, "repo", gitignore=True)
        answer = agent.run("A test fails in the folder repo. Fix the code, and run the tests again.")
        return answer, executor.changes("repo")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        project = Path(name)
        make_project(project)
        answer, changes = fix(project, LocalBackend(isolation="auto"))
        print(f"pytest: {answer}\n{changes}\n\n{changes.diff}")
        changes.apply()  # A real program asks first.
        print((project / "stats.py").read_text())
