import pytest

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer


@pytest.fixture(scope="session")
def server():
    """SmolLM2 with its real weights."""
    with LiveServer(SMOL, "--max-context", 4096, "--cache-device", "512MiB", "--no-preheat") as live:
        yield live
        assert "Traceback" not in live.log


@pytest.fixture
def salt(request):
    """A part of the cache that no other test has touched."""
    return request.node.nodeid[-200:]
