"""`changes` and `Changes`, held against `git apply`."""

import json
import os
import pickle
import random
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, KernelDied, Lifecycle, Limits, ProtocolError
from smolagents_briq._operations.review import applying, baselines, patches
from smolagents_briq._operations.review.applying import Change
from smolagents_briq._wire.archive.comparing import Version
from support.forgery import forge
from support.helpers import start_script
from support.repositories import git, repository, shell, write
from support.trees import archive, describe, file, folder, link

# What the host does is the same whichever backend brought the changes.
on_one_backend = pytest.mark.parametrize("module_backend", ["local"], indirect=True)

ODD_NAMES = [
    "with space",
    "é語",
    "caf\udce9",
    'quo"te',
    "back\\slash",
    "tab\t",
    "-rf",
    " b/x",
    "n\ndiff --git a/x b/x",
    "\x1b[2J",
]
BEFORE = {
    ".gitignore": "*.log\nbuild/\n",
    **dict.fromkeys(
        ["same", "gone", "old/only", "emptied", "to-link", "to-folder", "run", "was-folder/f", "old.log"], "text\n"
    ),
    **dict.fromkeys(ODD_NAMES, "odd\n"),
    "crlf": "a\r\nb\r\nc\r\n",
    "unended": "a\nb",
    "empty": "",
    "empty gone": "",
    "binary": b"\0\1\2",
    "binary gone": b"\0\3",
    "latin": b"caf\xe9\n",
    "link": ("same",),
    "link-to-file": ("same",),
    "link-to-folder": ("old",),
    "timeless": "one\n",
}
EDITS = f"""
import os, pathlib, shutil
def put(name, data): pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True); pathlib.Path(name).write_bytes(data)
for name in ('gone', 'empty gone', 'binary gone', 'to-link', 'to-folder', 'link', 'link-to-file', 'link-to-folder'): os.remove(name)
for name in ('old', 'was-folder'): shutil.rmtree(name)
for name in {ODD_NAMES!a}: put(name, b'--- a/x\\n'); put('new/' + name, b'')
for name in ('to-folder/f', 'was-folder', 'link-to-file', 'link-to-folder/f', 'old.log', 'empty', 'a.log', 'build/f', 'sub/.GIT/config'): put(name, b'new\\n')
put('crlf', b'a\\r\\nB\\r\\nc\\r\\n'); put('unended', b'a\\nc'); put('emptied', b''); put('latin', b'th\\xe9\\n'); put('binary', bytes(range(256)) * 9)
put('.gitignore', b'hidden'); put('hidden', b'\\x1b[1A\\rover\\n'); put('same', b'text\\n')
os.symlink('same', 'to-link'); os.symlink(os.path.abspath('crlf'), 'link'); os.chmod('run', 0o755); os.mkfifo('pipe')
status = os.stat('timeless'); put('timeless', b'two\\n'); os.utime('timeless', ns=(status.st_atime_ns, status.st_mtime_ns))
"""


def run(executor, code, there):
    executor(
        f"import os; start = os.getcwd(); os.chdir({there!r})\ntry: exec({code!a}, {{}})\nfinally: os.chdir(start)"
    )


def checkout(root):
    return {path: value for path, value in describe(root).items() if path.split("/")[0] != ".git"}


def test_every_kind_of_change_is_shown_and_applied_as_git_applies_it(executor, there, tmp_path):
    root = repository(tmp_path / "root", BEFORE)
    twin, before = shutil.copytree(root, tmp_path / "twin", symlinks=True), describe(root)
    executor.upload(root, there, gitignore=True)
    nothing = executor.changes(there)
    nothing.apply()
    assert repr(nothing) == "no changes" and nothing.diff == ""
    shell(executor, "git -c user.name=A -c user.email=a@example.com commit --allow-empty -qm Second", there)
    run(executor, EDITS, there)
    changes = executor.changes(f"./{there}/")
    assert describe(root) == before and changes == executor.changes(there)
    new = ["hidden", "link-to-folder/f", "to-folder/f", "was-folder", *(f"new/{name}" for name in ODD_NAMES)]
    assert changes.added == sorted(new)
    assert changes.deleted == [
        "binary gone",
        "empty gone",
        "gone",
        "link-to-folder",
        "old/only",
        "to-folder",
        "was-folder/f",
    ]
    assert changes.modified == sorted(BEFORE.keys() - {"same", *changes.deleted})
    assert repr(changes) == "23 modified, 14 added, 7 deleted"
    assert all(line.isprintable() for line in re.split(r"\r?\n", changes.diff.replace("\t", " ")))
    assert "\n a\r\n-b\r\n+B\r\n c\r\n" in changes.diff and "\n# +\\x1b[1A\\x0dover\n" in changes.diff
    git(twin, "apply", input=changes.diff.encode())
    run(executor, "open('crlf', 'w').write('later')", there)
    for _ in range(2):
        changes.apply()
        assert checkout(root) == checkout(twin)
    assert describe(root / ".git") == {
        path[5:]: value for path, value in before.items() if path.startswith(".git/")
    }
    assert (root / "timeless").read_text() == "two\n" and os.readlink(root / "link") == "crlf"
    later = executor.changes(there)
    assert repr(later) == "1 modified" and "\n-B\r\n" in later.diff
    later.apply()
    assert (root / "crlf").read_text() == "later" and not executor.changes(there)


