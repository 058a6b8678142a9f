"""What a git repository on the host tracks, and the parts of it that make a working `.git` in the sandbox."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..._wire.archive.format import Entry
from ..._wire.archive.packing import CannotPack, walk
from ..._wire.text import DETAIL_CHARS, clip

Settings = list[tuple[str, str]]
Place = str | bytes  # where a file's contents are on the host, or the contents themselves

# Only what is listed goes. Credentials can be in many settings, and also in hooks, reflogs and FETCH_HEAD.
_SETTINGS = re.compile(
    r"core\.(repositoryformatversion|filemode|symlinks|autocrlf|eol|sparsecheckout(cone)?)|index\.sparse"
    r"|extensions\.(objectformat|refstorage|partialclone)|user\.(name|email)|branch\..+\.(remote|merge)"
    r"|remote\..+\.(url|pushurl|fetch|promisor|partialclonefilter)|submodule\.(.+\.)?(url|active)"
)
_SHARED_FILES = re.compile(
    r"(refs|reftable)(/.*(?<!\.lock))?|packed-refs|shallow|info(/(exclude|attributes))?|logs(/refs(/stash)?)?"
)
_CHECKOUT_FILES = re.compile(
    r"((ORIG|MERGE|CHERRY_PICK|REVERT|REBASE)_)?HEAD|MERGE_(MSG|MODE)|index|sharedindex\.\w+"
    r"|info(/sparse-checkout)?|(rebase-merge|rebase-apply|sequencer)(/.*)?"
)
_OBJECT_FILES = re.compile(r"([0-9a-f]{2}|pack)(/[^/]*)?")
_URL_SECRETS = re.compile(r"(?<=://)(?!git@[^@]*\Z).*@|\A[^/@]*:[^/]*@|\?.*|\A(ext|fd)::.*", re.DOTALL)
_PACKED_BRANCH = re.compile(rb"^([0-9a-f]+) (refs/heads/\S+)$", re.MULTILINE)

# These are set while a hook runs, and would lead git to another repository.
_FOREIGN_VARIABLES = ("GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE", "GIT_CONFIG")


class Repository:
    """A checkout: an ordinary clone, a worktree or a submodule."""

    def __init__(self, top: Path, git_folder: Path, timeout: float) -> None:
        self.top = top
        self.shared_folder = shared_folder_of(git_folder)
        self._git_folder = git_folder
        self._timeout = timeout
        self.settings = _parse_settings(self._run(top, "config", "--list", "-z"))

    def tracked(self, folder: Path) -> list[str]:
        """The paths in the index that lie below this folder of the checkout, from that folder."""
        return self._run(folder, "ls-files", "-z")

    def parts(self) -> Iterator[tuple[Entry, Place]]:
        """A `.git` that stands alone, by paths from it. Where a path comes twice, the first counts."""
        if self._git_folder != self.shared_folder and (self.shared_folder / "reftable").exists():
            raise CannotPack(f"{str(self.top)!r} is a worktree whose references are in a reftable. Upload a clone")
        yield from _files_in(self._git_folder, _CHECKOUT_FILES)
        yield from _files_in(self.shared_folder, _SHARED_FILES)
        for store in _object_stores(self.shared_folder / "objects"):
            for entry, place in _files_in(store, _OBJECT_FILES):
                yield entry._replace(path=f"objects/{entry.path}".rstrip("/")), place
        config = _format_settings(self.settings)
        yield Entry("config", "file", len(config)), config
        # A branch that an earlier upload or the code has left in a file of its own would hide a packed one.
        for commit, name in _PACKED_BRANCH.findall(_read_if_there(self.shared_folder / "packed-refs")):
            names = os.fsdecode(name).split("/")
            yield from ((Entry("/".join(names[:end]), "folder"), b"") for end in range(1, len(names)))
            yield Entry("/".join(names), "file", len(commit) + 1), commit + b"\n"

    def _run(self, folder: Path, *arguments: str) -> list[str]:
        place = ["-C", str(folder), f"--git-dir={self._git_folder}", f"--work-tree={self.top}"]
        try:
            return _run_git([*place, *arguments], self._timeout)
        except FileNotFoundError:
            raise CannotPack(
                f"{str(self.top)!r} is a git repository, and git is not on PATH. Install git"
            ) from None


def git_folder_of(folder: Path) -> Path | None:
    """Where the `.git` in a folder leads, if that is a repository. A worktree's or a submodule's is a file."""
    place = folder / ".git"
    if place.is_file():
        place = folder / _read_path(place).removeprefix("gitdir: ")
    return Path(os.path.realpath(place)) if os.path.lexists(place / "HEAD") else None


def shared_folder_of(git_folder: Path) -> Path:
    """Where the history is, which all the worktrees of a repository share."""
    return Path(os.path.realpath(git_folder / _read_path(git_folder / "commondir")))


def users_settings(timeout: float) -> Settings:
    """Those that hold outside any repository."""
    try:
        return _parse_settings(_run_git([f"--git-dir={os.devnull}", "config", "--list", "-z"], timeout))
    except FileNotFoundError:  # There is no git.
        return []


def _run_git(arguments: list[str], timeout: float) -> list[str]:
    """Only `config` and `ls-files` are run, and they can start a program in two ways, both of which are shut.

    One is the file system monitor. The other is a partial clone's fetch of an object that it lacks.
    """
    variables = {name: value for name, value in os.environ.items() if name not in _FOREIGN_VARIABLES}
    result = subprocess.run(
        ["git", "-c", "core.fsmonitor=", *arguments],
        env=variables | {"GIT_ALLOW_PROTOCOL": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=timeout,
    )
    if result.returncode:
        raise CannotPack(f"git could not read it: {clip(os.fsdecode(result.stderr).strip(), DETAIL_CHARS)}")
    return os.fsdecode(result.stdout).split("\0")[:-1]


def _parse_settings(records: list[str]) -> Settings:
    return [(key, value if has_value else "true") for key, has_value, value in (r.partition("\n") for r in records)]


def _format_settings(settings: Settings) -> bytes:
    lines = []
    for key, value in settings:
        if _SETTINGS.fullmatch(key):
            section, _, rest = key.partition(".")
            subsection, _, name = rest.rpartition(".")
            if "://" in subsection:  # A remote can be named by its URL.
                subsection = _URL_SECRETS.sub("", subsection)
            if name in ("url", "pushurl", "remote", "partialclone"):
                value = _URL_SECRETS.sub("", value)
            header = f"{section} {_quote(subsection)}" if subsection else section
            lines.append(f"[{header}]\n\t{name} = {_quote(value)}\n")
    return os.fsencode("".join(lines))


def _quote(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))


def _files_in(folder: Path, wanted: re.Pattern[str]) -> Iterator[tuple[Entry, Place]]:
    for entry in walk(folder, lambda entry: entry.kind != "special" and bool(wanted.fullmatch(entry.path))):
        yield entry, os.path.join(folder, entry.path)


def _object_stores(first: Path) -> list[Path]:
    """A clone that was made with `--shared` or `--reference` borrows objects from other repositories."""
    stores = [first.resolve()]
    for store in stores:
        for line in _read_if_there(store / "info/alternates").splitlines():
            if (other := (store / os.fsdecode(line)).resolve()).is_dir() and other not in stores:
                stores.append(other)
    return stores


def _read_path(file: Path) -> str:
    return os.fsdecode(_read_if_there(file)).rstrip("\r\n")


def _read_if_there(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
