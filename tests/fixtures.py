"""Fixtures that any test may ask for."""

import onnx
import pytest

from tensorkiln import pipeline
from tensorkiln.cli import main
from tests.artifacts import models
from tests.library.networks import TARGETS


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dense(tmp_path):
    """The file of `models.dense`."""
    onnx.save(models.dense(), tmp_path / "dense é.onnx")
    return tmp_path / "dense é.onnx"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one for each time that the compiler runs."""
    calls, build = [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *arguments: calls.append(None) or build(*arguments))
    return calls


@pytest.fixture
def command(capsys):
    """Runs `kiln`, checks its exit status, and gives what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return printed

    return run


@pytest.fixture(params=["plain", "guarded"])
def either_mode(request, monkeypatch):
    """The suite runs guarded, and users do not. The two take different paths through the runner."""
    monkeypatch.setenv("TENSORKILN_DEBUG", str(int(request.param == "guarded")))


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    """Each CPU target that this machine can run."""
    return request.param


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", "0")
