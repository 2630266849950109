import warnings

import pytest


@pytest.fixture(autouse=True)
def no_silent_fallback():
    """A test that falls back to the CPU by accident would test nothing."""
    from tensorkiln.torch import FallbackWarning
    from tensorkiln.torch.eager import fallback

    fallback._warned_of.clear()
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield


@pytest.fixture(autouse=True)
def registered():
    """Beside CUDA, only the first `to("ocl")` would add the device, with a warning."""
    from tensorkiln.torch.eager import registration

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        registration.register()


@pytest.fixture
def programs(monkeypatch):
    """One entry for each eager program that is compiled, or taken from the cache."""
    from tensorkiln.torch.eager.programs import Program

    made, original = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, source: original(self, source) or made.append(self))
    return made
