import pytest

from support.helpers import require_isolation


@pytest.fixture(params=["bubblewrap", "landlock"])
def isolation(request):
    require_isolation(request.param)
    return request.param
