"""Reading git's ignore files, as gitignore(5) describes them."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from pathlib import Path

from ..._backends.workdirs import open_resolved
from ..._wire.archive.ignoring import Rule
from .repositories import Settings

_WITHOUT_LAST_SPACES = re.compile(rb"(?: *(?:\\.|[^\\ ]))*", re.DOTALL)
_STARS = re.compile(rb"(?<![^/])\*{3,}(?![^/])")  # git reads these as two


def read_global_excludes(top: Path, settings: Settings, own_settings: Settings) -> list[Rule]:
    """They are private if the checkout decides which file this is: by its own settings, or as a link in it."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    file = os.path.expanduser(dict(settings).get("core.excludesfile", default))
    is_private = "core.excludesfile" in dict(own_settings) or not os.path.isabs(file)
    return read_rules(Path(os.path.realpath(top / file)), settings, is_private)


def read_info_exclude(git_folder: Path, settings: Settings) -> list[Rule]:
    file = git_folder / "info/exclude"
    real = Path(os.path.realpath(file))
    return read_rules(real, settings, is_private=real != file)


def read_rules(file: Path, settings: Settings, is_private: bool = False) -> list[Rule]:
    """The rules of a file, if it is there. Neighbours that differ only in their patterns become one rule."""
    if not file.is_file():
        return []
    ignores_case = dict(settings).get("core.ignorecase", "").lower() in ("true", "yes", "on", "1")
    with open_resolved(file) as opened:
        lines = opened.read().removeprefix(codecs.BOM_UTF8).split(b"\n")
    rules = [rule for line in lines if (rule := _parse_line(line.removesuffix(b"\r"), ignores_case))]
    joined = []
    for _, run in itertools.groupby(rules, lambda rule: rule.is_negated):
        for _, group in itertools.groupby(sorted(run, key=_manner), _manner):
            alike = list(group)
            joined.append(alike[0]._replace(regex="|".join(rule.regex for rule in alike), is_private=is_private))
    return joined


def _manner(rule: Rule) -> tuple[bool, bool]:
    return rule.is_for_folders, rule.is_anchored


def _parse_line(line: bytes, ignores_case: bool) -> Rule | None:
    from wcmatch import glob  # Most programs never get here.

    match = _WITHOUT_LAST_SPACES.match(line)
    assert match is not None
    pattern = match[0].removeprefix(b"!")
    is_for_folders, pattern = pattern.endswith(b"/"), pattern.removesuffix(b"/")
    is_anchored, pattern = b"/" in pattern, pattern.removeprefix(b"/")
    # git matches nothing with an empty name, or with a backslash that escapes nothing.
    if line.startswith(b"#") or b"" in pattern.split(b"/") or line[match.end() :].strip(b" "):
        return None
    (regex,), _ = glob.translate(_STARS.sub(b"**", pattern), flags=glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX)
    text = f"(?{'i' if ignores_case else ''}:{regex.decode('latin-1')})"
    return Rule(text, line.startswith(b"!"), is_for_folders, is_anchored)
