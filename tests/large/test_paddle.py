"""Paddle's models in both formats agree with Paddle."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import cli

pytestmark = pytest.mark.large

#: Paddle 3 can write only some layers in the old format.
NAMES = {
    "new": ("small", "encoder", "recognizer", "branching", "attributes", "mobilenet", "resnet", "unconvertible"),
    "old": ("small", "mobilenet"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("paddle"), Path(__file__).parents[1] / "frontends/paddle/models.py"
    for format, names in NAMES.items():
        (folder / format).mkdir()
        flags = {"FLAGS_enable_pir_api": str(int(format == "new"))}
        subprocess.run([sys.executable, script, folder / format, *names], env=os.environ | flags, check=True)
    return folder


def assert_agrees(model, folder):
    for number in range(2):
        x, *expected = np.load(f"{folder}-{number}.npz").values()
        for ours, theirs in zip(model.run({model.inputs[0].name: x}).values(), expected, strict=True):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "name", [f"{format}/{name}" for format in NAMES for name in NAMES[format] if name != "unconvertible"]
)
def test_a_folder_agrees_with_paddle(saved, name):
    assert_agrees(kiln.compile(saved / name), saved / name)


@pytest.mark.parametrize(
    "file", ["new/encoder/inference.json", "new/resnet/inference.json", "old/small/inference.pdmodel"]
)
def test_a_file_agrees_on_opencl(saved, file):
    assert_agrees(kiln.compile(saved / file, device="opencl"), (saved / file).parent)


@pytest.mark.parametrize(
    ("format", "layer", "output"),
    [
        ("new", "/Sequential/BatchNorm2D/batch_norm_0", "fetch_name_0"),
        ("old", "batch_norm_0.tmp_2", "softmax_0.tmp_0"),
    ],
)
def test_names_are_paddles_own(saved, format, layer, output):
    model = kiln.compile(saved / format / "small")
    assert (model.inputs[0].name, model.inputs[0].shape) == ("image", ("image[0]", 3, "image[2]", "image[3]"))
    assert model.outputs[0].name == output
    assert layer in model.profile({"image": np.ones((1, 3, 8, 8), np.float32)}).dispatches[0].origins


def test_a_transformer_reaches_the_tuned_kernels(saved):
    dispatches = kiln.compile(saved / "new/encoder").profile({"tokens": np.ones((1, 9), np.int64)}).dispatches
    assert [each.kind for each in dispatches if each.kind != "matmul"] == [
        "elementwise",
        *["attention", "norm", "norm"] * 2,
    ]


def test_a_cached_model_starts_without_paddle_and_follows_its_weights(saved, tmp_path, monkeypatch, capsys):
    folder, x = shutil.copytree(saved / "new/small", tmp_path / "model"), np.ones((1, 3, 8, 8), np.float32)
    before = kiln.compile(folder)(x)[0]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "paddle2onnx", None)
        with pytest.raises(SystemExit, match="0"):
            cli.main(["run", str(folder), "--input", "image=1x3x8x8"])
        assert "fetch_name_1" in capsys.readouterr().out
        (weights := folder / "inference.pdiparams").write_bytes(weights.read_bytes()[:-4] + np.float32(9).tobytes())
        with pytest.raises(kiln.UnsupportedError, match=r"tensorkiln\[paddle\]"):
            kiln.compile(folder)
    assert not np.array_equal(kiln.compile(folder)(x)[0], before)
    assert "paddle" not in sys.modules


def test_an_operator_that_makes_the_converter_abort_is_named(saved):
    with pytest.raises(kiln.UnsupportedError, match=r"cannot convert: matrix_power \(at 'matrix_power_0'\)\.$"):
        kiln.compile(saved / "new/unconvertible")


@pytest.mark.parametrize("damage", ["cut off", "no weights", "other weights"])
def test_a_damaged_old_model(saved, tmp_path, damage):
    folder = shutil.copytree(saved / "old/small", tmp_path / "model")
    if damage == "cut off":
        (program := folder / "inference.pdmodel").write_bytes(program.read_bytes()[:-900])
    elif damage == "no weights":
        (folder / "inference.pdiparams").unlink()
    else:
        shutil.copy(saved / "old/mobilenet/inference.pdiparams", folder)
    with pytest.raises(kiln.ModelError, match="may be damaged" if damage == "cut off" else "weights"):
        kiln.compile(folder)
