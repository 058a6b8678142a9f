"""The sandbox's entry point: `python __main__.py MODULE [ARGUMENT...]` calls that module's `main`."""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    # An image's PYTHONPATH often names the working folder, which is an argument, and whose files are the code's.
    hidden = {os.path.realpath(path) for path in (here, *sys.argv[2:]) if os.path.isabs(path)}
    sys.path = [entry for entry in sys.path if os.path.realpath(entry) not in hidden]

    import importlib
    import types

    # The real package's __init__ belongs to the host, and imports smolagents.
    package = sys.modules["_briq"] = types.ModuleType("_briq")
    package.__path__ = [os.path.dirname(here)]
    importlib.import_module(f"_briq._guest.{sys.argv[1]}").main(*sys.argv[2:])
