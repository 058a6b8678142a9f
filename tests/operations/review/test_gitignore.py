"""`upload(..., gitignore=True)`, held against real git. The host does the choosing, so one backend is enough."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq import Limits
from smolagents_briq._core.session import Session
from smolagents_briq._operations.review.selection import select_as_git
from support.repositories import git, not_ignored, repository, shell, write

pytestmark = pytest.mark.parametrize("module_backend", ["local"], indirect=True)


def arrived(executor, there):
    code = "[os.fsencode(os.path.join(top, name)) for top, _, names in os.walk(root) for name in names]"
    paths = executor(f"import os; root = {there!r}; final_answer({code})").output
    return sorted(os.fsdecode(path).removeprefix(f"{there}/") for path in paths if b"/.git/" not in path)


def test_what_git_ignores_stays_behind(executor, there, tmp_path, home):
    ignoring = b"\xef\xbb\xbf.env\r\n# note\r\n*.log  \r\n!keep.log\r\n/build/\r\n.venv\r\n\\#hash\r\nlast"
    tracked = {
        ".gitignore": ignoring,
        "build/tracked": "",
        "old.log": "",
        "git~10/f": "",
        "caf\udce9": "",
        "out": ("/etc/hostname",),
    }
    root = repository(tmp_path, tracked | {"src/.gitignore": "!*.log\n/local\n", "removed": ""})
    ignored = [
        ".env",
        "a.log",
        "build/new",
        "build/keep.log",
        "#hash",
        "last",
        "src/local",
        "mine",
        "x.swp",
        "logs/a.log",
    ]
    kept = ["keep.log", "src/a.log", "src/build/f", "src/deep/local", "# note", "line\nbreak"]
    write(
        root,
        dict.fromkeys(ignored + kept, "")
        | {".venv/bin/python": ("/usr/bin/python3",), ".git/info/exclude": "mine"},
    )
    write(root, {"env/.gitignore": "*", "env/f": "", "linked/.gitignore": ("../env/.gitignore",), "linked/f": ""})
    write(home, {".config/git/ignore": "*.swp"})
    (root / "removed").unlink()
    (root / "empty").mkdir()
    os.mkfifo(root / "pipe")
    with pytest.raises(ValueError, match="With gitignore=True"):
        executor.upload(root, there)
    executor.upload(root, there, gitignore=True)
    assert arrived(executor, there) == [path for path in not_ignored(root) if path != "removed"]
    assert set(kept) <= set(arrived(executor, there)) and not set(ignored) & set(arrived(executor, there))
    assert {"empty", ".venv", "env", "logs"} & set(executor.list_files(there)) == {"empty"}
    assert shell(executor, "git status --porcelain 2>/dev/null", there) == git(root, "status", "--porcelain")


NAMES = ["a", "b", "ab", "a.b", ".a", "A", "1", "é", "a b", "a ", "[a]", "!a", "#a", "*", "a\n"]
PIECES = [
    *NAMES[:-1],
    *[
        "/",
        "/",
        "/",
        "*",
        "*",
        "**",
        "***",
        "?",
        "??",
        "[ab]",
        "[!a]",
        "[^a]",
        "[a-c]",
        "[[:digit:]]",
        "[]a]",
        "\\*",
        "\\!",
        "\\#",
        "\\a",
    ],
    " ",
    "\\ ",
]
lines = st.tuples(
    st.sampled_from(["", "", "!"]), st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
)
# git 2.39 lets the stars of `/a**` cross folders. gitignore(5) and git 2.56 do not, and neither do we.
DIFFERS_BY_VERSION = re.compile(r"(?=.*/)!?+[^*?[\\]*[^*?[\\/]\*\*")
ignore_files = st.lists(lines.map("".join).filter(lambda line: not DIFFERS_BY_VERSION.match(line)), max_size=4).map(
    "\n".join
)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folders = ["", "d/", "a/", "a/b/", "b/a/", "a/b/a/"]
    paths = {folder + name for folder in folders for name in NAMES} - {"a", "b", "a/b", "b/a", "a/b/a"}
    root = write(tmp_path_factory.mktemp("tree"), dict.fromkeys(paths, ""))
    git(root, "init", "-q")
    return root


@settings(max_examples=3000 if os.environ.get("SOAK") else 40)
@given(
    st.fixed_dictionaries(dict.fromkeys([".gitignore", "a/.gitignore", ".git/info/exclude"], ignore_files)),
    st.booleans(),
)
def test_any_rules_choose_what_git_does(module_backend, tree, files, ignores_case):
    write(tree, files | {".git/config": f"[core]\nignoreCase = {ignores_case}"})
    entries = select_as_git(tree, Limits()).entries
    chosen = [entry.path for entry in entries if entry.kind != "folder" and not entry.path.startswith(".git/")]
    assert sorted(chosen) == not_ignored(tree)


def test_two_stars_after_a_letter_cross_no_folder(module_backend, tmp_path):
    git(write(tmp_path, {".gitignore": "a\n!/a**", "a/a": "", "a/b": ""}), "init", "-q")
    assert {"a/a", "a/b"} & {entry.path for entry in select_as_git(tmp_path, Limits()).entries} == {"a/b"}


def test_no_hook_and_no_credential_goes(executor, there, tmp_path, home):
    origin = repository(tmp_path / "origin", {"f": "1"})
    git(tmp_path, "clone", "-q", origin, "clone")
    root = tmp_path / "clone"
    git(origin, "commit", "--allow-empty", "-qm", "Second")
    git(root, "pull", "-q", env=os.environ | {"GIT_REFLOG_ACTION": "pull https://SECRET@example.com"})
    write(
        home,
        {
            ".gitconfig": '[user]\nname = "O\\"Neil"\n[github]\ntoken = SECRET',
            "more": "[http]\nproxy = http://a:SECRET@p",
        },
    )
    write(root, {".git/hooks/pre-commit": "SECRET", ".git/credentials": "SECRET", ".git/FETCH_HEAD": "SECRET"})
    for setting in [
        ("remote.origin.url", "https://me:SECRET@example.com/a.git"),
        ("remote.origin.pushurl", "https://SECRET@example.com/a.git?token=SECRET"),
        ("remote.odd.url", "https://me:SE/CR@ETSECRET@example.com/a.git"),
        ("remote.ssh.url", "git@example.com:me/a.git"),
        ("remote.helper.url", "ext::sshpass -p SECRET ssh example.com"),
        ("remote.https://SECRET@example.com/b.promisor", "false"),
        ("branch.other.remote", "https://SECRET@example.com/a.git"),
        ("submodule.lib.url", "ssh://me:SECRET@example.com/lib"),
        ("http.https://example.com/.extraheader", "AUTHORIZATION: basic SECRET"),
        ("url.https://SECRET@example.com/.insteadOf", "https://example.com/"),
        ("credential.helper", "!echo password=SECRET"),
        ("include.path", str(home / "more")),
    ]:
        git(root, "config", *setting)
    executor.upload(root, there, gitignore=True)
    assert shell(executor, "grep -rl SECRET . || true", there) == "" and "hooks" not in executor.list_files(
        f"{there}/.git"
    )
    asked = "git config remote.origin.url; git config remote.ssh.url; git config user.name; git log --format=%s @{upstream}"
    assert shell(executor, asked, there).splitlines() == [
        "https://example.com/a.git",
        "git@example.com:me/a.git",
        'O"Neil',
        "Second",
        "First",
    ]


def test_the_hosts_git_runs_nothing_that_the_repository_names(executor, there, tmp_path, monkeypatch):
    root = repository(tmp_path / "root", {"tracked.log": "", ".gitignore": "*.log"})
    git(root, "config", "core.fsmonitor", f"touch {tmp_path}/ran #")
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "index"))  # as in a hook of another repository
    executor.upload(root, there, gitignore=True)
    assert "tracked.log" in executor.list_files(there) and not executor.changes(there)
    assert not (tmp_path / "ran").exists()


def test_worktrees_and_submodules_arrive_as_repositories(executor, there, tmp_path):
    library = repository(tmp_path / "library", {"lib.py": "1", "notes.log": "", ".gitignore": "*.o"})
    main = repository(tmp_path / "main", {"f": "1", ".gitignore": "*.log\nvendor"})
    git(main, "submodule", "add", "-f", library, "vendor/lib")
    git(main, "commit", "-qm", "Second")
    git(main, "gc", "-q")
    git(main, "worktree", "add", "-qb", "topic/a", "../tree")
    tree = tmp_path / "tree"
    git(tree, "submodule", "update", "-q", "--init")
    write(tree, {"f": "staged", "a.log": "", "vendor/other": "", "vendor/lib/a.o": "", "vendor/lib/new.log": ""})
    git(tree, "add", "f")
    asked = "git status --porcelain --branch && git log --format=%s && git submodule status && git diff --cached && git fsck 2>&1"
    for name in ("tree", "tree/vendor/lib"):
        executor.upload(tmp_path / name, f"{there}-{name}/copy", gitignore=True)
    expected = {name: os.popen(f"cd {tmp_path / name} && {asked}").read() for name in ("tree", "tree/vendor/lib")}
    with pytest.warns(UserWarning, match="git will not work.*gitignore=True"):
        executor.upload(tree, f"{there}-plain")
    shutil.rmtree(main)
    for name, text in expected.items():
        assert "First" in text and shell(executor, asked, f"{there}-{name}/copy") == text
    inside = [f"vendor/lib/{name}" for name in (".gitignore", "lib.py", "new.log", "notes.log")]
    assert arrived(executor, f"{there}-tree/copy") == [".gitignore", ".gitmodules", "f", *inside]
    shell(executor, "cd vendor/lib && git mv lib.py moved.py && touch b.o b.log", f"{there}-tree/copy")
    changes = executor.changes(f"{there}-tree/copy")
    assert (changes.added, changes.deleted) == (["vendor/lib/b.log", "vendor/lib/moved.py"], ["vendor/lib/lib.py"])
    with pytest.raises(ValueError, match="git worktree repair"):
        executor.upload(tree, there, gitignore=True)


POINTERS = {
    "a .git file": ({".git": "gitdir: ../private/.git"}, "does not name it"),
    "a .git link": ({".git": ("../private/.git",)}, "does not name it"),
    "a nested .git file": ({"d/.git": "gitdir: ../../private/.git"}, "does not name it"),
    "another's worktree": ({".git": "gitdir: ../private/.git/worktrees/tree"}, "does not name it"),
    "a link to a worktree's .git": ({".git": ("../tree/.git",)}, "does not name it"),
    "commondir": ({".git/commondir": "../../private/.git", ".git/gitdir": "."}, "does not name it"),
    "alternates": ({".git/objects/info/alternates": "../../../private/.git/objects"}, "git repack"),
    **{
        f"a link for {name}": ({f".git/{name}": (f"../../private/.git/{name}",)}, "is a symbolic link")
        for name in ("objects", "config", "index", "packed-refs")
    },
}


def test_a_git_folder_cannot_point_at_another_repository(executor, there, tmp_path):
    private = repository(tmp_path / "private", {"secret": "1"})
    git(private, "worktree", "add", "-q", "../tree")
    git(private, "pack-refs", "--all")
    for name, (files, words) in POINTERS.items():
        root = write(tmp_path / name, files)
        if any(path.startswith(".git/") for path in files):
            write(root, {".git/HEAD": "ref: refs/heads/main"})
            (root / ".git/objects").exists() or (root / ".git/objects").mkdir()
        with pytest.raises(ValueError, match=words):
            executor.upload(root, there, gitignore=True)
    assert there not in executor.list_files()


def test_the_remedy_for_each_pointer_of_the_users_own_works(executor, there, tmp_path):
    origin = repository(tmp_path / "origin", {"f": "1"})
    git(tmp_path, "clone", "-q", "--shared", origin, "borrower")
    git(tmp_path, "clone", "-q", "--separate-git-dir=store", origin, "apart")
    git(origin, "worktree", "add", "-q", "../tree")
    (tmp_path / "tree").rename(tmp_path / "moved")
    for name in ("borrower", "apart", "moved"):
        with pytest.raises(ValueError, match="If you set that up yourself") as refusal:
            executor.upload(tmp_path / name, f"{there}/{name}", gitignore=True)
        subprocess.run(str(refusal.value).split("`")[1], shell=True, cwd=tmp_path / name, check=True)
        (tmp_path / "borrower/.git/objects/info/alternates").unlink(missing_ok=True)
        executor.upload(tmp_path / name, f"{there}/{name}", gitignore=True)
        assert shell(executor, "git status --porcelain && git show HEAD:f", f"{there}/{name}") == "1"


def test_no_file_that_a_repository_names_reaches_the_sandbox(executor, there, tmp_path, home, monkeypatch):
    write(tmp_path, {"one": "SECRET\n*.one", "two": "SECRET\n*.two", "included": "[user]\nname = SECRET"})
    root = write(repository(tmp_path / "root", {"f": ""}), {"a.one": "", "a.two": ""})
    git(root, "config", "core.excludesFile", tmp_path / "one")
    git(root, "config", "include.path", tmp_path / "included")
    shutil.rmtree(root / ".git/info")
    write(root, {".git/info/exclude": (tmp_path / "two",)})
    sent, request = [], Session.request
    monkeypatch.setattr(Session, "request", lambda *call: sent.append(bytes(call[1].body)) or request(*call))
    executor.upload(root, there, gitignore=True)
    assert arrived(executor, there) == ["f"]
    shell(executor, "touch b.one b.two g", there)
    assert executor.changes(there).added == ["g"]
    write(home, {".gitconfig": "[core]\nexcludesFile = .ignore"})
    executor.upload(
        write(tmp_path / "plain", {".ignore": ("../one",), "a.one": ""}), f"{there}-plain", gitignore=True
    )
    assert executor.list_files(f"{there}-plain") == [".ignore"] and not executor.changes(f"{there}-plain")
    assert sent and b"SECRET" not in b"".join(sent)


def test_git_reads_the_users_settings_for_this_place_and_not_the_repositorys(executor, there, tmp_path, home):
    root = write(repository(tmp_path, {"f": ""}), {"a.swp": ""})
    settings = {".gitconfig": f'[includeIf "gitdir:{root}/"]\npath = work', "work": "[core]\nexcludesFile = ~/mine"}
    write(home, settings | {"mine": "*.swp", "broken": "["})
    git(root, "config", "include.path", home / "broken")  # This stops any git that takes the repository's settings.
    executor.upload(root, there, gitignore=True)
    assert arrived(executor, there) == ["f"]


def test_a_sparse_and_shallow_clone_with_a_split_index_arrives_clean(executor, there, tmp_path):
    origin = repository(tmp_path / "origin", {"in/f": "1", "out/f": "1"})
    git(origin, "commit", "--allow-empty", "-qm", "Second")
    git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), "clone")
    git(tmp_path / "clone", "sparse-checkout", "set", "in")
    git(tmp_path / "clone", "update-index", "--split-index")
    executor.upload(tmp_path / "clone", there, gitignore=True)
    asked = "git status --porcelain && git log --format=%s && git sparse-checkout list && ls"
    assert shell(executor, asked, there) == "Second\nin\nin\n"


def test_a_dirty_index_arrives_as_it_is(executor, there, tmp_path):
    root = repository(tmp_path, {"f": "1", "untracked": ""})
    for contents, command in [("stashed", "stash"), ("staged", "add f"), ("edited", "rm --cached untracked")]:
        git(write(root, {"f": contents}), *command.split())
    git(write(root, {"new": ""}), "add", "--intent-to-add", "new")
    git(root, "update-index", "--untracked-cache", "--index-version=4")
    expected = git(root, "status", "--porcelain") + git(root, "stash", "list")
    executor.upload(root, there, gitignore=True)
    assert shell(executor, "git status --porcelain && git stash list", there) == expected


def test_a_sparse_index_is_read_with_either_kind_of_hash(executor, there, tmp_path):
    for kind in ("sha1", "sha256"):
        git(tmp_path, "init", "-q", f"--object-format={kind}", kind)
        root = repository(tmp_path / kind, {".gitignore": "*.log", "in/a.log": "", "out/f": ""})
        git(root, "sparse-checkout", "set", "--sparse-index", "in")
        executor.upload(root, f"{there}/{kind}", gitignore=True)
        assert shell(executor, "git status --porcelain && ls *", f"{there}/{kind}") == "a.log\n"


def test_a_second_upload_moves_a_branch_that_has_since_been_packed(executor, there, tmp_path):
    root = repository(tmp_path, {"f": "1"})
    executor.upload(root, there, gitignore=True)
    git(write(root, {"f": "2"}), "commit", "-qam", "Second")
    git(root, "gc", "-q")
    executor.upload(root, there, gitignore=True)
    assert shell(executor, "git status --porcelain && git log --format=%s", there) == "Second\nFirst\n"


def test_a_part_of_a_repository_obeys_the_rules_above_it(executor, there, tmp_path):
    root = repository(
        tmp_path,
        {".gitignore": ".env\n/apps/web/dist\nscratch", "apps/.gitignore": "*.log", "apps/web/old.log": ""},
    )
    write(
        root,
        dict.fromkeys(
            ["apps/web/.env", "apps/web/dist/f", "apps/web/a.log", "apps/web/f", "scratch/f", "scratch/g"], ""
        ),
    )
    executor.upload(root / "apps/web", there, gitignore=True)
    assert arrived(executor, there) == not_ignored(root / "apps/web") == ["f", "old.log"]
    shell(executor, "mkdir dist && touch dist/g b.log g", there)
    assert executor.changes(there).added == ["g"]
    executor.upload(write(root / "scratch", {".gitignore": "g"}), f"{there}-scratch", gitignore=True)
    assert arrived(executor, f"{there}-scratch") == [".gitignore", "f"]


def test_a_folder_that_is_no_repository_has_its_ignore_files_obeyed(executor, there, tmp_path, home, monkeypatch):
    root = write(
        tmp_path / "plain", {".gitignore": ".env", ".env": "", "d/.gitignore": "f", "d/f": "", "f": "", "a.swp": ""}
    )
    write(home, {".gitconfig": "[core]\nexcludesFile = ~/mine", "mine": "*.swp"})
    executor.upload(root, there, gitignore=True)
    assert arrived(executor, there) == [".gitignore", "d/.gitignore", "f"]
    repository(tmp_path / "real", {"f": ""})
    monkeypatch.setenv("PATH", str(tmp_path))
    executor.upload(root, there, gitignore=True)
    assert arrived(executor, there) == [".gitignore", "a.swp", "d/.gitignore", "f"]
    with pytest.raises(ValueError, match="Install git"):
        executor.upload(tmp_path / "real", there, gitignore=True)


def test_misuse_and_damage_are_explained(executor, there):
    with tempfile.TemporaryDirectory() as name:
        root = write(repository(Path(name), {"f": ""}), {".git/index": "damaged"})
        for source, option, error, words in [
            (root, True, ValueError, "git could not read it: .*index"),
            (root / "f", True, ValueError, "gitignore=True is for a folder"),
            (root, "yes", TypeError, "gitignore must be a bool"),
        ]:
            with pytest.raises(error, match=words):
                executor.upload(source, there, gitignore=option)
    assert there not in executor.list_files()
