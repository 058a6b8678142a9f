"""`smolagents-briq check`: walk one real sandbox through its life."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from . import BriqBackend, BriqExecutor, ExecutionTimeout, ExecutorError, ExecutorUnusable, Lifecycle, LocalBackend
from ._errors import CodeError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smolagents-briq")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="create one sandbox, try it, and destroy it")
    check.add_argument("--local", action="store_true", help="on this machine under bubblewrap, not on briq")
    try:
        _check(LocalBackend() if parser.parse_args(argv).local else BriqBackend())
    except Exception as error:
        for each in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
            print(f"{type(each).__name__}: {each}", *getattr(each, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return 0


def _check(backend: BriqBackend | LocalBackend) -> None:
    with _step("create and set up"):
        executor = BriqExecutor(backend=backend)
    with executor:
        sandbox = executor.sandbox.id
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
