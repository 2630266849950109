import pytest


@pytest.fixture(params=["plain", "guarded"])
def either_mode(request, monkeypatch):
    """The suite runs guarded, and users do not. The two take different paths through the runner."""
    monkeypatch.setenv("TENSORKILN_DEBUG", str(int(request.param == "guarded")))


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
