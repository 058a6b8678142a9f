"""memory_mb and total_memory_mb."""

import shutil
import textwrap

import pytest

from smolagents_briq import BriqExecutor, CodeError, KernelDied, LocalBackend, SetupError
from support.fake_briq import COVERAGE
from support.helpers import local_backend, require_isolation


@pytest.fixture(scope="module", params=["bubblewrap", "landlock", "none"])
def jail(request):
    require_isolation(request.param)
    env = COVERAGE if request.param == "none" else {}
    backend = LocalBackend(isolation=request.param, env=env, memory_mb=400, total_memory_mb=512)
    with BriqExecutor(backend=backend, recover=True) as executor:
        yield executor


def test_an_allocation_that_is_too_large_is_a_memory_error_and_keeps_the_variables(jail):
    with pytest.raises(CodeError, match="MemoryError"):
        jail("blocks = []\nfor _ in range(10): blocks.append(bytearray(50 * 2**20))")
    assert jail("count = len(blocks); del blocks; count >= 5").output == "True"
    with pytest.raises(CodeError, match="not allowed to raise"):
        jail("import resource; resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))")


def test_reserved_addresses_and_mapped_files_are_not_counted(jail):
    code = """
        import mmap, tempfile
        with mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE, prot=0) as reserved, tempfile.TemporaryFile() as file:
            file.truncate(2**31)
            print(len(reserved), mmap.mmap(file.fileno(), 0)[-1])
    """
    assert jail(textwrap.dedent(code)).logs == f"{2**31} 0\n"


def test_a_small_table_leaves_room_for_a_large_array_and_for_java():
    with BriqExecutor(backend=local_backend()) as executor:
        executor("import numpy, pandas, pyarrow, subprocess; table = pandas.DataFrame({'a': ['x', 'y']})")
        assert executor("numpy.empty(1400 * 2**20, 'u1').nbytes >> 20").output == "1400"
        if shutil.which("java", path="/usr/bin"):
            assert executor("subprocess.run(['java', '-Xms64m', '-version']).returncode").output == "0"


@pytest.mark.parametrize("memory", ["b'x' * size", "mmap.mmap(-1, size)"], ids=["private", "shared"])
def test_the_sum_over_all_processes_is_bounded(jail, memory):
    code = f"""
        import mmap, os, time
        size = 300 * 2**20
        for _ in range(4):
            if not os.fork():
                memory = {memory}
                memory[::4096]
                time.sleep(60)
                os._exit(0)
        os.wait()
    """
    with pytest.raises(KernelDied, match=r"over the limit of 512 \(total_memory_mb\)"):
        jail(textwrap.dedent(code))
    assert jail("1 + 1").output == "2"


def test_a_shared_mapping_counts_towards_the_limit_of_its_process(jail):
    with pytest.raises(KernelDied, match=r"over the limit of 400 \(memory_mb\)"):
        jail("import mmap, time; memory = mmap.mmap(-1, 420 * 2**20); memory[::4096]; time.sleep(60)")


def test_memory_that_forks_share_is_counted_once(jail):
    code = """
        import os, subprocess, time
        memory = b'x' * (280 * 2**20)
        for _ in range(3):
            if not os.fork():
                time.sleep(0.5)
                os._exit(0)
        for _ in range(50): subprocess.run('true')
        print([os.wait()[1] for _ in range(3)]); del memory
    """
    assert jail(textwrap.dedent(code)).logs == "[0, 0, 0]\n"


@pytest.mark.parametrize(("option", "size"), [("memory_mb", 1), ("memory_mb", 30), ("total_memory_mb", 10)])
def test_a_limit_too_small_for_the_kernel_is_named(option, size):
    with pytest.raises(SetupError, match=rf"\b{option}"):
        BriqExecutor(backend=local_backend(**{option: size}))


def test_an_abort_names_the_limit_that_may_have_caused_it(jail):
    with pytest.raises(KernelDied, match=r"SIGABRT.*400 MiB \(memory_mb\)"):
        jail("import os; os.abort()")
