"""The user's pip settings, restated for an installer that cannot read the user's files."""

from __future__ import annotations

import configparser
import netrc
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...._errors import SetupError

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")  # in either case
_CERTIFICATES = (
    *("PIP_CERT", "PIP_CLIENT_CERT", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
_INDEXES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
_CONSTRAINTS = ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT")
_LOCATIONS = (*_INDEXES, *_CONSTRAINTS, "PIP_FIND_LINKS")
# These say where pip puts things, or add to what it installs. Both are ours to decide.
_NOT_PASSED = {
    *("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON", "PIP_SRC", "PIP_LOG", "PIP_REPORT"),
    *("PIP_CACHE_DIR", "PIP_CONFIG_FILE", "PIP_REQUIREMENT", "PIP_EDITABLE", "PIP_DRY_RUN"),
    *("PIP_GROUP", "PIP_REQUIREMENTS_FROM_SCRIPT"),
}
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_HOST = re.compile(r"https?://(?:[^/\s]*@)?(?:\[([^\]]+)\]|([^/\s:;?#]+))", re.IGNORECASE)
# In a file of constraints: a comment, a variable, and an option or a URL that may name another path.
_COMMENT = re.compile(r"(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_REFERENCE = re.compile(
    r"""(?:^|\s)(?P<option>-[crfi]|--(?:constraint|requirement|find-links|(?:extra-)?index-url))
    [=\s]*(?P<place>"[^"]*"|'[^']*'|\S+) | (?P<url>file:\S+)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class IndexSettings:
    """pip's settings as variables, the host paths that they lead to, and the text of each file of constraints."""

    variables: dict[str, str] = field(repr=False)
    paths: list[str]
    constraints: dict[str, str] = field(repr=False)

    def netrc(self, requirements: Iterable[str]) -> str:
        """The user's default login, and those of the hosts that the settings or these requirements name. Blocks.

        A package's build can read this, so it must not get the logins of unrelated hosts.
        """
        texts = [*(self.variables.get(name, "") for name in _LOCATIONS), *self.constraints.values(), *requirements]
        hosts = {(match[1] or match[2]).lower() for text in texts for match in _HOST.finditer(text)}
        logins = _read_logins()
        lines = []
        for host in [*sorted(hosts - {"default"}), "default"]:
            if host in logins:
                login, account, password = logins[host]
                entry = host if host == "default" else f"machine {host}"
                lines.append(f"{entry} login {_quote(login or account or '')} password {_quote(password or '')}\n")
        return "".join(lines)


def read_settings(prefix: str, backend_variables: Mapping[str, str]) -> IndexSettings:
    """What pip would use for the Python at `prefix`, with the backend's own `PIP_*` variables last. Blocks."""
    environment = dict(os.environ)
    environment.update((name, value) for name, value in backend_variables.items() if name.startswith("PIP_"))
    variables = _read_configuration(prefix, environment.get("PIP_CONFIG_FILE"))
    for name, value in environment.items():
        if value and (name.startswith("PIP_") or name.upper() in _PROXY_VARIABLES or name in _CERTIFICATES):
            variables[name] = value
    variables = {name: value for name, value in variables.items() if name not in _NOT_PASSED}
    paths: list[str] = []
    for name in (*_CERTIFICATES, *_LOCATIONS):
        if name in variables:
            values = [variables[name]] if name in _CERTIFICATES else variables[name].split()
            variables[name] = " ".join(_locate(value, name in _INDEXES, paths) for value in values)
    settings = IndexSettings(variables, paths, {})
    for name in _CONSTRAINTS:
        for place in variables.get(name, "").split():
            _follow_constraints(place, settings)
    return settings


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


def _follow_constraints(place: str, settings: IndexSettings) -> None:
    """pip reads the file itself. Add to the settings the variables and the other paths that it will then need."""
    file = _as_path(place)
    if str(file) in settings.constraints or not file.is_file():
        return
    text = _COMMENT.sub("", file.read_text("utf-8-sig", "replace").replace("\\\n", ""))
    settings.variables.update({name: os.environ[name] for name in _VARIABLE.findall(text) if name in os.environ})
    text = settings.constraints[str(file)] = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), text)
    for match in _REFERENCE.finditer(text):
        option, other = match["option"] or "", match["url"] or match["place"].strip("\"'")
        other = other if other.startswith("file:") else os.path.join(file.parent, other)
        _locate(other, option.endswith(("-i", "index-url")), settings.paths)
        if option in ("-c", "-r", "--constraint", "--requirement"):
            _follow_constraints(other, settings)


def _as_path(value: str) -> Path:
    is_url = value.startswith("file:")
    return Path(os.path.abspath(unquote(urlsplit(value).path) if is_url else os.path.expanduser(value)))


def _locate(value: str, is_index: bool, paths: list[str]) -> str:
    """If the value names something on this machine, add that to `paths`, and return its absolute form."""
    path = _as_path(value)
    if not value or not os.path.exists(path):
        return value
    paths.append(str(path))
    if is_index:  # A mirror on disk keeps the archives beside its index, under one of these names.
        paths += filter(os.path.isdir, (str(path.parent / name) for name in ("files", "packages")))
    return value if value.startswith("file:") else str(path)


def _read_logins() -> Mapping[str, tuple[str, str | None, str | None]]:
    files = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    try:
        return netrc.netrc(next(filter(os.path.exists, map(os.path.expanduser, files)), os.devnull)).hosts
    except (OSError, netrc.NetrcParseError, UnicodeError):  # pip too goes on without one that it cannot read.
        return {}


def _quote(word: str) -> str:
    if re.fullmatch(r"[\w.@+/=-]+", word):  # Python 3.10 reads no quoted words.
        return word
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