@on_one_backend
def test_a_diff_is_the_one_that_git_gives(executor, there, tmp_path):
    source = "".join(f"def f{number}():\n    return 0\n\n" for number in range(30))
    root = repository(tmp_path, {"a b.py": source, "é": "1\n", "run": "x", "old": "moved\n"})
    executor.upload(root, there, gitignore=True)
    edits = "sed -i '2s/0/1/; 8s/0/2/; 50,52d; 80s/0/3/' 'a b.py'; echo 2 >> é; chmod +x run; git mv old new; touch empty; git add -A"
    expected = shell(executor, f"{edits}; git diff --cached --no-renames", there)
    by_file = lambda diff: sorted(re.sub(r"(?m)(?<= @@) .*", "", diff).split("diff --git"))  # noqa: E731
    changes = executor.changes(there)
    assert by_file(changes.diff) == by_file(expected)
    changes.apply()
    assert sorted(checkout(root)) == ["a b.py", "empty", "new", "run", "é"]


LINES = [
    b"a\n",
    b"b\n",
    b"\n",
    b"c\r\n",
    b"d",
    b"\r",
    b"-- a/f\n",
    b"@@ -1 +1 @@\n",
    b"\\ No\n",
    b"\x0c",
    b"\0",
    b"\xff",
    "\u2028é\u202e".encode(),
]
texts = st.lists(
    st.sampled_from(LINES[:4]) | st.sampled_from(LINES) | st.integers(0, 9).map(b"%d\n".__mod__), max_size=25
).map(b"".join)


@settings(max_examples=1000 if os.environ.get("SOAK") else 20)
@given(st.lists(st.tuples(texts, texts, texts, texts), min_size=1, max_size=5))
def test_git_applies_the_patch_of_any_contents_and_undoes_it(cases):
    pairs = {
        str(n): (head + old + tail, head + new + tail)
        for n, (head, old, new, tail) in enumerate(cases)
        if old != new
    }
    pairs["last"] = b"", b"x"
    changes = [
        Change(name, Version.of("file", old), Version.of("file", new), new) for name, (old, new) in pairs.items()
    ]
    diff = "".join(patches.format_patch(change, pairs[change.path][0]) for change in changes)
    assert diff.splitlines() == re.split(r"\r?\n", diff)[:-1] and "\u202e" not in diff
    with tempfile.TemporaryDirectory() as name:
        root = write(Path(name), {path: old for path, (old, _) in pairs.items()})
        for side, options in [(1, []), (0, ["--reverse"])]:
            git(root, "apply", *options, input=diff.encode())
            assert describe(root) == {path: (pair[side], False) for path, pair in pairs.items()}


@on_one_backend
def test_a_long_file_gets_a_short_diff_and_a_huge_one_a_binary_patch(executor, there, tmp_path, monkeypatch):
    for module in (baselines, patches):
        monkeypatch.setattr(module, "MAX_TEXT_BYTES", 10**6)
    root = write(
        tmp_path / "root",
        {"long": "".join(f"{n}\n\n" for n in range(30_000)), "huge": "line\n" * 300_000, "script": "ls\n"},
    )
    twin = shutil.copytree(root, tmp_path / "twin")
    executor.upload(root, there)
    shell(executor, r"sed -i 's/0$/x/' long; echo more >> huge; printf 'rm x #\0' >> script", there)
    changes = executor.changes(there)
    assert changes.diff.count("\n+") == 3000 + 1 and "\n# +rm x #\\x00\n" in changes.diff
    git(twin, "apply", input=changes.diff.encode())
    changes.apply()
    assert describe(root) == describe(twin) and (root / "huge").read_text().endswith("more\n")


