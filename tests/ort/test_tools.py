"""After `install()`, the real package's tools work on Tensorkiln's sessions, and optimum's needs are met without it."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import tensorkiln.ort
from tensorkiln.ort.transformers.io_binding_helper import TypeHelper
from tensorkiln.runtime.process import openmp
from tests.frontends.onnx.spelling import normal, parse, peer


def run(folder, program):
    (folder / "program.py").write_text(program)
    command = [sys.executable, "-m", "tensorkiln.ort", "program.py"]
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_the_quantisers_calibrate_on_tensorkiln(tmp_path):
    model = parse("(float[N, 32] x) => (float[N, 8] y) { h = MatMul(x, w)  y = Relu(h) }", w=normal(32, 8))
    onnx.save(model, tmp_path / "float.onnx")
    np.save(tmp_path / "x.npy", x := normal(20, 32))
    run(
        tmp_path,
        """
import sys, numpy as np, onnxruntime, tensorkiln.ort
from onnxruntime import datasets, quantization

class Reader(quantization.CalibrationDataReader):
    pending = iter([{"x": np.load("x.npy")}])
    def get_next(self):
        return next(self.pending, None)

quantization.quantize_static("float.onnx", "static.onnx", Reader())
assert quantization.calibrate.onnxruntime is onnxruntime is tensorkiln.ort
assert not [name for name in sys.modules if name.startswith("_onnxruntime")]

from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
tool = MatMulNBitsQuantizer("float.onnx", block_size=16)
tool.process()
tool.model.save_model_to_file("blocks.onnx")
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
assert issubclass(Fail, tensorkiln.Error)

import onnxruntime.backend
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
assert onnxruntime.backend.run(datasets.get_example("sigmoid.onnx"), np.zeros((3, 4, 5), "f4"))[0].mean() == 0.5
""",
    )
    (expected,) = peer(model, {"x": x})
    for name, operator, tolerance in (("static", "QuantizeLinear", 0.03), ("blocks", "MatMulNBits", 0.15)):
        quantized = onnx.load(tmp_path / f"{name}.onnx")
        assert operator in [node.op_type for node in quantized.graph.node]
        assert np.linalg.norm(peer(quantized, {"x": x})[0] - expected) < tolerance * np.linalg.norm(expected)


def test_without_the_real_package_only_the_names_of_types_are_there(tmp_path):
    # A plain module in front of the real package has no folders to find tools in.
    (tmp_path / "onnxruntime.py").touch()
    run(
        tmp_path,
        """
import importlib.util, numpy as np, onnxruntime
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is np.int64
assert not importlib.util.find_spec("onnxruntime.quantization") and not hasattr(onnxruntime, "quantization")
assert not hasattr(onnxruntime.capi._pybind_state, "quantize_matmul_4bits")
""",
    )


@pytest.mark.parametrize(
    ("name", "in_numpy", "in_torch"),
    [("float", np.float32, torch.float32), ("float16", np.float16, torch.float16), ("bool", np.bool_, torch.bool)],
)
def test_the_names_of_types(name, in_numpy, in_torch):
    assert TypeHelper.ort_type_to_numpy_type(f"tensor({name})") is in_numpy
    assert TypeHelper.ort_type_to_torch_type(f"tensor({name})") is in_torch
    with pytest.raises(ValueError, match="does not name a tensor"):
        TypeHelper.ort_type_to_numpy_type(name)


@pytest.mark.parametrize(("threads", "pauses"), [(1, 0), (2, 2)])
def test_pytorchs_threads_are_paused_before_runs_that_are_known_to_be_long(monkeypatch, threads, pauses):
    calls, options = [], tensorkiln.ort.SessionOptions()
    monkeypatch.setattr(openmp, "pause_function", lambda: calls.append)
    monkeypatch.setattr(openmp, "_MIN_SECONDS_PER_THREAD", 0)
    options.intra_op_num_threads = threads
    session = tensorkiln.ort.InferenceSession(parse("(float[2] x) => (y) { y = Neg(x) }").SerializeToString(), options)
    for _ in range(3):
        session.run(None, {"x": normal(2)})
    assert len(calls) == pauses
