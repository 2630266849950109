import numpy as np
import pytest
from onnx import helper

import tensorkiln as kiln
from tensorkiln import onnx_backend
from tests.frontends.onnx.spelling import floats, parse

MODEL = parse("(float[n] a, float[n] b) => (total, gap) { total = Add(a, b)  gap = Sub(a, b) }")
A, B = floats([3, 4]), floats([1, 1])


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_outputs_by_place_and_by_name(inputs):
    outputs = onnx_backend.run_model(MODEL, inputs, cache=False)
    np.testing.assert_array_equal([outputs[0], outputs["gap"]], [[4, 5], [2, 3]])


def test_one_node():
    node = helper.make_node("Clip", ["x", "", "highest"], ["y"])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [A, floats(3.5)], cache=False), [[3, 3.5]])


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(kiln.DeviceError, match="'CUDA'"):
        onnx_backend.prepare(MODEL, "CUDA")


def test_too_few_inputs():
    with pytest.raises(kiln.InputError, match="takes 2 inputs"):
        onnx_backend.run_model(MODEL, A, cache=False)
