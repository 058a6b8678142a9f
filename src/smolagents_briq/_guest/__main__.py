"""The sandbox's entry point: `python __main__.py MODULE [ARGUMENT...]` calls that module's `main`."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    # The real package's __init__ belongs to the host, and imports smolagents.
    package = sys.modules["_briq"] = types.ModuleType("_briq")
    package.__path__ = [os.path.dirname(here)]
    importlib.import_module(f"_briq._guest.{sys.argv[1]}").main(*sys.argv[2:])
