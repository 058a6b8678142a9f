"""Translates the entries of `additional_imports`, and the imports of a tool, into requirements for an installer.

A need is `[module, requirement]`: the sandbox installs the requirement unless it has either.
"""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable

from .._backends.protocol import ARCHIVE_SUFFIXES

_IMPORT_NAME = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(?:\.\*)?", re.ASCII)
NAMESPACES = {"azure", "backports", "google", "google.cloud", "jaraco", "oslo", "ruamel", "zope"}
_DISTRIBUTIONS = {
    "attr": "attrs",
    "Bio": "biopython",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "discord": "discord.py",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "git": "GitPython",
    "google-protobuf": "protobuf",
    "jwt": "PyJWT",
    "mpl_toolkits": "matplotlib",
    "OpenSSL": "pyOpenSSL",
    "pdfminer": "pdfminer.six",
    "PIL": "pillow",
    "pptx": "python-pptx",
    "psycopg2": "psycopg2-binary",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "wikipediaapi": "wikipedia-api",
    "yaml": "PyYAML",
}


def as_list(specs: Iterable[str] | None) -> list[str]:
    if isinstance(specs, (str, bytes)):
        raise TypeError(f"Packages are given as a list: write [{specs!r}]")
    if not isinstance(specs, Iterable | None):
        raise TypeError(f"Packages come first, as a list, not {specs!r}. Pass other arguments by name.")
    return list(specs or ())


def check_specs(specs: Iterable[str] | None) -> list[str]:
    """The entries that may need installing: not `*`, and not the standard library."""
    wanted = []
    for spec in as_list(specs):
        if isinstance(spec, os.PathLike):  # As text, Path('acme') would name a package on the index.
            spec = os.path.abspath(spec)
        if not isinstance(spec, str):
            raise TypeError(f"A package is named by a str or a Path, not {spec!r}")
        spec = spec.strip()
        if not spec or spec.startswith("-") or not spec.isprintable():
            raise ValueError(
                f"{spec.partition('=')[0]!r} is not a requirement or an import name. "
                "Give the installer its options as PIP_* variables in the backend's env."
            )
        match = _IMPORT_NAME.fullmatch(spec)
        if spec != "*" and not (match and match[1].partition(".")[0] in sys.stdlib_module_names):
            wanted.append(spec)
    return list(dict.fromkeys(wanted))


def needs_of(specs: list[str]) -> list[list[str]]:
    """The need for each entry. This blocks, because it may read the metadata of the host's packages."""
    return [_need_of_spec(spec) for spec in specs]


def _need_of_spec(spec: str) -> list[str]:
    match = _IMPORT_NAME.fullmatch(spec)
    # As an import name, the file acme.zip would have a stranger's acme fetched from the index.
    if match and not spec.endswith(ARCHIVE_SUFFIXES):
        return need_of_module(match[1])
    return ["", spec]


def need_of_module(module: str) -> list[str]:
    top = module.partition(".")[0]
    if top in NAMESPACES:  # Many distributions share a namespace, so the module's presence proves nothing.
        name = "-".join(module.split(".")[: 3 if module.startswith(("azure.", "google.cloud.")) else 2])
        return ["", _DISTRIBUTIONS.get(name, name)]
    if module.endswith(".py"):  # This is the name of a distribution, such as web.py.
        return ["", module]
    return [top, _DISTRIBUTIONS.get(top) or _distribution_on_host(top) or top]


@functools.cache
def _distribution_on_host(module: str) -> str | None:
    if any(True for _ in importlib.metadata.distributions(name=module)):
        return module
    owners = set(_owners().get(module, ()))
    return owners.pop() if len(owners) == 1 else None


_owners = functools.cache(importlib.metadata.packages_distributions)