@on_one_backend
def test_line_ends_that_git_converts_come_back_as_the_code_left_them(executor, there, tmp_path):
    root = repository(tmp_path, {".gitattributes": "* text=auto eol=crlf", "f": "a\r\nb\r\n"})
    executor.upload(root, there, gitignore=True)
    assert shell(executor, "git status --porcelain 2>/dev/null && sed -i s/a/A/ f", there) == ""
    changes = executor.changes(there)
    git(root, "apply", "--check", input=changes.diff.encode())
    changes.apply()
    assert (root / "f").read_bytes() == b"A\r\nb\r\n"


@on_one_backend
def test_a_package_with_bytecode_can_become_a_file(executor, there, tmp_path):
    root = write(tmp_path, {".gitignore": "*.pyc", "d/m.py": "", "d/__pycache__/m.cpython-311.pyc": ""})
    executor.upload(root, there, gitignore=True)
    shell(executor, "rm -r d; printf new > d", there)
    executor.changes(there).apply()
    assert (root / "d").read_text() == "new"


def replace(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


DISTURBANCES = {
    "edited": (lambda root: write(root, {"edit": "two\n"}), "'edit'"),
    "removed": (lambda root: (root / "edit").unlink(), "'edit'"),
    "made executable": (lambda root: (root / "edit").chmod(0o755), "'edit'"),
    "edited, and the code deleted it": (lambda root: write(root, {"delete": "mine"}), "'delete'"),
    "now a folder": (lambda root: replace(root / "delete", Path.mkdir), "'delete'"),
    "now a FIFO": (lambda root: replace(root / "edit", os.mkfifo), "'edit'"),
    "added too": (lambda root: write(root, {"new/add": "mine"}), "'new/add'"),
    "a file for its folder": (lambda root: write(root, {"new": "mine"}), "'new/add'"),
    "a link for its folder": (lambda root: write(root, {"new": ("../outside",)}), "'new/add'"),
    "a link to an equal file": (
        lambda root: replace(root / "edit", lambda path: path.symlink_to("../outside/f")),
        "'edit'",
    ),
    "a link to an equal folder": (
        lambda root: replace(root / "d", lambda path: path.symlink_to("../outside")),
        "'d/f'",
    ),
    "more in a folder that becomes a file": (lambda root: write(root, {"flat/mine": ""}), "'flat'"),
    "a link for the whole": (
        lambda root: replace(root, lambda path: path.symlink_to("outside")),
        "moved or removed",
    ),
}


@on_one_backend
@pytest.mark.parametrize("name", DISTURBANCES)
def test_what_a_person_has_changed_is_named_and_nothing_is_written(executor, there, tmp_path, name):
    disturb, words = DISTURBANCES[name]
    root = write(tmp_path / "root", dict.fromkeys(["a", "edit", "delete", "d/f", "flat/f"], "one\n"))
    write(tmp_path / "outside", {"f": "one\n"})
    executor.upload(root, there)
    shell(executor, "rm -r delete d/f flat; mkdir new; echo code | tee a edit new/add flat", there)
    undisturbed = executor.changes(there)
    disturb(root)
    state = lambda: {path: path.lstat()[:7] + (path.lstat().st_mtime_ns,) for path in tmp_path.rglob("*")}  # noqa: E731, RUF005
    before, changes = state(), executor.changes(there)
    assert changes.diff == undisturbed.diff
    with pytest.raises(ValueError, match=words) as refusal:
        changes.apply()
    assert state() == before and "'a'" not in str(refusal.value)


@on_one_backend
def test_apply_leaves_the_rest_alone_and_keeps_a_private_file_private(executor, there, tmp_path):
    files = {"mine": "1", "key": "1", "d/f": "1", "m.py": "1", "absolute": (tmp_path / "mine",)}
    root = write(tmp_path, files)
    (root / "key").chmod(0o600)
    executor.upload(root, there)
    write(
        root,
        {
            "mine": "edited",
            "d/untracked": "",
            "__pycache__/m.cpython-311.pyc": "",
            "__pycache__/n.cpython-311.pyc": "",
        },
    )
    shell(executor, "rm -r d; echo 2 | tee key m.py", there)
    executor.changes(there).apply()
    assert (root / "key").stat().st_mode & 0o777 == 0o600 and (root / "mine").read_text() == "edited"
    assert os.listdir(root / "d") == ["untracked"] and os.listdir(root / "__pycache__") == ["n.cpython-311.pyc"]
    shell(executor, "ln -sf key absolute", there)
    executor.changes(there).apply()
    assert os.readlink(root / "absolute") == "key"


@on_one_backend
@pytest.mark.parametrize(
    "target", ["/etc/hostname", "../bystander", ".git/hooks", ".GIT", "mine/f", "here/../bystander"]
)
def test_a_link_that_leads_out_is_shown_and_not_made(executor, there, tmp_path, target):
    root = repository(tmp_path / "root", {"mine": (tmp_path,), "here": (".",)})
    executor.upload(root, there, gitignore=True)
    shell(executor, f"touch a; ln -s {target} new", there)
    changes, before = executor.changes(there), describe(tmp_path)
    assert f"\n+{target}\n" in changes.diff
    with pytest.raises(ValueError, match=r"may lead out.*'new'"):
        changes.apply()
    assert describe(tmp_path) == before


@on_one_backend
@pytest.mark.parametrize("gitignore", [False, True])
def test_gits_own_folder_is_left_out_under_any_name(executor, there, tmp_path, gitignore):
    root = repository(tmp_path, {"f": ""})
    (root / ".git").rename(root / "store")
    executor.upload(write(root, {".git": "gitdir: store\n"}), there, gitignore=gitignore)
    names = [
        "store",
        "d/.git",
        ".Git",
        ".git.",
        ".git ",
        "GIT~1",
        ".g\u200cit",
        ".git::$INDEX_ALLOCATION",
        "d\\.git",
        ".github",
    ]
    run(
        executor,
        f"import os\nfor name in {names!a}: os.makedirs(name + '/hooks', exist_ok=True); open(name + '/hooks/x', 'w').close()",
        there,
    )
    assert executor.changes(there).added == [".github/hooks/x"]
    executor.upload(write(root / "d/.git/hooks", {}), f"{there}-hooks")
    shell(executor, "touch pre-commit", f"{there}-hooks")
    with pytest.raises(ValueError, match=r"in a \.git folder"):
        executor.changes(f"{there}-hooks").apply()


@on_one_backend
def test_a_link_that_appears_after_the_check_is_not_written_through(executor, there, tmp_path, monkeypatch):
    root, outside = write(tmp_path / "root", {"d/edit": "1", "d/delete": "1"}), tmp_path / "outside"
    executor.upload(root, there)
    shell(executor, "echo 2 > d/edit; rm d/delete", there)
    changes, draft_in = executor.changes(there), applying.draft_in

    def swap(place):
        (root / "d").symlink_to((root / "d").rename(outside))
        return draft_in(place)

    monkeypatch.setattr(applying, "draft_in", swap)
    with pytest.raises(ValueError, match="a link has appeared"):
        changes.apply()
    assert describe(outside) == dict.fromkeys(["edit", "delete"], (b"1", False))


KILLED_AT_EACH_STEP = """
    import os, pickle, signal, sys

    def count(event, arguments):
        global steps
        if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and (steps := steps - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    with open(sys.argv[1], "rb") as file:
        for steps, changes in enumerate(pickle.load(file)):
            if not os.fork():
                sys.addaudithook(count)
                changes.apply()
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@on_one_backend
def test_a_kill_at_any_step_leaves_whole_files_and_a_second_call_finishes(executor, there, tmp_path):
    files = dict.fromkeys(["edit", "to-folder", "to-link/f", "to-file/d/f", "kept/f"], "old")
    roots = [write(tmp_path / str(number), files) for number in range(24)]
    for root in roots:
        (root / "to-file/empty").mkdir()
        executor.upload(root, f"{there}/{root.name}")
    edits = "rm -r to-*; mkdir to-folder; ln -s kept to-link; printf new | tee edit to-folder/f to-file"
    shell(executor, f"for each in *; do (cd $each; {edits}); done", there)
    reviewed = [executor.changes(f"{there}/{root.name}") for root in roots]
    (tmp_path / "pickle").write_bytes(pickle.dumps(reviewed))
    with start_script(KILLED_AT_EACH_STEP, tmp_path / "pickle") as process:
        assert set(map(int, process.communicate()[0].split())) == {-signal.SIGKILL, 0}
    assert {(root / "edit").read_text() for root in roots} == {"old", "new"}
    new = dict.fromkeys(["edit", "to-folder/f", "to-file"], (b"new", False))
    for root, changes in zip(roots, reviewed, strict=True):
        changes.apply()
        assert describe(root) == new | {
            "to-folder": None,
            "to-link": "kept",
            "kept": None,
            "kept/f": (b"old", False),
        }


def test_a_new_kernel_a_restore_and_a_second_upload(executor, there, tmp_path):
    root = write(tmp_path, {"f": "1\n", "dropped": "1\n"})
    executor.upload(root, there)
    shell(executor, "echo 2 > f", there)
    with pytest.raises(KernelDied):
        executor("import os; os._exit(1)")
    assert executor.changes(there).modified == ["f"]
    shell(executor, "touch made", there)
    (root / "dropped").unlink()
    executor.upload(write(root, {"f": "3\n"}), there)
    assert repr(changes := executor.changes(there)) == "1 added" and changes.added == ["made"]
    shell(executor, "echo 4 | tee f dropped", there)
    changes = executor.changes(there)
    assert changes.added == ["dropped", "made"] and "\n-3\n+4\n" in changes.diff


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_changes_outlive_a_restore_a_cold_wake_and_the_executor(cloud, tmp_path):
    root, trail = write(tmp_path, {f"d/{n}": random.randbytes(300).hex() for n in range(300)} | {"f": "1"}), []
    limits = Limits(transfer_bytes=200_000)
    async with AsyncBriqExecutor(
        client=cloud.client(), recover=True, limits=limits, on_event=trail.append
    ) as executor:
        await executor.upload(root, ".")
        snapshot = await executor.snapshot()
        await executor.execute("open('f', 'w').write('22')")
        requests = len(cloud.calls)
        (await executor.changes(".")).apply()
        assert len(cloud.calls) - requests == 2 and (root / "f").read_text() == "22"
        await executor.restore(snapshot)
        cloud.machine.wake_cold()
        undoing = await executor.changes(".")
        await executor.execute("import os; os.truncate('f', 10**11)")
        with pytest.raises(ValueError, match="transfer_bytes"):
            await executor.changes(".")
    undoing.apply()
    assert (root / "f").read_text() == "1"
    assert [event.details["bytes"] for event in trail if event.details.get("direction") == "download"] == [2, 1, 0]


@on_one_backend
def test_only_an_uploaded_folder_that_is_still_there_has_changes(executor, there, tmp_path):
    executor.upload(write(tmp_path, {"d/f": ""}), there)
    executor.upload(b"", f"{there}-file")
    for path in (".", f"{there}/d", f"{there}-file", "absent"):
        with pytest.raises(ValueError, match="No folder was uploaded"):
            executor.changes(path)
    shell(executor, f"rm -r {there}", ".")
    with pytest.raises(FileNotFoundError, match=there):
        executor.changes(there)
    shell(executor, f"touch {there}", ".")
    with pytest.raises(ValueError, match="no longer a folder"):
        executor.changes(there)


def test_an_upload_needs_no_temporary_folder(memory_cloud, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(baselines, "_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with BriqExecutor(client=memory_cloud.client()) as executor:
        executor.upload(write(tmp_path, {"a": "one", "b": "two"}), "d")
        assert memory_cloud.machine.files["d"].endswith(b"onetwo")
    assert caplog.text.count("diffs will be binary") == 1


FORGED = {
    "the deletion of what was not uploaded": (["../bystander"], archive()),
    "the deletion of an ignored file": ([".env"], archive()),
    "a list of other things": ([["f"]], archive()),
    "deleted and changed": (["f"], archive(file("f"))),
    "a hook": ([], archive(folder(".git"), folder(".git/hooks"), file(".git/hooks/pre-commit"))),
    "a hook by another spelling": ([], archive(folder(".GiT"), file(".GiT/config"))),
    "an ignored file": ([], archive(file(".env"))),
    "a parent": ([], archive(file("../bystander"))),
    "a file through a link": ([], archive(link("l", ".."), file("l/bystander"))),
    "a second spelling": ([], archive(file("\udcc3\udca9"))),
    "a giant name": ([], archive(file("n" * 256))),
    "a link with no target": ([], archive(link("l", ""))),
    "a link with a surrogate": ([], archive(link("l", "\ud800"))),
    "a lone file": ([], archive(root=file(""))),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_answer_is_refused(memory_cloud, tmp_path, name):
    deleted, data = FORGED[name]
    with BriqExecutor(client=memory_cloud.client()) as executor:
        executor.upload(write(tmp_path, {"f": "1", ".gitignore": ".env", ".env": "key"}), "d", gitignore=True)
        for body in (b"[]", archive(file("g"))):  # An honest answer of the same form is taken.
            memory_cloud.inject("exec", forge(body))
        assert executor.changes("d").added == ["g"]
        for body in (json.dumps(deleted).encode(), data):
            memory_cloud.inject("exec", forge(body))
        with pytest.raises(ProtocolError):
            executor.changes("d")
        assert executor.lifecycle is Lifecycle.POISONED
