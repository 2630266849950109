"""`kiln quantize`."""

import json

import numpy as np
import onnx
import pytest

from tests.quantization.float_models import TARGET, dense, quantize, samples

pytestmark = pytest.mark.usefixtures("cache_folder")

ROWS = samples(40, 64, count=1)[0]["x"]


@pytest.fixture
def run(command, tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")

    def run(data, *options, output="int8.onnx", status=0):
        paths = (tmp_path / "dense.onnx", "--calibration", tmp_path / data, "-o", tmp_path / output)
        return command("quantize", *paths, "--target", TARGET, *options, status=status)

    return run


def test_samples_may_be_files_or_a_stack_or_a_batch(run, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "._00.npz").write_bytes(b"what macOS leaves on a memory stick")
    for number, row in enumerate(ROWS):
        np.savez(tmp_path / "folder" / f"{number:02}.npz", x=row[None])
    np.savez(tmp_path / "stack.npz", x=ROWS[:, None])
    np.save(tmp_path / "batch.npy", ROWS)
    expected = quantize(dense(), ({"x": row[None]} for row in ROWS))
    for data in ("folder", "stack.npz", "batch.npy"):
        report = json.loads(run(data, "--json").out)
        assert onnx.load(report["saved"]) == expected.model
        assert report["errors"] == pytest.approx(expected.errors)
        assert [layer["precision"] for layer in report["layers"]] == ["int8", "int8"]


def test_an_impossible_budget_is_a_table_and_no_file(run, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    printed = run("rows.npy", "--max-error", "1e-6", status=1)
    assert printed.out.splitlines()[0].split() == ["layer", "operator", "error", "harm", "fate"]
    assert printed.out.count("float: it is among the most sensitive") == 2
    assert "the budget cannot be met" in printed.err
    assert not (tmp_path / "int8.onnx").exists()


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("missing.npz", "int8.onnx", "does not exist"),
        ("empty", "int8.onnx", "the calibration data is empty"),
        ("none.npy", "int8.onnx", "the calibration data is empty"),
        ("nan.npy", "int8.onnx", "input 'x' holds a NaN"),
        ("other.npz", "int8.onnx", "no input 'z'"),
        ("nan.npy", "missing/int8.onnx", "does not exist"),
        ("nan.npy", "dense.onnx", "which is read"),
    ],
)
def test_bad_data_gets_one_message(run, tmp_path, data, output, message):
    (tmp_path / "empty").mkdir()
    np.save(tmp_path / "none.npy", ROWS[:0])
    np.save(tmp_path / "nan.npy", ROWS * np.nan)
    np.savez(tmp_path / "other.npz", z=ROWS)
    assert message in run(data, output=output, status=2).err
