"""Awkward but ordinary states come back the same, or are named.

A state in `states/` has a title, the code that makes it, after `!!` the names that must be reported, and after
`>>` the code that observes it. Each runs as a module of the project, so one snapshot holds a whole file of them.
With SOAK set, each also runs alone, as an action. GUEST_PYTHON names another interpreter to run them in.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from smolagents_briq import BriqExecutor
from support.helpers import save_coverage

PYTHON = os.environ.get("GUEST_PYTHON", sys.executable)
MINOR = int(subprocess.check_output([PYTHON, "-c", "import sys; print(sys.version_info.minor)"]))
OBSERVE = """
def observe(names, statements, expression):
    exec(statements, names)
    return repr(eval(expression, names)).replace(names["__name__"], "module")
"""


class State(NamedTuple):
    file: str
    title: str
    module: str
    source: str
    named: set
    observation: tuple


def read_states(file):
    text = Path(__file__).with_name("states").joinpath(f"{file}.txt").read_text()
    for number, section in enumerate(text.split("## ")[1:]):
        title, *lines = section.splitlines()
        *statements, expression = [line[3:] for line in lines if line.startswith(">> ")]
        named = {name for line in lines if line.startswith("!! ") for name in line.split()[1:]}
        source = "\n".join(line for line in lines if not line.startswith((">> ", "!! ")))
        oldest = re.search(r"\(3\.(\d+)\)", title)
        if not oldest or int(oldest[1]) <= MINOR:
            yield State(file, title, f"state_{number}", source, named, ("\n".join(statements), expression))


FILES = ["standard", "libraries", *(["slow"] if os.environ.get("SOAK") else [])]
STATES = [state for file in FILES for state in read_states(file)]


@pytest.fixture(scope="module")
def pair(unisolated):
    backend = unisolated(python=PYTHON, memory_mb=4096)
    with (
        BriqExecutor(backend=backend, execution_timeout=120, recover=True) as source,
        BriqExecutor(backend=backend, execution_timeout=120, recover=True) as target,
    ):
        yield source, target, source.snapshot()


def carry_over(source, target):
    """Through two generations, since what a restore has made must be saved as well as the original."""
    missing = target.restore(source.snapshot())
    again = target.snapshot()
    save_coverage(source)
    save_coverage(target)
    assert target.restore(again) == {}
    return missing


@pytest.fixture(scope="module")
def load(pair):
    source, target, empty = pair
    loaded = {}

    def load(file):
        if file not in loaded:
            source.restore(empty)
            for state in (each for each in STATES if each.file == file):
                source.upload(state.source.encode(), f"{state.module}.py")
                source(f"import {state.module}")
            source(OBSERVE)
            loaded.clear()
            loaded[file] = carry_over(source, target)
        return loaded[file]

    return load


@pytest.mark.parametrize("state", STATES, ids=lambda state: state.title)
def test_a_state_in_a_module_comes_back_the_same_or_is_named(pair, load, state):
    source, target, _ = pair
    missing = load(state.file)
    named = {name.partition(".")[2]: why for name, why in missing.items() if name.startswith(f"{state.module}.")}
    assert named.keys() == state.named and all(named.values()), named
    observe = f"observe(vars({state.module}), *{state.observation})"
    assert target(observe).output == source(observe).output
    assert all(name.startswith("state_") for name in missing), missing


@pytest.mark.parametrize("state", STATES if os.environ.get("SOAK") else STATES[:3], ids=lambda state: state.title)
def test_a_state_in_an_action_comes_back_the_same_or_is_named(pair, state):
    source, target, empty = pair
    source.restore(empty)
    source(state.source + OBSERVE)
    missing = carry_over(source, target)
    assert missing.keys() == state.named, missing
    observe = f"observe(globals(), *{state.observation})"
    assert target(observe).output == source(observe).output
