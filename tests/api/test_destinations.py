"""No command or method writes over a file that it reads, by whatever name."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import ort
from tests.artifacts import models
from tests.artifacts.models import sawtooth

pytestmark = pytest.mark.usefixtures("cache_folder")

SAMPLES = [{"x": sawtooth(64, 256, period=17 + number)} for number in range(4)]
READ = ("net.onnx", "net.data", "in.npz")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Its model makes NaNs, so that `trace` has something to dump."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    text = "(float[64, 256] x) => (float[64, 256] y) { h = MatMul(x, w) y = Log(h) }"
    onnx.save(models.parse(text, w=sawtooth(256, 256)), "net.onnx", save_as_external_data=True, location="net.data")
    np.savez("in.npz", **SAMPLES[0])


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def alias(target, name):
    """A symbolic link where anyone may make one, and a hard link elsewhere."""
    Path(name).parent.mkdir(exist_ok=True)
    (os.link if sys.platform == "win32" else os.symlink)(Path(target).absolute(), name)


@pytest.mark.parametrize(
    ("line", "written", "targets"),
    [
        ("run net.onnx --inputs in.npz -o out.npz", "out.npz", READ),
        ("profile net.onnx --inputs in.npz --seconds 0 --html out", "out", READ),
        ("profile net.onnx --seconds 0 --chrome first --folded out", "out", READ[:2]),
        ("compile net.onnx -o out", "out", READ[:2]),
        ("compile net.onnx --c-library lib", "lib/model.h", READ[:2]),
        ("trace net.onnx --inputs in.npz --dump lib", "lib/inputs.npz", READ),
        ("quantize net.onnx --calibration in.npz -o out", "out", READ),
    ],
)
def test_commands(command, line, written, targets):
    for target in targets:
        alias(target, written)
        before = contents()
        assert f"{target}', which is read" in command(*line.split(), status=2).err
        assert contents() == before
        Path(written).unlink()


def test_an_input_or_a_saved_profile(command):
    np.save("x.npy", SAMPLES[0]["x"])
    Path("old.json").write_text(json.dumps({"seconds": 1, "dispatches": []}))
    before = contents()
    command("run", "net.onnx", "-i", "x=x.npy", "-o", "../work/x.npy", status=2)
    command("profile", "net.onnx", "--seconds", 0, "--against", "old.json", "--chrome", "old.json", status=2)
    command("profile", "net.onnx", "--seconds", 0, "--html", "same", "--chrome", "same", status=2)
    assert contents() == before


@pytest.mark.filterwarnings("ignore:.*int8")
@pytest.mark.parametrize("target", READ[:2])
def test_methods(target):
    os.link(target, "hard link")
    before = contents()
    cold, warm = kiln.compile("net.onnx"), kiln.compile("net.onnx")
    options = ort.SessionOptions()

    def save_optimized(name):
        options.optimized_model_filepath = name
        ort.InferenceSession("net.onnx", options)

    for save in (cold.save, warm.save, save_optimized):
        for name in (target, "hard link"):
            with pytest.raises(Exception, match="which is read"):
                save(name)
    assert contents() == before


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model():
    onnx.save(models.dense(), "float.onnx", save_as_external_data=True, location="float.data", size_threshold=0)
    result, before = kiln.quantize("float.onnx", [{"x": sawtooth(3, 8)}] * 4), contents()
    for name in ("float.onnx", "float.data"):
        with pytest.raises(kiln.InputError, match="which is read"):
            result.save(name)
    assert contents() == before


@pytest.mark.parametrize("name", ["model.onnx", "inputs.npz", "tensors.npz"])
def test_a_dump_replaces_only_what_a_dump_wrote(command, name):
    line = ["trace", "net.onnx", "--inputs", "in.npz", "--keep", "h", "--dump", "dump"]
    for _ in range(2):
        command(*line, status=1)
    Path("dump", name).write_text("the user's own")
    before = contents()
    assert name in command(*line, status=2).err
    assert contents() == before
