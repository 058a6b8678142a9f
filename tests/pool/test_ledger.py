"""The pool's bookkeeping, with no I/O. A sandbox is a number here."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from smolagents_briq import PoolStats
from smolagents_briq._pool.ledger import Ledger, Waiter


def join(ledger, ticket):
    waiter = Waiter(ticket, lambda: None)
    ledger.enqueue(waiter)
    return waiter


def make_warm(ledger, sandbox):
    ledger.begin_start(sandbox)
    ledger.finish_start(sandbox)


def test_an_earlier_ticket_is_served_first_even_if_it_joins_later():
    ledger = Ledger(warm=0, limit=2)
    later, earlier = join(ledger, 1), join(ledger, 0)
    make_warm(ledger, 7)
    assert (earlier.outcome, later.outcome) == (7, None)


def test_a_sandbox_that_its_caller_never_saw_goes_to_the_next():
    ledger = Ledger(warm=1, limit=1)
    make_warm(ledger, 7)
    first, second = join(ledger, 0), join(ledger, 1)
    ledger.withdraw(first)
    assert second.outcome == 7 and ledger.stats() == PoolStats(0, 0, 1, 0, 0)


def test_a_closing_sandbox_counts_until_it_is_forgotten():
    ledger = Ledger(warm=1, limit=1)
    make_warm(ledger, 7)
    ledger.retire(join(ledger, 0).outcome)
    assert not ledger.needs_another()
    ledger.forget(7)
    assert ledger.needs_another()


def test_the_pause_doubles_to_a_bound_and_a_success_resets_it():
    ledger, pauses = Ledger(warm=1, limit=1), []
    for _ in range(9):
        pauses.append(ledger.fail_start(OSError()))
        assert ledger.fail_start(OSError()) is None and not ledger.needs_another()
        ledger.resume()
    assert pauses == [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15, 15]
    make_warm(ledger, 7)
    assert ledger.last_failure is None and ledger.fail_start(OSError()) == 0.2


def test_a_failure_reaches_a_caller_only_when_no_other_start_is_likely_to_serve_it():
    ledger, error = Ledger(warm=1, limit=3), OSError()
    waiter = join(ledger, 0)
    ledger.begin_start(7)
    ledger.fail_start(error)
    assert waiter.outcome is None
    ledger.fail_start(error)
    assert waiter.outcome is error


class LedgerMachine(RuleBasedStateMachine):
    """Plays the pool's part, in any order, and keeps its own account of the sandboxes."""

    @initialize(warm=st.integers(0, 3), spare=st.integers(0, 3))
    def open(self, warm, spare):
        self.warm, self.limit = warm, max(1, warm + spare)
        self.ledger = Ledger(self.warm, self.limit)
        self.numbers = itertools.count(1)
        self.alive, self.starting, self.closing, self.callers, self.woken = set(), [], [], [], []
        self.is_paused = False
        self.top_up()

    def top_up(self):
        while self.ledger.needs_another():
            sandbox = next(self.numbers)
            self.ledger.begin_start(sandbox)
            self.alive.add(sandbox)
            self.starting.append(sandbox)

    def retire(self, sandbox):
        self.ledger.retire(sandbox)
        self.closing.append(sandbox)

    @rule()
    def ask(self):
        ticket = next(self.numbers)
        self.callers.append(Waiter(ticket, lambda: self.woken.append(ticket)))
        self.ledger.enqueue(self.callers[-1])
        self.top_up()

    @precondition(lambda self: self.starting)
    @rule(choice=st.integers(0, 9), succeeds=st.booleans())
    def end_a_start(self, choice, succeeds):
        sandbox = self.starting.pop(choice % len(self.starting))
        if succeeds:
            self.ledger.finish_start(sandbox)
        else:
            self.retire(sandbox)
            assert (self.ledger.fail_start(OSError()) is None) == self.is_paused
            self.is_paused = True
        self.top_up()

    @precondition(lambda self: self.callers)
    @rule(choice=st.integers(0, 9), has_used_it=st.booleans())
    def leave(self, choice, has_used_it):
        caller = self.callers.pop(choice % len(self.callers))
        if has_used_it and isinstance(caller.outcome, int):
            self.retire(caller.outcome)
        else:
            self.ledger.withdraw(caller)

    @precondition(lambda self: self.closing or self.is_paused)
    @rule()
    def let_time_pass(self):
        if self.closing:
            self.alive.remove(self.closing[0])
            self.ledger.forget(self.closing.pop(0))
        else:
            self.ledger.resume()
            self.is_paused = False
        self.top_up()

    @invariant()
    def the_counts_are_true_and_nobody_waits_needlessly(self):
        stats = self.ledger.stats()
        held = [caller.outcome for caller in self.callers if isinstance(caller.outcome, int)]
        assert sum(stats[:4]) == len(self.alive) <= self.limit
        assert stats.leased == len(held) == len(set(held))
        assert stats.waiting == sum(caller.outcome is None for caller in self.callers)
        assert not (stats.warm and stats.waiting) and self.woken == sorted(set(self.woken))
        is_enough = stats.starting + stats.warm >= self.warm + stats.waiting
        assert is_enough or self.is_paused or len(self.alive) == self.limit

    def teardown(self):
        if hasattr(self, "ledger"):
            assert set(self.ledger.close(RuntimeError)) == self.alive
            assert all(caller.outcome for caller in self.callers) and not self.ledger.needs_another()


TestTheLedgerKeepsItsPromises = LedgerMachine.TestCase
TestTheLedgerKeepsItsPromises.settings = settings(max_examples=50)
