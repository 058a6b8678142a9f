"""The archive's properties, which need many examples and so no sandbox."""

import io
import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq._wire.archive import format, packing
from smolagents_briq._wire.archive.unpacking import CannotUnpack, Unpacker
from smolagents_briq._wire.parsing import Malformed
from support.helpers import start_script
from support.trees import archive, describe, file, folder, link, links_stay_inside

paths = st.sampled_from(["a", "b", "d/a", "d/b", "d/e/a"])
targets = st.lists(st.sampled_from(["a", "b", "d", "e", "..", "."]), min_size=1, max_size=4).map("/".join)
entries = st.lists(st.builds(link, paths, targets) | paths.map(folder) | paths.map(file), max_size=3)


def unpack(data, destination, piece_bytes=10**6):
    with closing(Unpacker(destination, 1000)) as unpacker:
        for start in range(0, len(data), piece_bytes):
            unpacker.feed(data[start : start + piece_bytes])
        assert unpacker.is_done


@settings(max_examples=150)
@given(st.lists(entries, min_size=1, max_size=3))
def test_no_series_of_archives_leaves_a_link_that_leads_out(series):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        for each in series:
            before = describe(root)
            try:
                unpack(archive(folder("d"), folder("d/e"), *each), root / "to")
            except (Malformed, CannotUnpack):
                assert describe(root) == before
            assert links_stay_inside(root / "to") and {path.name for path in root.iterdir()} <= {"to"}


@given(st.lists(st.binary(max_size=20), max_size=4), st.integers(1, 99))
def test_an_archive_may_arrive_in_pieces_of_any_size(contents, piece_bytes):
    data = archive(*(file(str(n), len(each)) for n, each in enumerate(contents)), contents=b"".join(contents))
    with tempfile.TemporaryDirectory() as name:
        unpack(data, Path(name), piece_bytes)
        assert describe(name) == {str(n): (each, False) for n, each in enumerate(contents)}


def test_two_names_for_one_file_cannot_write_through_a_link(tmp_path):
    """The same bytes as text and as escapes are one name to the disk, as two cases are on macOS."""
    with pytest.raises(FileExistsError):
        unpack(archive(link("é", "other"), file("\udcc3\udca9", 1), contents=b"x"), tmp_path / "to")
    assert not describe(tmp_path)


@pytest.mark.parametrize("name", ["..\\up", "c:drive", ".. ", "NUL.txt"])
def test_a_name_that_means_more_to_windows_is_refused_there(tmp_path, monkeypatch, name):
    monkeypatch.setattr(format, "_IS_WINDOWS", True)
    for entry in (file(name), link("l", name)):
        with pytest.raises(OSError, match="on Windows"):
            unpack(archive(entry), tmp_path)
    assert not describe(tmp_path)


def test_a_failure_is_undone_on_a_disk_without_hard_links(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    (tmp_path / "f").write_text("only copy")
    (tmp_path / "g").mkdir()
    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(CannotUnpack):
        unpack(archive(file("f"), file("g")), tmp_path)
    assert describe(tmp_path) == {"f": (b"only copy", False), "g": None}


KILLED_AT_EACH_STEP = """
    import os, signal, sys
    from pathlib import Path
    from smolagents_briq._wire.archive.unpacking import Unpacker
    from support.trees import archive, file

    def count(event, arguments):
        global steps
        if event in ("os.rename", "os.link", "os.remove", "os.rmdir") and (steps := steps - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    for steps, to in enumerate(sys.argv[1:]):
        if not os.fork():
            sys.addaudithook(count)
            unpacker = Unpacker(Path(to), 99)
            unpacker.feed(archive(file("a", 3), file("b", 3), contents=b"newnew"))
            unpacker.close()
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_kill_at_any_step_leaves_whole_files_and_the_next_transfer_clears_up(tmp_path):
    folders = [tmp_path / str(number) for number in range(12)]
    for to in folders:
        (to / ".transfer-notes").mkdir(parents=True)
        for name in "ab":
            (to / name).write_text("old")
    with start_script(KILLED_AT_EACH_STEP, *folders) as process:
        assert set(map(int, process.communicate()[0].split())) == {-signal.SIGKILL, 0}
    assert {(to / "a").read_text() + (to / "b").read_text() for to in folders} == {"oldold", "newold", "newnew"}
    for to in folders:
        unpack(archive(), to)
        assert sorted(os.listdir(to)) == [".transfer-notes", "a", "b"]


def test_a_transfer_leaves_the_draft_of_one_that_is_under_way(tmp_path):
    data = archive(file("slow", 2), contents=b"ab")
    with closing(Unpacker(tmp_path, 1000)) as slow:
        slow.feed(data[:-1])
        unpack(archive(file("quick")), tmp_path)
        slow.feed(data[-1:])
    assert describe(tmp_path) == {"slow": (b"ab", False), "quick": (b"", False)}


def test_a_folder_over_a_limit_or_in_flux_is_not_packed(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("data")
    found = packing.scan(tmp_path, 8)
    with pytest.raises(packing.CannotPack, match="a shrank"):
        list(packing.pack(found, lambda entry: packing.read(entry, io.BytesIO(b"d"))))
    monkeypatch.setattr(packing, "MAX_MANIFEST_BYTES", 20)
    with pytest.raises(packing.CannotPack, match="names of its files"):
        list(packing.pack(found, lambda entry: [b"data"]))
    monkeypatch.setattr(packing, "MAX_ENTRIES", 2)
    with pytest.raises(packing.CannotPack, match="more than 2 files"):
        packing.scan(tmp_path, 8)
