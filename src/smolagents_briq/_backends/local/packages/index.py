"""The user's pip settings, restated for an installer that cannot read the user's files."""

from __future__ import annotations

import configparser
import netrc
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...._errors import SetupError

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_CERTIFICATES = ("PIP_CERT", "PIP_CLIENT_CERT", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
_CONSTRAINTS = ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT")
_LOCATIONS = (*_INDEXES, *_CONSTRAINTS, "PIP_FIND_LINKS")
# These say where pip puts things, or add to what it installs. Both are ours to decide.
_NOT_PASSED = {
    *("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON", "PIP_SRC", "PIP_LOG", "PIP_REPORT"),
    *("PIP_CACHE_DIR", "PIP_CONFIG_FILE", "PIP_REQUIREMENT", "PIP_EDITABLE", "PIP_DRY_RUN"),
}
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")


@dataclass(frozen=True)
class IndexSettings:
    """pip's settings as variables, the host paths that they name, and a .netrc with the indexes' logins alone."""

    variables: dict[str, str] = field(repr=False)
    paths: list[str]
    netrc: str = field(repr=False)

    def fingerprint(self) -> list[object]:
        """A value that changes when a setting does, or the text of a file of constraints. Blocks."""
        constraints = [Path(path) for name in _CONSTRAINTS for path in self.variables.get(name, "").split()]
        return [self.variables, self.netrc, [path.read_bytes().hex() for path in constraints if path.is_file()]]


def read_settings(prefix: str, backend_variables: Mapping[str, str]) -> IndexSettings:
    """What pip would use for the Python at `prefix`, with the backend's own `PIP_*` variables last. Blocks."""
    environment = dict(os.environ)
    environment.update((name, value) for name, value in backend_variables.items() if name.startswith("PIP_"))
    variables = _read_configuration(prefix, environment.get("PIP_CONFIG_FILE"))
    for name, value in environment.items():
        if value and (name.startswith("PIP_") or name in (*_PROXY_VARIABLES, *_CERTIFICATES)):
            variables[name] = value
    variables = {name: value for name, value in variables.items() if name not in _NOT_PASSED}
    paths: list[str] = []
    for name in (*_CERTIFICATES, *_LOCATIONS):
        if name in variables:
            values = [variables[name]] if name in _CERTIFICATES else variables[name].split()
            variables[name] = " ".join(_locate(value, name in _INDEXES, paths) for value in values)
    return IndexSettings(variables, paths, "".join(_logins(variables)))


def hide_credentials(text: str) -> str:
    return _CREDENTIALS.sub("***", text)


def _read_configuration(prefix: str, chosen_file: str | None) -> dict[str, str]:
    """We read the files ourselves because the host may have no pip, and asking it would slow every start."""
    if chosen_file == os.devnull:
        return {}
    shared = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
    files = [*(f"{folder}/pip/pip.conf" for folder in shared.split(":")), "/etc/pip.conf"]
    if not (chosen_file and os.path.exists(chosen_file)):
        files += ["~/.pip/pip.conf", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf"]
    files.append(f"{prefix}/pip.conf")
    if chosen_file:
        files.append(chosen_file)
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in map(os.path.expanduser, files):
        parser = configparser.RawConfigParser()
        try:
            parser.read(file)
        except (configparser.Error, UnicodeError):  # Its message would quote a line, which may hold a password.
            raise SetupError(f"{file} is not a valid pip configuration. `pip config list` says why.") from None
        for section in filter(parser.has_section, sections):
            for name, value in parser.items(section):
                sections[section]["PIP_" + name.removeprefix("--").upper().replace("-", "_")] = value
    return sections["global"] | sections["install"]


def _locate(value: str, is_index: bool, paths: list[str]) -> str:
    """If the value names something on this machine, add that to `paths`, and return its absolute form."""
    is_url = value.startswith("file:")
    path = Path(os.path.abspath(unquote(urlsplit(value).path) if is_url else os.path.expanduser(value)))
    if not value or not os.path.exists(path):
        return value
    paths.append(str(path))
    if is_index:  # A mirror on disk keeps the archives beside its index, under one of these names.
        paths += filter(os.path.isdir, (str(path.parent / name) for name in ("files", "packages")))
    return value if is_url else str(path)


def _logins(variables: dict[str, str]) -> Iterator[str]:
    try:
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc"))).hosts
    except (OSError, netrc.NetrcParseError, UnicodeError):  # pip too goes on without one that it cannot read.
        return
    urls = [url for name in _LOCATIONS for url in variables.get(name, "").split()]
    for host in sorted(logins.keys() & {urlsplit(url).hostname for url in urls}):
        login, _, password = logins[str(host)]
        yield f"machine {host} login {_quote(login)} password {_quote(password or '')}\n"


def _quote(word: str) -> str:
    if re.fullmatch(r"[\w.@+/=-]+", word):  # Python 3.10 reads no quoted words.
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
