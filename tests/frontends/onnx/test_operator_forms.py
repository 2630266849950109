"""Forms of the standard operators that ONNX's own cases leave out."""

import numpy as np
import pytest

from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, one_node, parse

X = normal(2, 4, 3, 5)
CHANNELS = [*normal(3, 4), np.abs(normal(4))]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("Softmax", 11, [X], {}),
        ("LogSoftmax", 7, [X], {"axis": 2}),
        ("Clip", 7, [X], {"min": -0.5}),
        ("Slice", 9, [X], {"starts": [1, -4], "ends": [9, -1], "axes": [1, 3]}),
        ("Pad", 7, [X], {"pads": [0, 0, 1, -1, 0, 0, 0, 2], "value": 1.5}),
        ("Split", 11, [X], {"split": [1, 3], "axis": 1, "outputs": 2}),
        ("Squeeze", 11, [X[:1, :, :1]], {}),
        ("Squeeze", 11, [X[:1, :, :1]], {"axes": [-2]}),
        ("Unsqueeze", 11, [X], {"axes": [-1, 0]}),
        ("ReduceSum", 11, [X], {"axes": [1, -1], "keepdims": 0}),
        ("ReduceMean", 13, [np.array([[1, 2], [-7, 2]], np.int32)], {"axes": [1]}),
        ("BatchNormalization", 9, [X, *CHANNELS], {}),
        ("BatchNormalization", 7, [X, *normal(3, 4, 3, 5), np.abs(X[0])], {"spatial": 0}),
        ("LRN", 13, [X], {"size": 3, "alpha": 0.5}),
        ("GlobalLpPool", 7, [X], {"p": 3}),
        ("Gemm", 7, [normal(3, 2), normal(4, 3), normal(4)], {"transA": 1, "transB": 1, "beta": 0.5}),
        ("OneHot", 11, [floats([0, 2, -1, 5]), floats([3]), floats([-1, 1])], {"axis": 0}),
        ("Pow", 15, [floats([-2, 3]), np.array([3, -2])], {}),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_agrees_with_onnx_runtime(op_type, opset, inputs, attributes):
    assert_agrees(*one_node(op_type, inputs, opset=opset, **attributes))


def test_broadcasting_before_opset_7():
    model, feeds = one_node("Add", [X, CHANNELS[0]], opset=6, broadcast=1, axis=1)
    np.testing.assert_array_equal(build(model)(**feeds), X + CHANNELS[0][:, None, None])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iji,j->ij", [(3, 2, 3), (2,)]),
        ("iii", [(3, 3, 3)]),
        ("ab,cd->da", [(2, 3), (4, 5)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("bA", [(2, 3)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    model, feeds = one_node("Einsum", operands, dynamic=[0], equation=equation)
    np.testing.assert_allclose(build(model)(**feeds), np.einsum(equation, *operands), atol=1e-5, strict=True)


def test_operators_that_have_left_the_standard():
    graph = """(float[1, 2, h, w] x) => (a, b, c, d, e, f, g, h) {
        a = ImageScaler<scale = 2.0, bias = [1.0, 2.0]>(x)
        b = Affine<alpha = 2.0, beta = 1.0>(x)
        c = Crop<border = [1, 0, 1, 2]>(x)
        d = Crop<border = [0, 1, 0, 0], scale = [2, 3]>(x)
        e = ScaledTanh<alpha = 2.0, beta = 0.5>(x)
        f = ParametricSoftplus<alpha = 2.0, beta = 3.0>(x)
        g = DynamicSlice(x, starts, ends)
        h = Scale<scale = 2.0>(x)
    }"""
    assert_agrees(parse(graph, 8, starts=[0, 1], ends=[1, 2]), {"x": normal(1, 2, 4, 5)})
