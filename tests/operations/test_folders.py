import os
import random
import subprocess
import threading
from pathlib import Path

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, ExecutionTimeout, Lifecycle, Limits, ProtocolError
from smolagents_briq._wire.archive.format import CHUNK_BYTES
from support.fake_briq import Held
from support.forgery import forge
from support.helpers import PATIENCE, until
from support.trees import archive, describe, file, folder, link

pytestmark = pytest.mark.anyio
# What the host does with a folder is the same whichever backend has carried it.
on_one_backend = pytest.mark.parametrize("module_backend", ["local"], indirect=True)


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    for name in ("src/pkg", "empty/too"):
        (root / name).mkdir(parents=True)
    for name in ("src/pkg/é 語.py", "-rf", "line\nbreak", "caf\udce9", "back\\slash", ".hidden"):
        (root / name).write_bytes(os.fsencode(name))
    (root / "run.sh").touch(0o755)
    for name, target in [
        ("src/up", "../run.sh"),
        ("lib", "./src/pkg/"),
        ("dangling", "src/../none"),
        ("loop", "loop"),
    ]:
        (root / name).symlink_to(target)
    return root


def test_a_git_checkout_arrives_clean_and_comes_back_the_same(executor, project, tmp_path):
    commit = "git init -q && git add -A && git -c user.name=A -c user.email=a@example.com commit -qm First"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    executor.upload(project, "a/repo/")
    assert executor.download("a/repo", to=tmp_path / "new/copy") is None
    assert describe(tmp_path / "new/copy") == describe(project)
    status = "subprocess.check_output('git status --porcelain && git log --format=%s', shell=True, cwd='a/repo')"
    assert executor(f"import subprocess; final_answer({status})").output == b"First\n"


def test_a_recursive_listing_has_every_file_and_follows_no_link(executor, project):
    executor.upload(project, "listed")
    assert executor.list_files("listed/src", recursive=True) == ["pkg/é 語.py", "up"]
    assert {"listed/lib", r"listed/caf\udce9", "listed/src/up"} <= set(executor.list_files(recursive=True))
    assert len(executor.list_files("listed", recursive=True)) == 11


@on_one_backend
def test_a_folder_is_merged_into_one_that_is_there(executor, project, tmp_path):
    to, bystander = tmp_path / "to", tmp_path / "bystander"
    (to / "src").mkdir(parents=True)
    bystander.write_text("untouched")
    (to / "src/mine").write_text("kept")
    (to / "-rf").symlink_to(bystander)
    (to / ".hidden").touch(0o700)
    for _ in range(2):
        executor.upload(project, "merged")
        executor.download("merged", to=str(to))
    assert describe(to) == describe(project) | {"src/mine": (b"kept", False)}
    assert bystander.read_text() == "untouched" and (to / ".hidden").stat().st_mode & 0o777 == 0o600


def test_a_file_of_several_chunks_is_written_at_to(executor, tmp_path):
    data = random.randbytes(CHUNK_BYTES + 1)
    (tmp_path / "in").write_bytes(data)
    executor.upload(tmp_path / "in", "chunks")
    executor.download("chunks", to=tmp_path / "out")
    assert describe(tmp_path) == {"in": (data, False), "out": (data, False)}


