"""The base of the two Hypothesis state machines."""

import asyncio
import contextlib
import logging
import os
import threading
from unittest import mock

import anyio
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, invariant, run_state_machine_as_test

from support.fake_briq import Cloud
from support.helpers import wait_until
from support.memory_machine import MemoryMachine

MOVES = {"creating -> ready", "creating -> poisoned", "ready -> poisoned", "closing", "destroyed"}


class OnALoop(RuleBasedStateMachine):
    """What both machines share: a loop, a cloud, the log, and the check that nothing is left."""

    library = None
    steps = 0

    def __init__(self):
        super().__init__()
        self.threads = set(threading.enumerate())
        self.stack = contextlib.ExitStack()
        self.portal = self.stack.enter_context(start_blocking_portal(self.library))
        self.tasks = self.count_tasks()
        self.cloud = Cloud(MemoryMachine)
        self.stack.callback(self.cloud.close)
        self.log = []
        handler, logger = logging.Handler(), logging.getLogger("smolagents_briq")
        handler.emit = self.log.append
        logger.addHandler(handler)
        self.stack.callback(logger.removeHandler, handler)

    @invariant()
    def only_the_tables_moves_are_made(self):
        OnALoop.steps += 1
        assert {record.args[1] for record in self.log if record.msg == "Sandbox %s: %s"} <= MOVES

    def count_tasks(self):
        return len(self.portal.call(anyio.get_running_tasks))

    @contextlib.contextmanager
    def loop_paused(self):
        """An asyncio loop runs nothing and says that it is not running, as between two `Runner.run` calls."""
        resumed = threading.Event()

        def pause():
            with mock.patch.object(asyncio.get_running_loop(), "is_running", lambda: False):
                resumed.wait()

        pausing = self.portal.start_task_soon(pause)
        try:
            yield
        finally:
            resumed.set()
            pausing.result()

    def assert_named(self, errors):
        """Each sandbox that is left is named in an error and in an ERROR log line."""
        notes = str([getattr(error, "__notes__", None) for error in errors])
        logged = str([record.getMessage() for record in self.log if record.levelname == "ERROR"])
        assert all(id in notes and id in logged for id in self.cloud.machines)

    def teardown(self):
        with self.stack:
            self.finish()
            wait_until(lambda: self.count_tasks() == self.tasks)
        wait_until(lambda: set(threading.enumerate()) <= self.threads)

    @classmethod
    def explore(cls, library, examples):
        OnALoop.steps = 0
        examples *= int(os.environ.get("SOAK", 1))
        machine = type(cls.__name__, (cls,), {"library": library})
        run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=50))
        print(f"{cls.__name__} on {library}: {OnALoop.steps} steps")
        assert OnALoop.steps > 10 * examples
