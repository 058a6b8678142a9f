"""What a git repository on the host tracks, and the parts of it that make a working `.git` in the sandbox.

A sandbox may have written any `.git`, in a workdir or through a download. So git never gets a repository's
settings as its own, and a pointer out of the checkout is followed only if what it points to points back.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..._backends.workdirs import open_resolved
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

# git sets these while it runs a hook, and they would lead to that hook's repository.
_FOREIGN_VARIABLES = ("GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_WORK_TREE", "GIT_CONFIG")
_SHA256_CONFIG = "[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"
# The index may hold a cache that is valid only at its first place, of which git would warn at every `status`.
_NO_UNTRACKED_CACHE = b"[core]\n\tuntrackedCache = false\n"
_LIST_SETTINGS = ["config", "--list", "-z"]


class Repository:
    """A checkout: an ordinary clone, a worktree or a submodule. Creating it raises `CannotPack`."""

    def __init__(self, top: Path, git_folder: Path, timeout: float) -> None:
        self.top = top
        self.shared_folder = shared_folder_of(git_folder)
        self._git_folder = git_folder
        self._timeout = timeout
        if not shutil.which("git"):
            raise CannotPack(f"{str(top)!r} is a git repository, and git is not on PATH. Install git")
        self.own_settings = self._parse(self.shared_folder / "config") + self._parse(git_folder / "config.worktree")
        self._check_pointers()
        with self._stand_in() as variables:
            self.settings = _parse_settings(_run_git(_LIST_SETTINGS, variables, timeout)) + self.own_settings
            self.tracked = _run_git(["ls-files", "-z"], variables, timeout)

    def parts(self) -> Iterator[tuple[Entry, Place]]:
        """A `.git` that stands alone, by paths from it. Where a path comes twice, the first counts."""
        if self._git_folder != self.shared_folder and (self.shared_folder / "reftable").exists():
            raise CannotPack(f"{str(self.top)!r} is a worktree whose references are in a reftable. Upload a clone")
        if _read_if_there(alternates := self.shared_folder / "objects/info/alternates").strip():
            raise CannotPack(
                f"{str(self.top)!r} borrows objects from another repository, all of whose history would go too. "
                f"If you set that up yourself, run `git repack -a -d` there, and remove {alternates}"
            )
        yield from _files_in(self._git_folder, _CHECKOUT_FILES)
        yield from _files_in(self.shared_folder, _SHARED_FILES)
        for entry, place in _files_in(self.shared_folder / "objects", _OBJECT_FILES):
            yield entry._replace(path=f"objects/{entry.path}".rstrip("/")), place
        config = _format_settings(self.settings) + _NO_UNTRACKED_CACHE
        yield Entry("config", "file", len(config)), config
        # A branch that an earlier upload or the code has left in a file of its own would hide a packed one.
        for commit, name in _PACKED_BRANCH.findall(_read_if_there(self.shared_folder / "packed-refs")):
            names = os.fsdecode(name).split("/")
            yield from ((Entry("/".join(names[:end]), "folder"), b"") for end in range(1, len(names)))
            yield Entry("/".join(names), "file", len(commit) + 1), commit + b"\n"

    def _parse(self, config: Path) -> Settings:
        """The file is only data to git here, and the files that it includes are not read."""
        if not (text := _read_if_there(config)):
            return []
        arguments = [*_LIST_SETTINGS, "--no-includes", "--file=-"]
        return _parse_settings(_run_git(arguments, {"GIT_DIR": os.devnull}, self._timeout, text))

    def _check_pointers(self) -> None:
        top, own, shared = self.top, self._git_folder, self.shared_folder
        if own != shared:  # A worktree is registered in its repository, with the path of its .git file.
            is_owner = (
                own.parent == shared / "worktrees" and _follow(own, _read_path(own / "gitdir")) == top / ".git"
            )
            remedy = "git worktree repair"
        else:  # A submodule's repository names its checkout.
            named = dict(self.own_settings).get("core.worktree")
            is_owner = own.is_relative_to(top) or (named is not None and _follow(own, named) == top)
            remedy = 'git config core.worktree "$PWD"'
        if not is_owner:
            raise CannotPack(
                f"the .git in {str(top)!r} leads to {str(shared)!r}, which does not name it as its checkout. "
                f"If you set that up yourself, run `{remedy}` in the checkout"
            )
        for path in (own / "index", shared / "objects"):
            _refuse_link(path)

    @contextmanager
    def _stand_in(self) -> Iterator[dict[str, str]]:
        """Variables that give git this checkout's index and objects, and the settings of an empty repository.

        The user's own settings still hold, also those that depend on where the checkout is.
        """
        is_sha256 = dict(self.own_settings).get("extensions.objectformat") == "sha256"
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "refs").mkdir()
            Path(empty, "config").write_text(_SHA256_CONFIG if is_sha256 else "")
            yield {
                "GIT_DIR": str(self._git_folder),
                "GIT_OBJECT_DIRECTORY": str(self.shared_folder / "objects"),  # for a sparse index's folders
                "GIT_COMMON_DIR": empty,
                "GIT_WORK_TREE": empty,
            }


def git_folder_of(folder: Path) -> Path | None:
    """Where the `.git` in a folder leads, if that is a repository. A worktree's or a submodule's is a file."""
    place = _follow(folder, ".git")
    if place.is_file():
        place = _follow(folder, _read_path(place).removeprefix("gitdir: "))
    return place if os.path.lexists(place / "HEAD") else None


def shared_folder_of(git_folder: Path) -> Path:
    """Where the history is, which all the worktrees of a repository share."""
    return _follow(git_folder, _read_path(git_folder / "commondir"))


def users_settings(timeout: float) -> Settings:
    """Those that hold outside any repository."""
    if not shutil.which("git"):
        return []
    return _parse_settings(_run_git(_LIST_SETTINGS, {"GIT_DIR": os.devnull}, timeout))


def _run_git(arguments: list[str], variables: dict[str, str], timeout: float, stdin: bytes = b"") -> list[str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _FOREIGN_VARIABLES}
    command = ["git", "-c", "core.fsmonitor=", *arguments]  # The user's settings may ask for a monitor.
    result = subprocess.run(command, env=inherited | variables, input=stdin, capture_output=True, timeout=timeout)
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


def _follow(folder: Path, pointer: str) -> Path:
    return Path(os.path.realpath(folder / pointer))


def _read_path(file: Path) -> str:
    return os.fsdecode(_read_if_there(file)).partition("\0")[0].rstrip("\r\n")


def _read_if_there(file: Path) -> bytes:
    if not file.is_file():
        return b""
    _refuse_link(file)
    with open_resolved(file) as opened:
        return opened.read()


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise CannotPack(f"{str(path)!r} is a symbolic link, and may lead to another repository. Upload a clone")
