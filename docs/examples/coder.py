"""An agent fixes a failing test in a git checkout and runs pytest. Its change is then on this machine, to review.

Needs git and pytest. The model is scripted: put a real one in its place.
"""

import subprocess
import tempfile
from pathlib import Path

from smolagents import CodeAgent

from smolagents_briq import LocalBackend, sandboxed
from smolagents_briq.testing import ScriptedModel

FILES = {
    "stats.py": "def mean(numbers):\n    return sum(numbers) // len(numbers)\n",
    "test_stats.py": "from stats import mean\n\n\ndef test_mean():\n    assert mean([1, 2]) == 1.5\n",
    ".gitignore": "__pycache__\n",
}
ACTIONS = (
    "import subprocess\nsubprocess.run(['python', '-m', 'pytest', '-q'])",
    "from pathlib import Path\nfile = Path('stats.py')\nfile.write_text(file.read_text().replace('//', '/'))",
    "tests = subprocess.run(['python', '-m', 'pytest', '-q'], capture_output=True, text=True)\n"
    "final_answer(tests.stdout.splitlines()[-1])",
)


def git(folder, *arguments):
    # The repository is kept beside the checkout. Inside it, the code could add a hook or a setting that git obeys.
    command = ["git", "--git-dir", folder / "repository.git", "--work-tree", folder / "checkout", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_project(folder):
    (folder / "checkout").mkdir()
    for name, text in FILES.items():
        (folder / "checkout" / name).write_text(text)
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")


def fix(checkout, isolation="auto"):
    agent = CodeAgent(
        tools=[], model=ScriptedModel(*ACTIONS), additional_authorized_imports=["subprocess", "pathlib"]
    )
    with sandboxed(agent, backend=LocalBackend(isolation=isolation, workdir=checkout)):
        return agent.run("A test fails. Fix the code, and run the tests again.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_project(folder)
        print("pytest:", fix(folder / "checkout"))
        print(git(folder, "diff"))
