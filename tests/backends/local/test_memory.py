"""memory_mb and total_memory_mb."""

import pytest

from smolagents_briq import BriqExecutor, CodeError
from support.helpers import local_backend


@pytest.fixture(scope="module")
def jail():
    with BriqExecutor(backend=local_backend(memory_mb=400), recover=True) as executor:
        yield executor


def test_memory_is_bounded(jail):
    with pytest.raises(CodeError, match="MemoryError"):
        jail("blocks = []\nfor _ in range(10): blocks.append(bytearray(50 * 2**20))")
    jail("del blocks")
    with pytest.raises(CodeError, match="not allowed to raise"):
        jail("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
