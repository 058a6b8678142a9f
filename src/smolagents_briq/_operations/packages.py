"""Translates the entries of `additional_imports`, and the imports of a tool, into requirements for an installer.

A need is `[module, requirement]`: the sandbox installs the requirement unless it has either. Where no distribution
is known for a module, the requirement is empty, and something else has to provide it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from .._backends.protocol import ARCHIVE_SUFFIXES
from .distributions import index_name

_IMPORT_NAME = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(?:\.\*)?", re.ASCII)
_EDITABLE = re.compile(r"(?:-e\s+|--editable[=\s]\s*)(.+)")
# These look like import names, and are the names of distributions.
_DOTTED_DISTRIBUTION = re.compile(r"\w+\.py|pdfminer\.six")
_DOTTED_FAMILY = re.compile(r"(backports|jaraco|oslo|ruamel|zope)\.\w+")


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
        if not spec or (spec.startswith("-") and not _EDITABLE.fullmatch(spec)) or not spec.isprintable():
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


def need_of_module(module: str) -> list[str]:
    return [module, index_name(module)]


def _need_of_spec(spec: str) -> list[str]:
    if editable := _EDITABLE.fullmatch(spec):  # Every project follows its folder, so this only says "not a name".
        place = editable[1]
        return ["", place if re.match(r"[/~.]|[\w+]+:", place) else f"./{place}"]
    match = _IMPORT_NAME.fullmatch(spec)
    # As an import name, the file acme.zip would have a stranger's acme fetched from the index.
    if not match or spec.endswith(ARCHIVE_SUFFIXES) or _DOTTED_DISTRIBUTION.fullmatch(spec):
        return ["", spec]
    if _DOTTED_FAMILY.fullmatch(match[1]):
        return ["", match[1].replace(".", "-")]
    return need_of_module(match[1])
