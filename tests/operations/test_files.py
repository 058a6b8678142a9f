import io
import os
import random
from pathlib import Path

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, ExecutionTimeout, Lifecycle, Limits
from support.fake_briq import Held, rate_limited
from support.helpers import until

pytestmark = pytest.mark.anyio


def test_any_name_and_any_bytes_cross(executor):
    names = ["plain.txt", "a folder/é 語.bin", "-rf", "line\nbreak", "$(x) 'q'", Path("p/q")]
    for data in (b"", bytes(range(256)) + b"\r\n"):
        for name in names:
            executor.upload(data, name)
            assert executor.download(name) == data
        seen = executor(f"final_answer([open(name, 'rb').read() for name in {list(map(str, names))}])").output
        assert seen == [data] * len(names)
    for name in names:
        assert Path(name).name in executor.list_files(Path(name).parent)


def test_a_source_is_bytes_a_path_or_a_binary_file(executor, tmp_path):
    (tmp_path / "host").write_bytes(b"data")
    for source in (tmp_path / "host", io.BytesIO(b"data"), bytearray(b"data")):
        executor.upload(b"old", "sources/f")
        executor.upload(source, "sources/f")
        assert executor.download("sources/f") == b"data"
    assert executor.list_files("sources") == ["f"]
    for source in ("host", io.StringIO("text"), None):
        with pytest.raises(TypeError, match=r"Path\(name\) for a file"):
            executor.upload(source, "f")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="not a regular file"):
        executor.upload(tmp_path / "fifo", "f")


def test_paths_stay_relative_to_where_the_code_started(executor):
    executor("import os; start = os.getcwd(); os.chdir('/')")
    executor.upload(b"VALUE = 7", "uploaded_module.py")
    assert executor("os.chdir(start); import uploaded_module; uploaded_module.VALUE").output == "7"


def test_the_absolute_path_that_the_code_gives_works_inside_the_working_folder(executor):
    path = executor("import os; open('made', 'w').write('data'); final_answer(os.path.abspath('made'))").output
    assert executor.download(path) == b"data" and "made" in executor.list_files(Path(path).parent)
    executor.upload(b"new", path)
    assert executor.download("made") == b"new"
    with pytest.raises(ValueError, match="outside the working folder"):
        executor.list_files(Path(path).parents[1])


def test_a_listed_name_that_is_not_utf_8_can_be_used(executor):
    executor(r"import os; os.makedirs(b'latin/\xe9'); open(b'latin/\xe9/caf\xe9', 'w').write('data')")
    (folder,) = executor.list_files("latin")
    (name,) = executor.list_files(f"latin/{folder}")
    assert name == r"caf\udce9"
    assert executor.download(f"latin/{folder}/{name}") == executor.download("latin/\udce9/caf\udce9") == b"data"


def test_an_upload_keeps_the_permissions_of_the_file_that_it_replaces(executor, tmp_path):
    executor("import os\nfor name, mode in [('run', 0o755), ('key', 0o600)]: open(name, 'w'); os.chmod(name, mode)")
    (tmp_path / "script").touch(0o755)
    for source, name in [(b"new", "run"), (b"new", "key"), (tmp_path / "script", "script")]:
        executor.upload(source, name)
    modes = executor("final_answer([os.stat(name).st_mode & 0o777 for name in ('run', 'key', 'script')])").output
    assert modes[:2] == [0o755, 0o600] and modes[2] & 0o100


def test_refusals_leave_the_executor_ready(executor):
    executor("import os; os.makedirs('folder', exist_ok=True); os.mkfifo('fifo'); os.symlink('loop', 'loop')")
    for call in (executor.download, executor.list_files):
        with pytest.raises(FileNotFoundError, match="missing/file"):
            call("missing/file")
    for path in ("fifo", "folder", ".", "loop", "/etc/passwd", "../x", "a\0b", "n" * 5000):
        with pytest.raises(ValueError):
            executor.download(path)
    for path in ("folder", "", "new/", "fifo/x", "/tmp/x", "a/../../x"):
        with pytest.raises(ValueError):
            executor.upload(b"x", path)
    assert not [name for name in executor.list_files() if name.startswith(".transfer")]
    assert executor.lifecycle is Lifecycle.READY


