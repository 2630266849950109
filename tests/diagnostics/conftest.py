import onnx
import pytest

from tensorkiln.cli import main
from tensorkiln.diagnostics.machine.roofline import Roofline
from tensorkiln.diagnostics.profiling import profiler

LIMITS = Roofline(100e9, ((1 << 16, 200e9), (1 << 20, 100e9), (1 << 28, 10e9)))


@pytest.fixture(autouse=True)
def _own_cache_and_known_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(profiler, "roofline", lambda *_: LIMITS)


@pytest.fixture
def command(capsys, tmp_path):
    """Runs `kiln`, and gives its exit status, its output and its notes. A model among the arguments is saved first."""

    def run(*arguments):
        def text(argument):
            if isinstance(argument, onnx.ModelProto):
                onnx.save(argument, argument := tmp_path / "a model.onnx")
            return str(argument)

        with pytest.raises(SystemExit) as ending:
            main(list(map(text, arguments)))
        return ending.value.code, *capsys.readouterr()

    return run