def test_an_absolute_link_that_stays_inside_becomes_relative_and_setuid_is_dropped(executor, tmp_path):
    executor("import os; os.makedirs('made/d'); open('made/f', 'w').close(); os.chmod('made/f', 0o6755)")
    executor("os.symlink(os.path.abspath('made/f'), 'made/d/l')")
    executor.download("made", to=tmp_path)
    assert describe(tmp_path) == {"d": None, "d/l": "../f", "f": (b"", True)}
    assert not (tmp_path / "f").stat().st_mode & 0o7000


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os.symlink('../..', f'{root}/l')", "link 'l' may lead out of the folder"),
        ("os.symlink(os.getcwd(), f'{root}/l')", "link 'l' may lead out of the folder"),
        ("os.symlink('.', f'{root}/a'); os.symlink('a/..', f'{root}/l')", "link 'l' may lead out of the folder"),
        ("os.mkfifo(f'{root}/pipe')", "'pipe' is not a regular file"),
        ("open(f'{root}/huge', 'w').close(); os.truncate(f'{root}/huge', 10**11)", "transfer_bytes"),
        ("os.makedirs(root + '/d' * 120)", "more than 100 deep"),
    ],
)
def test_what_cannot_travel_is_refused_either_way(executor, tmp_path, code, words):
    (tmp_path / "source").mkdir()
    exec(code, {"os": os, "root": str(tmp_path / "source")})
    with pytest.raises(ValueError, match=words):
        executor.upload(tmp_path / "source", "refused")
    root = executor(f"import os, tempfile; root = tempfile.mkdtemp(dir='.'); {code}; final_answer(root)").output
    with pytest.raises(ValueError, match=words):
        executor.download(root, to=tmp_path / "to")
    executor("import shutil; shutil.rmtree(root)")
    assert os.listdir(tmp_path) == ["source"] and "refused" not in executor.list_files()


@on_one_backend
@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        (lambda to, outside: (to / "src").symlink_to(outside), "is a symbolic link, and a folder would replace it"),
        (lambda to, outside: (to / "run.sh").mkdir(), "is a folder, and a file would replace it"),
        (lambda to, outside: (to / "empty").touch(), "is a file, and a folder would replace it"),
        (lambda to, outside: (to / "none").symlink_to(outside), "'dangling' would lead out"),
    ],
)
def test_a_failure_leaves_to_as_it_was(executor, project, tmp_path, obstacle, words):
    to, outside = tmp_path / "to", tmp_path / "outside"
    for each in (to, outside):
        each.mkdir()
    for name in ("-rf", ".hidden", "loop"):
        (to / name).write_text("old")
    obstacle(to, outside)
    before = describe(tmp_path)
    executor.upload(project, "blocked")
    with pytest.raises(ValueError, match=words):
        executor.download("blocked", to=to)
    assert describe(tmp_path) == before and executor.lifecycle is Lifecycle.READY


