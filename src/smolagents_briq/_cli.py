"""The command line: `check` walks one real sandbox through its life, and `sweep` finds leftovers on briq."""

from __future__ import annotations

import argparse
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ._backends.briq.backend import BriqBackend
from ._backends.briq.listing import ListedSandbox
from ._backends.briq.sweep import destroy_all, find_idle
from ._backends.command.backend import CommandBackend
from ._backends.local.backend import LocalBackend
from ._backends.protocol import Backend
from ._core.lifecycle import Lifecycle
from ._errors import CodeError, ExecutionTimeout, ExecutorError, ExecutorUnusable, SetupError
from ._executors.public import BriqExecutor

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


def main(argv: list[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except Exception as error:
        for each in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
            print(f"{type(each).__name__}: {each}", *getattr(each, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="smolagents-briq")
    commands = parser.add_subparsers(dest="subcommand", required=True)

    check = commands.add_parser("check", help="create one sandbox, try it, and destroy it")
    check.add_argument("--local", action="store_true", help="on this machine, not on briq")
    check.add_argument("--isolation", help="on this machine, under bubblewrap, landlock, auto or none")
    check.add_argument("--command", type=shlex.split, help="behind a command, given as one argument: 'ssh worker'")
    check.set_defaults(run=_check)

    # Without abbreviations, only the whole word --destroy destroys.
    sweep = commands.add_parser("sweep", help="list this library's idle sandboxes on briq", allow_abbrev=False)
    sweep.add_argument("--idle", type=_parse_duration, required=True, help="unused for this long: 90m, 2h, 7d")
    sweep.add_argument("--owner", help="only those made by BriqBackend(owner=OWNER)")
    sweep.add_argument("--destroy", action="store_true", help="destroy them; without this, nothing changes")
    sweep.set_defaults(run=_sweep)
    return parser


def _sweep(arguments: argparse.Namespace) -> None:
    sandboxes = find_idle(arguments.idle, arguments.owner)
    if not sandboxes:
        print("No sandbox has been idle for that long.")
        return
    _print_table(sandboxes)
    if arguments.destroy:
        destroy_all(sandboxes)
        print(f"Destroyed {len(sandboxes)}.")
    else:
        print("Nothing was changed. Add --destroy to destroy these.")


def _print_table(sandboxes: list[ListedSandbox]) -> None:
    rows = [["ID", "STATE", "OWNER", "IDLE", "COST (EUR)"]]
    for sandbox in sandboxes:
        cost = "-" if sandbox.cost_cents is None else f"{sandbox.cost_cents / 100:.2f}"
        idle = _format_duration(sandbox.idle or 0)
        rows.append([sandbox.id, sandbox.state or "-", sandbox.owner or "-", idle, cost])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)


def _parse_duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([dhms])", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with a unit, such as 45s, 90m, 2h or 7d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _format_duration(seconds: float) -> str:
    for unit, length in _UNIT_SECONDS.items():
        if seconds >= length:
            return f"{seconds / length:.1f}{unit}"
    return "0s"


def _choose_backend(arguments: argparse.Namespace) -> Backend:
    if arguments.command is not None:
        if arguments.local or arguments.isolation is not None:
            raise ValueError("--command cannot go with --local or --isolation. Choose one place.")
        return CommandBackend(arguments.command)
    if arguments.isolation is not None:
        return LocalBackend(isolation=arguments.isolation)
    return LocalBackend() if arguments.local else BriqBackend()


def _check(arguments: argparse.Namespace) -> None:
    backend = _choose_backend(arguments)
    with _step("create and set up"):
        try:
            executor = BriqExecutor(backend=backend)
        except SetupError as error:
            if arguments.command is None and arguments.isolation is None:
                # The error's own remedy is in Python.
                error.add_note("To try a sandbox on this machine, run: smolagents-briq check --isolation auto")
            raise
    with executor:
        sandbox = executor.sandbox.id
        if arguments.isolation == "auto":
            print(f"The isolation in use is {executor.sandbox.isolation}.")
        with _step("state is kept between actions"):
            executor("x = 6 * 7")
            _expect(executor("x").output, "42")
        with _step("a final answer keeps its type"):
            _expect(executor("final_answer((x, b'bytes'))").output, (42, b"bytes"))
        with _step("refusal of an answer that is not data"):
            _expect_error(executor, "final_answer(object())", CodeError)
        with _step("a timeout stops the code"):
            executor.execution_timeout = 1
            _expect_error(executor, "while True: pass", ExecutionTimeout)
        with _step("refusal of calls once poisoned"):
            _expect_error(executor, "x", ExecutorUnusable)
        with _step(f"sandbox {sandbox} is confirmed destroyed"):
            executor.cleanup()
            _expect(executor.lifecycle, Lifecycle.DESTROYED)


@contextmanager
def _step(name: str) -> Iterator[None]:
    started, verdict = time.monotonic(), "FAILED"
    try:
        yield
        verdict = "ok"
    finally:
        print(f"{verdict:<6} {time.monotonic() - started:6.2f} s  {name}", flush=True)


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise ExecutorError(f"Expected {wanted!r}, and got {found!r}.")


def _expect_error(executor: BriqExecutor, code: str, kind: type[ExecutorError]) -> None:
    try:
        output = executor(code)
    except kind:
        return
    raise ExecutorError(f"Expected {kind.__name__}, and got {output!r}.")
