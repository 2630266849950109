"""Whole networks from TFLite files agree with LiteRT, and reach the kernels that ONNX's do."""

from collections import Counter

import pytest

import tensorkiln as kiln
from benchmarks.tflite_models import CASES, by_position

pytestmark = pytest.mark.large

FLOAT = ("mobilenet-v2-fp16", "efficientnet-b0-fp32", "transformer-fp32", "recurrent-fp32", "face-detection")
QUANTIZED = ("mobilenet-v2-int8", "mobilenet-v2-dynamic", "efficientnet-b0-int8", "transformer-dynamic")
ON_OPENCL = ("mobilenet-v2-fp16", "mobilenet-v2-int8", "transformer-fp32", "recurrent-fp32")


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "cpu") for name in (*FLOAT, *QUANTIZED)), *((name, "opencl") for name in ON_OPENCL)]
)
def test_a_file_agrees_with_litert(name, device):
    case = CASES[name]
    model = kiln.compile(case.path(), device=device)
    for batch in (2, 3) if case.original else (1, 2):
        x = case.input(model, batch)
        standard, outputs = case.standard(x), by_position(model.run({model.inputs[0].name: x}).values())
        assert standard.objection(standard.error(outputs)) is None


def kinds_of(path, case):
    model = kiln.compile(path)
    return Counter(each.kind for each in model.profile({model.inputs[0].name: case.input(model, 1)}).dispatches)


def test_a_transformer_reaches_the_tuned_kernels():
    case = CASES["transformer-fp32"]
    kinds = kinds_of(case.path(), case)
    assert (kinds["attention"], kinds["norm"], kinds["matmul"]) == (6, 13, 24)


def test_every_layer_of_an_int8_mobilenet_is_an_integer_kernel():
    case = CASES["mobilenet-v2-int8"]
    assert sum(count for kind, count in kinds_of(case.path(), case).items() if kind.startswith("int8")) == 53
