from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def warning_afresh():
    """A fallback warns once in a process, and would then pass unseen."""
    from tensorkiln.torch import compiler

    compiler._warned_of.clear()


@pytest.fixture
def builds(monkeypatch):
    """One entry for each program that is compiled, or taken from the cache."""
    from tensorkiln.torch.options import BackendOptions

    made, original = [], BackendOptions.compile
    monkeypatch.setattr(BackendOptions, "compile", lambda *arguments: made.append(original(*arguments)) or made[-1])
    return made
