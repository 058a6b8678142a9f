"""`python -I -S __main__.py DESCRIPTOR` runs the warden on the policy in that descriptor."""

import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # The real package's __init__ imports smolagents, which takes a second.
    package = sys.modules["_briq"] = types.ModuleType("_briq")
    package.__path__ = [str(Path(__file__).parents[4])]
    importlib.import_module("_briq._backends.local.isolation.landlock.warden").main(int(sys.argv[1]))
