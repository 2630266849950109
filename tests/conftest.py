import gc
import os

# Every model that a test runs gets poisoned memory, and guard bytes around its buffers.
os.environ.setdefault("TENSORKILN_DEBUG", "1")


def pytest_collection_finish():
    # Each compilation ends with a collection of garbage, which would otherwise walk all the tests every time.
    gc.freeze()
