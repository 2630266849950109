import gc
import os
import tempfile

import pytest

# Every model that a test runs gets poisoned memory, and guard bytes around its buffers.
os.environ.setdefault("TENSORKILN_DEBUG", "1")


@pytest.fixture(autouse=True, scope="session")
def scratch_cache():
    """The tests neither fill the user's compile cache nor take anything from it."""
    with tempfile.TemporaryDirectory(prefix="tensorkiln-tests-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE_DIR", folder)
        yield


def pytest_collection_finish():
    # Each compilation ends with a collection of garbage, which would otherwise walk all the tests every time.
    gc.freeze()
