"""Where the standard and ONNX Runtime disagree, a file gets the shape that it declares."""

import numpy as np
import pytest

import tensorkiln.ort
from tests.frontends.onnx.spelling import assert_agrees, build, normal, one_node, parse, peer

X = normal(1, 1, 6)
#: The nodes, and the shapes by the standard and by ONNX Runtime.
DISPUTES = {
    "squeeze": ("t = Squeeze(x, nothing)", (1, 1, 6), (6,)),
    "pool": (
        't = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1, auto_pad = "VALID">(x)',
        (1, 1, 2),
        (1, 1, 3),
    ),
}


def model_of(node, declared=None, tail="y = Neg(t)", **weights):
    model = parse(
        f"(float[1, 1, 6] x) => (float{list(declared or [])} y) {{ {node}  {tail} }}", nothing=np.int64([]), **weights
    )
    if declared is None:
        model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def compiled_and_dropped_in(model):
    return build(model)(X), tensorkiln.ort.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


@pytest.mark.parametrize("name", DISPUTES)
def test_with_no_declaration_the_drop_in_follows_onnx_runtime(name):
    node, standard, theirs = DISPUTES[name]
    compiled, dropped_in = compiled_and_dropped_in(model_of(node))
    assert (compiled.shape, dropped_in.shape) == (standard, theirs)
    np.testing.assert_array_equal(dropped_in, peer(model_of(node), {"x": X})[0], strict=True)


@pytest.mark.parametrize("name", DISPUTES)
def test_a_declaration_further_on_decides(name):
    node, *shapes = DISPUTES[name]
    for shape in shapes:
        assert [y.shape for y in compiled_and_dropped_in(model_of(node, shape))] == [shape] * 2


def test_the_only_reading_that_fits_is_taken():
    node, *shapes = DISPUTES["pool"]
    for shape in shapes:
        model = model_of(node, tail="y = Add(t, w)", w=normal(shape[-1]))
        assert [y.shape for y in compiled_and_dropped_in(model)] == [shape] * 2


def test_squeeze_may_name_an_axis_twice():
    assert_agrees(*one_node("Squeeze", [normal(1, 2, 1)], opset=11, axes=[2, 0, 2]))
