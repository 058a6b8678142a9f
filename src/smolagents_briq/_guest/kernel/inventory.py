"""What the code has to work with, for the text that tells a model about its sandbox."""

from __future__ import annotations

import heapq
import importlib
import importlib.util
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_MIB = 2**20


def take_inventory(work: Path, modules: list[str], most_names: int) -> dict[str, Any]:
    """Which of the modules are installed, the first names in the working folder, and the machine's size."""
    importlib.invalidate_caches()
    names, disk = [], 0
    with suppress(OSError), os.scandir(work) as entries:  # The code may have deleted the folder.
        names = [entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries]
        disk = shutil.disk_usage(work).total
    return {
        "python": list(sys.version_info[:2]),
        "modules": [module for module in modules if _is_installed(module)],
        "names": heapq.nsmallest(most_names, names, key=lambda name: (name.startswith("."), name)),
        "name_count": len(names),
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB,
        "disk_mb": disk // _MIB,
    }


def _is_installed(module: str) -> bool:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        return spec is not None and spec.origin is not None  # A mere folder of that name has none.
    return False
