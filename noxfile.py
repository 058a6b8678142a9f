import os
import re
import shutil
import tempfile
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
nox.options.sessions = ["tests", "lint", "package"]
PYTEST = ("pytest", "-n", "3", "--dist", "worksteal")  # more workers than cores: many tests only wait


def install(session, *groups, pins=()):
    session.install("-e", ".", *pins, *nox.project.dependency_groups(PROJECT, *groups))
    # A sandbox cannot write bytecode for our source, and would compile it at every start.
    session.run("python", "-m", "compileall", "-q", "src", "tests/support", "docs/examples")


@nox.session
def tests(session):
    """The whole suite. With CHECK_COVERAGE set, it also measures branch coverage, the guest's included."""
    install(session, "test")
    if not os.environ.get("CHECK_COVERAGE"):
        session.run(*PYTEST, *session.posargs)
        return
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", *PYTEST, *session.posargs)
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session
def landlock(session):
    """The suite with Landlock as the local isolation, as it runs on a machine that has no bubblewrap."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs, env={"TEST_ISOLATION": "landlock"})


@nox.session(python=nox.project.python_versions(PROJECT))
def pythons(session):
    """The suite on each supported Python."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs)


@nox.session
def oldest(session):
    """The suite on the oldest versions that pyproject.toml allows."""
    extras = PROJECT["project"]["optional-dependencies"]
    bounds = PROJECT["project"]["dependencies"] + extras["otel"] + extras["secrets"]
    pins = [re.sub(r">=([^,;]+)[^;]*", r"==\1", requirement) for requirement in bounds]
    install(session, "test", pins=pins)
    session.run(*PYTEST, *session.posargs)


@nox.session
def libraries(session):
    """Popular libraries, programs and some of CPython's own tests, each as a script and as an action."""
    install(session, "test", "libraries")
    session.run(*PYTEST, "tests/heavy/libraries.py", *session.posargs)


@nox.session
def lint(session):
    """ruff on everything; strict mypy, and the direction of imports, on src."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def package(session):
    """Build, check the metadata, and run the quickstart from the wheel, outside the checkout."""
    session.install("build", "twine")
    quickstart = Path("docs/examples/quickstart.py").resolve()
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "build", "--quiet", "--outdir", folder)
        session.run("twine", "check", "--strict", *Path(folder).glob("smolagents*"))
        session.install(*Path(folder).glob("*.whl"))
        with session.chdir(folder):
            output = session.run("python", shutil.copy(quickstart, folder), env={"BRIQ_API_KEY": None}, silent=True)
    if "'sum': 10945" not in output:
        session.error(output)


@nox.session
def soak(session):
    """The state machines and the snapshots' differential test, unseeded and at length; 200 local sandboxes."""
    install(session, "test", "libraries")
    machines = ("tests/core/test_lifecycle_machine.py", "tests/pool/test_pool_machine.py")
    session.run("pytest", "-n", "2", "-rP", "--show-capture=stdout", *machines, env={"SOAK": "50"})
    session.run("pytest", "-n", "2", "tests/core/test_cancel_everywhere.py", env={"SOAK": "1"})
    session.run("pytest", "tests/backends/local/test_nothing_is_left.py", "-k", "many_cycles", env={"SOAK": "1"})
    session.run("pytest", "tests/agents/test_running.py", "-k", "many_runs", env={"SOAK": "1"})
    snapshots = ("tests/snapshots/test_differential.py", "tests/snapshots/test_states.py")
    session.run("pytest", "-n", "2", "--timeout", "1800", *snapshots, env={"SOAK": "10"})
    session.run("pytest", "tests/operations/review", "-k", "any_rules or any_contents", env={"SOAK": "1"})


@nox.session
def fuzz(session):
    """Run each target in tests/fuzz. Arguments go to libFuzzer."""
    session.install("-e", ".", "atheris", "numpy", "pandas", "polars", "pyarrow")
    for target in sorted(Path("tests/fuzz").glob("*.py")):
        session.run("python", target, "-max_total_time=300", *session.posargs)


@nox.session
def bench(session):
    """All of benchmarks/, or those named."""
    install(session, "test", "bench")
    everything = [
        "latency",
        "starts",
        "template",
        "footprint",
        "caps",
        "host_tools",
        "install",
        "throughput",
        "folders",
        "file_work",
        "changes",
        "snapshots",
        "service_load",
        "proxy",
    ]
    for name in session.posargs or everything:
        session.run("python", f"benchmarks/{name}.py", env={"PYTHONPATH": "tests:docs/examples"})
