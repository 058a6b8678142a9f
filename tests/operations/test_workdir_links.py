"""Code with a workdir shares a folder with the host, and must not steer the host's reads and writes from there."""

import os

import pytest

from smolagents_briq import BriqExecutor
from smolagents_briq._operations import files
from support.helpers import local_backend
from support.repositories import shell, write
from support.trees import archive, describe, file


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    return write(tmp_path_factory.mktemp("top"), {"private/key": "mine", "work/f": "code", "work/d/g": "code"})


@pytest.fixture(scope="module")
def worker(top):
    with BriqExecutor(backend=local_backend(workdir=top / "work")) as executor:
        shell(executor, "ln -s ../private/key file; ln -s ../private folder; ln -s d inner", ".")
        yield executor
    assert describe(top / "private") == {"key": (b"mine", False)}


def test_no_executor_follows_a_link_out_of_a_workdir(worker, top, memory_cloud, tmp_path):
    (tmp_path / "alias").symlink_to(top / "work")
    with BriqExecutor(client=memory_cloud.client()) as other:
        for executor in (worker, other):
            for path in (top / "work/file", top / "work/folder", top / "work/folder/key", tmp_path / "alias/file"):
                with pytest.raises(ValueError, match="which the code could have made"):
                    executor.download("f", to=path)
                with pytest.raises(ValueError, match="which the code could have made"):
                    executor.upload(path, "stolen")


def test_the_sandbox_itself_writes_a_download_to_its_workdir(worker, top, monkeypatch):
    monkeypatch.delattr(files, "Unpacker")
    worker.download("d", to=top / "work/out")
    worker.download("f", to=f"{top}/work/out/new/")
    worker.download("f", to=top / "work/inner/../out/h")
    worker.upload(top / "work/inner/g", "out/i")
    assert describe(top / "work/out") == dict.fromkeys(["g", "new/f", "h", "i"], (b"code", False)) | {"new": None}


def test_the_host_writes_nothing_where_code_is_running(worker, top, memory_cloud):
    worker.upload(b"", "above/work/new")
    with pytest.raises(ValueError, match="a running sandbox works in"):
        worker.download("above", to=top)
    with BriqExecutor(client=memory_cloud.client()) as other:
        memory_cloud.machine.files["d"] = archive(file("new"))
        with pytest.raises(ValueError, match="another running sandbox"):
            other.download("d", to=top / "work")
    assert not (top / "work/new").exists()
    worker.download("d", to=top)
    assert (top / "g").read_text() == "code"


@pytest.mark.parametrize("source", ["", "sub/key"])
def test_a_link_that_is_swapped_in_during_an_upload_is_not_read(worker, top, monkeypatch, source):
    root, pack = write(top / f"work/swapped{len(source)}", {"sub/key": bytes(10**5)}), files.pack
    write(top / "large", {"key": bytes(10**5)})

    def swap(*arguments):
        (root / "sub").rename(root / "old")
        (root / "sub").symlink_to(top / "large")
        return pack(*arguments)

    monkeypatch.setattr(files, "pack", swap)
    with pytest.raises(NotADirectoryError):
        worker.upload(root / source, "stolen")


def test_apply_waits_for_the_sandbox_to_end_and_its_links_stay_suspect(tmp_path, worker):
    root = write(tmp_path / "work", {"f": "old"})
    with BriqExecutor(backend=local_backend(workdir=root)) as executor:
        executor.upload(root, "copy")
        shell(executor, "printf new > copy/f; ln -s .. up", ".")
        changes = executor.changes("copy")
        with pytest.raises(ValueError, match="Close that executor first"):
            changes.apply()
    changes.apply()
    assert (root / "f").read_text() == "new"
    with pytest.raises(ValueError, match="which the code could have made"):
        worker.download("f", to=root / "up/f")
    assert os.listdir(tmp_path) == ["work"]
