"""The archive's properties, which need many examples and so no sandbox."""

import io
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smolagents_briq._wire.archive import format, packing
from smolagents_briq._wire.archive.unpacking import CannotUnpack, Unpacker
from smolagents_briq._wire.parsing import Malformed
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


def test_a_replaced_file_that_cannot_be_put_back_is_kept(tmp_path, monkeypatch):
    def rename_once(path, target):
        monkeypatch.setattr(Path, "rename", lambda path, target: open(tmp_path / "absent"))  # noqa: SIM115
        return path.replace(target)

    (tmp_path / "f").write_text("only copy")
    monkeypatch.setattr(Path, "rename", rename_once)
    with pytest.raises(OSError):
        unpack(archive(file("f")), tmp_path)
    assert (b"only copy", False) in describe(tmp_path).values()


def test_a_folder_over_a_limit_or_in_flux_is_not_packed(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("data")
    found = packing.scan(tmp_path, 8)
    with pytest.raises(packing.CannotPack, match="a shrank"):
        list(packing.pack(found, lambda path: io.BytesIO(b"d")))
    monkeypatch.setattr(packing, "MAX_MANIFEST_BYTES", 20)
    with pytest.raises(packing.CannotPack, match="names of its files"):
        list(packing.pack(found, lambda path: io.BytesIO(b"data")))
    monkeypatch.setattr(packing, "MAX_ENTRIES", 2)
    with pytest.raises(packing.CannotPack, match="more than 2 files"):
        packing.scan(tmp_path, 8)
