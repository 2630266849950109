import os

# Every model that a test runs gets poisoned memory, and guard bytes around its buffers.
os.environ.setdefault("TENSORKILN_DEBUG", "1")
