"""The table, with no I/O."""

import re

import pytest

from smolagents_briq import Lifecycle
from smolagents_briq._core.lifecycle import TRANSITIONS, IllegalTransition, StateMachine, Trigger
from support.helpers import ROOT

GUARANTEES = (ROOT / "docs/guarantees.md").read_text()


def test_a_move_that_the_table_lacks_raises_and_changes_nothing():
    moves = []
    machine = StateMachine(False, lambda *move: moves.append(move))
    machine.report(Trigger.STARTED)
    for event in (Trigger.STARTED, Trigger.DESTROY_CONFIRMED):
        with pytest.raises(IllegalTransition, match=f"{event.name}.*ready"):
            machine.report(event)
    assert machine.state is Lifecycle.READY and moves == [("creating", "ready", Trigger.STARTED)]


def test_the_first_cause_is_kept():
    machine, first = StateMachine(True, lambda *move: None), KeyError()
    for event, error in [
        ("STARTED", None),
        ("TIMED_OUT", OSError()),
        ("UNREACHABLE", first),
        ("CLOSED", OSError()),
    ]:
        machine.report(Trigger[event], error)
    assert machine.cause is first


def test_the_diagram_in_the_docs_is_the_table():
    moves = {(source, target) for (source, _), targets in TRANSITIONS.items() for target in targets}
    assert set(re.findall(r"(\w+) --> (\w+)", GUARANTEES)) == {move for move in moves if move[0] != move[1]}


def test_the_errors_in_the_docs_have_the_tables_states():
    rows = re.findall(r"^\| `([A-Z_]+)` \|.*\| (\w+)[^|]* \| (\w+)[^|]* \|$", GUARANTEES, re.MULTILINE)
    documented = {Trigger[event]: tuple(states) for event, *states in rows}
    assert documented == {event: states for (source, event), states in TRANSITIONS.items() if source == "ready"}