def test_a_link_never_reaches_a_host_file(unisolated, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("host")
    with BriqExecutor(backend=unisolated()) as executor:
        executor(f"import os; os.symlink({str(secret)!r}, 'file'); os.symlink({str(tmp_path)!r}, 'folder')")
        executor("open('real', 'w').write('inside'); os.symlink('real', 'inner')")
        assert executor.download("inner") == b"inside"
        for attempt in (
            lambda: executor.download("file"),
            lambda: executor.download("folder/secret"),
            lambda: executor.list_files("folder"),
            lambda: executor.upload(b"changed", "folder/secret"),
        ):
            with pytest.raises(ValueError, match="symbolic link"):
                attempt()
        executor.upload(b"changed", "file")  # replaces the link
    assert secret.read_text() == "host" and os.listdir(tmp_path) == ["secret"]


@pytest.mark.parametrize("make_backend", ["briq"], indirect=True)
def test_a_transfer_has_an_exact_limit_and_a_listing_has_its_own(backend):
    with BriqExecutor(backend=backend, limits=Limits(transfer_bytes=1000, value_bytes=100)) as executor:
        assert executor.list_files() == []
        executor.upload(bytes(1000), "f")
        assert executor.download("f") == bytes(1000)
        for source in (bytes(1001), io.BytesIO(bytes(1001))):
            with pytest.raises(ValueError, match=r"1,001 bytes.*1,000 \(transfer_bytes\)"):
                executor.upload(source, "f")
        executor("import os; os.truncate('f', 10**12)")
        with pytest.raises(ValueError, match="transfer_bytes"):
            executor.download("f")
        executor.upload(b"", "folder/" + "n" * 200)
        with pytest.raises(ValueError, match="value_bytes"):
            executor.list_files("folder")
        assert executor.list_files() == ["f", "folder"]


def test_100_mib_cross_also_where_briq_allows_1_mb_a_file(backend, cloud):
    cloud.max_file_bytes = 10**6
    cloud.inject("write_file", rate_limited, skip=50)
    data = random.randbytes(100 * 2**20)
    with BriqExecutor(backend=backend) as executor:
        executor.upload(data, "large")
        is_same = executor.download("large") == data
        assert is_same
        executor("pass")
        assert not [path for machine in cloud.machines.values() for path in machine.root.glob("root/*/spool/*")]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancelled_or_late_upload_leaves_the_old_file(cloud):
    async with AsyncBriqExecutor(client=cloud.client(), limits=Limits(transfer_timeout=2)) as executor:
        await executor.upload(b"old", "f")
        cloud.inject("write_file", part := Held())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(executor.upload, bytes(10**6), "f")
            await until(part.arrived.is_set)
            tasks.cancel_scope.cancel()
        cloud.inject("exec", whole := Held())
        with pytest.raises(ExecutionTimeout, match="transfer_timeout"):
            await executor.upload(b"late", "f")
        assert await executor.list_files() == ["f"]
        for held in (part, whole):
            held.released.set()
            await until(held.applied.is_set)
        assert await executor.download("f") == b"old"


def test_a_source_that_does_not_end_is_given_up(memory_cloud):
    reader, writer = os.pipe()
    limits = Limits(transfer_timeout=0.2)
    with BriqExecutor(client=memory_cloud.client(), limits=limits) as executor, open(reader, "rb", 0) as source:
        with open(writer, "wb"):
            os.set_blocking(reader, False)
            with pytest.raises(ValueError, match="non-blocking"):
                executor.upload(source, "f")
            os.set_blocking(reader, True)
            with pytest.raises(ExecutionTimeout, match="source could not be read"):
                executor.upload(source, "f")
        assert executor.lifecycle is Lifecycle.READY and not memory_cloud.machine.files


def test_a_path_must_be_text(executor):
    with pytest.raises(TypeError, match="str or a Path, not bytes"):
        executor.download(b"file")
