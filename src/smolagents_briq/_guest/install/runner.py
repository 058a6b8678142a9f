"""Runs an installer as `python -m` would, but imports nothing from the folder that it runs in.

pip has to run in the working folder, where relative paths start. The code's own `pip.py` may be there.
"""

from __future__ import annotations

import os
import runpy
import sys


def main(module: str, *arguments: str) -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.getcwd()]
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
