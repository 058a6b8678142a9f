"""No isolation: the guest is an ordinary child process in a temporary folder."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ...protocol import PACKAGE
from .plan import Command, Plan


class Unisolated:
    """Enforces nothing in a plan. The code can do whatever the user can."""

    name = "none"
    can_mount = False
    max_processes = 0

    def command(self, plan: Plan, files: ExitStack) -> Command:
        root = plan.make_folder()
        argv = [plan.interpreter.executable, str(PACKAGE / "_guest" / "__main__.py"), *plan.arguments]
        folders = {str(Path(path).parent) for path in plan.interpreter.loose_packages.values()}
        variables = replace(plan, network=True).environment(root, folders)
        return Command(argv, variables, folder=root)