def test_misuse_is_explained(executor, tmp_path):
    executor.upload(b"", "holder/f")
    os.mkfifo(tmp_path / "fifo")
    for call, error, words in [
        (lambda: executor.download("holder"), ValueError, "it is a folder.*to="),
        (lambda: executor.download("holder/f", to=tmp_path), ValueError, "is a folder, and a file would"),
        (lambda: executor.download("holder/f", to=tmp_path / "fifo"), ValueError, "is a special file"),
        (lambda: executor.download("absent", to=tmp_path / "x"), FileNotFoundError, "absent"),
        (lambda: executor.download("holder", to=""), TypeError, "to must be the path"),
        (lambda: executor.upload(tmp_path / "absent", "x"), FileNotFoundError, "absent"),
        (lambda: executor.list_files(".", "yes"), TypeError, "recursive must be a bool"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert os.listdir(tmp_path) == ["fifo"]


@on_one_backend
def test_to_is_read_as_a_shell_would(executor, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "real").write_text("old")
    (tmp_path / "folder").mkdir()
    for name, target in [("to-file", "real"), ("to-folder", "folder"), ("dangling", "none")]:
        (tmp_path / name).symlink_to(target)
    before = describe(tmp_path)
    executor.upload(Path("~/real"), "shell/f")
    executor.upload(b"new", "shell/f")
    for to in (f"{tmp_path}/new/", "~/n", tmp_path / "to-file"):
        executor.download("shell/f", to=to)
    for to in ("~/to-folder", "~/copy/"):
        executor.download("shell", to=to)
    with pytest.raises(ValueError, match="leads nowhere"):
        executor.download("shell/f", to="~/dangling")
    written = dict.fromkeys(["new/f", "n", "real", "folder/f", "copy/f"], (b"new", False))
    assert describe(tmp_path) == before | written | {"new": None, "copy": None}


def test_times_are_kept_both_ways_so_that_make_rebuilds(executor, tmp_path):
    times = {"a.in": 1_700_000_001_000_000_001, "b.out": 1_700_000_000_000_000_000, "Makefile": -(10**9)}
    (tmp_path / "in").mkdir()
    for (name, time), text in zip(times.items(), ["new", "stale", "b.out: a.in\n\tcp a.in b.out\n"], strict=True):
        (tmp_path / "in" / name).write_text(text)
        os.utime(tmp_path / "in" / name, ns=(time, time))
    executor.upload(tmp_path / "in", "timed")
    executor.upload(tmp_path / "in/a.in", "timed/a.in")
    executor.download("timed", to=tmp_path / "out")
    executor.download("timed/b.out", to=tmp_path / "out/b.out")
    assert {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()} == times
    executor("import subprocess; subprocess.run('make', cwd='timed', check=True)")
    assert executor.download("timed/b.out") == b"new"


def test_a_replaced_module_is_not_served_from_its_bytecode(executor, tmp_path):
    command = "[sys.executable, '-E', '-S', '-c', 'import m; print(m.X)']"
    executor(f"import subprocess, sys\ndef x(): return int(subprocess.check_output({command}, cwd='cached'))")
    for value, source, path in [(1, "", "cached"), (2, "", "cached"), (3, "m.py", "cached/m.py")]:
        (tmp_path / "m.py").write_text(f"X = {value}")
        os.utime(tmp_path / "m.py", (10**9, 10**9))
        executor.upload(tmp_path / source, path)
        assert executor("x()").output == str(value) and executor.list_files("cached/__pycache__")


def test_each_transfer_is_an_event(memory_cloud, tmp_path):
    trail = []
    with BriqExecutor(client=memory_cloud.client(), on_event=trail.append) as executor:
        executor.upload(b"data", "./f")
        executor.download("f")
        executor.download("f", to=tmp_path / "f")
        with pytest.raises(FileNotFoundError):
            executor.download("g")
    told = [event.details for event in trail if event.kind == "transfer"]
    assert [(each["direction"], each["path"], each["bytes"], each["outcome"]) for each in told] == [
        ("upload", "f", 4, "ok"),
        *[("download", "f", 4, "ok")] * 2,
        ("download", "g", 0, "FileNotFoundError"),
    ]


@on_one_backend
def test_a_virtual_file_is_read_to_its_end(executor):
    executor.upload(Path("/proc/self/cmdline"), "virtual")
    assert executor.download("virtual") == Path("/proc/self/cmdline").read_bytes() != b""


def test_a_thousand_small_files_cost_a_few_requests(cloud, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(1000):
        (tmp_path / f"in/{number}").write_text(str(number) * 500)
    with BriqExecutor(client=cloud.client()) as executor:
        before = len(cloud.calls)
        executor.upload(tmp_path / "in", ".")
        executor.download(".", to=tmp_path / "out")
        assert len(cloud.calls) - before == 3
    assert describe(tmp_path / "out") == describe(tmp_path / "in")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_transfer_that_is_cut_off_between_chunks_leaves_nothing(cloud, tmp_path):
    async def cancel_at(held, call, *arguments):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, *arguments)
            await until(held.arrived.is_set)
            tasks.cancel_scope.cancel()
        held.released.set()

    async with AsyncBriqExecutor(client=cloud.client(), recover=True) as executor:
        cloud.inject("write_file", held := Held(), skip=1)
        await cancel_at(held, executor.upload, bytes(CHUNK_BYTES + 10**6), "f")
        assert (await executor.execute("import os; os.listdir()")).output == "[]"

        await executor.execute(f"open('f', 'wb').write(bytes({CHUNK_BYTES}))")
        cloud.inject("exec", held := Held(), skip=3)
        await cancel_at(held, executor.download, "f", tmp_path / "new/f")
        assert not os.listdir(tmp_path)

        cloud.inject("exec", lambda call, apply: cloud.machine.wake_cold() or apply(), skip=3)
        with pytest.raises(ValueError, match="restarted in the middle"):
            await executor.download("f", tmp_path / "f")
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_stalled_disk_holds_up_nothing_and_is_undone(memory_cloud, tmp_path, monkeypatch, is_cancelled):
    def stall(path, target):
        monkeypatch.setattr(Path, "replace", replace)
        stalled.set()
        assert released.wait(PATIENCE)
        replace(path, target)

    stalled, released, replace = threading.Event(), threading.Event(), Path.replace
    monkeypatch.setattr(Path, "replace", stall)
    (tmp_path / "f").write_text("old")
    limits = Limits(transfer_timeout=2 if is_cancelled else 0.5)
    async with AsyncBriqExecutor(client=memory_cloud.client(), limits=limits) as executor:
        memory_cloud.machine.files["d"] = archive(file("f"), file("g"))
        if is_cancelled:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(executor.download, "d", tmp_path)
                await until(stalled.is_set)
                tasks.cancel_scope.cancel()
            with pytest.raises(ExecutionTimeout):  # What it wrote now, the first would undo when it goes on.
                await executor.download("d", tmp_path)
        else:
            with pytest.raises(ExecutionTimeout, match="transfer_timeout"):
                await executor.download("d", tmp_path)
        assert (await executor.execute("echo free")).output == "free"
        assert (tmp_path / "f").read_text() == "old"
        released.set()
        await until(lambda: os.listdir(tmp_path) == ["f"])
    assert describe(tmp_path) == {"f": (b"old", False)}


FORGED = {
    "a parent": lambda outside: archive(file("../bystander")),
    "a parent by way of a folder": lambda outside: archive(folder("d"), folder("d/.."), file("d/../f")),
    "an absolute path": lambda outside: archive(file(str(outside / "bystander"))),
    "a file through a link": lambda outside: archive(folder("d"), link("l", "d"), file("l/f")),
    "a link and then a file": lambda outside: archive(link("f", "g"), file("f")),
    "an absolute link": lambda outside: archive(link("l", str(outside))),
    "a link up": lambda outside: archive(link("l", "../bystander")),
    "a link up from a link": lambda outside: archive(folder("d"), link("d/a", ".."), link("l", "d/a/../bystander")),
    "a link as the root": lambda outside: archive(root=link("", "bystander")),
    "a file with entries": lambda outside: archive(file("f"), root=file("")),
    "a device": lambda outside: archive(("d", "device", 0, "", None)),
    "a time out of range": lambda outside: archive(("f", "file", 0, "", 2**63)),
    "a NUL": lambda outside: archive(file("a\0b")),
    "a surrogate": lambda outside: archive(file("\ud800")),
    "a negative size": lambda outside: archive(file("a", -1), file("b", 1)),
    "too many bytes": lambda outside: archive(file("a", 600), file("b", 600), contents=bytes(1200)),
    "too many entries": lambda outside: archive(*(file(str(n)) for n in range(250_000))),
    "too deep": lambda outside: archive(*(folder("/".join("d" * n)) for n in range(1, 200))),
    "a giant manifest": lambda outside: b"\xff" * 8,
    "missing bytes": lambda outside: archive(file("f", 9), contents=b"x"),
    "trailing bytes": lambda outside: archive(file("f", 1), contents=b"xy"),
    "nothing": lambda outside: b"",
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_archive_writes_nothing(memory_cloud, tmp_path, name):
    (tmp_path / "to").mkdir()
    (tmp_path / "bystander").write_text("untouched")
    before = describe(tmp_path)
    with BriqExecutor(client=memory_cloud.client(), limits=Limits(transfer_bytes=1000)) as executor:
        memory_cloud.inject("exec", forge(FORGED[name](tmp_path)))
        with pytest.raises(ProtocolError):
            executor.download("d", to=tmp_path / "to")
        assert executor.lifecycle is Lifecycle.POISONED
    assert describe(tmp_path) == before


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (lambda executor: executor.download("f"), archive(file("f"))),
        (lambda executor: executor.list_files(recursive=True), b'["a/../../b"]'),
        (lambda executor: executor.list_files(recursive=True), b'["/absolute"]'),
    ],
)
def test_a_forged_listing_or_file_is_refused(memory_cloud, call, body):
    with BriqExecutor(client=memory_cloud.client()) as executor:
        memory_cloud.inject("exec", forge(body))
        with pytest.raises(ProtocolError):
            call(executor)
