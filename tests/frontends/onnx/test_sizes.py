"""Dynamic sizes: declared, fixed, computed by the model, and taken from data."""

import itertools

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.errors import NeedsValues
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Interpreter
from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, one_node, parse

PAIR = parse("(float[batch, n] a, float[batch, ?] b) => (y) { y = Concat<axis = 1>(a, b) }")
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def test_shapes_by_input_and_by_dimension():
    model = build(PAIR, shapes={"batch": 2, "b": (2, 5)})
    assert [port.shape for port in model.inputs] == [(2, "n"), (2, 5)]
    assert model(normal(2, 3), normal(2, 5)).shape == (2, 8)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"shapes": {"length": 1}}, "inputs are 'a', 'b', and its dynamic dimensions are 'batch', 'n'"),
        ({"shapes": {"a": 1}}, "needs a whole shape"),
        ({"shapes": {"batch": (1, 2)}}, "needs one number"),
        ({"shapes": {"a": (1, 2, 3)}}, r"\(1, 2, 3\) for input 'a'"),
        ({"shapes": {"a": (1, 2), "batch": 3}}, r"needs \(3, 'n'\)"),
        ({"example_inputs": {"c": [1]}}, "gives 'c'"),
        ({"example_inputs": ([[1]], [[1]], [[1]])}, "gives 3 values"),
    ],
)
def test_shapes_that_do_not_suit_the_model(options, problem):
    with pytest.raises(kiln.InputError, match=problem):
        build(PAIR, **options)


def test_one_name_may_stand_for_different_sizes():
    model = parse("(float[n] a, float[n] b) => (float[n] y) { y = Concat<axis = 0>(a, b) }")
    assert build(model)(normal(2), normal(3)).shape == (5,)


def test_an_input_of_unknown_rank(tmp_path):
    model = parse("(float[] x) => (y) { y = Neg(x) }")
    assert build(model, example_inputs=(normal(2, 3),))(normal(4, 5)).shape == (4, 5)
    assert build(model, shapes={"x": (2,)}).inputs[0].shape == (2,)
    any_rank = build(model)
    for x in (normal(2, 3), normal(4), normal(5, 1), floats(2)):
        np.testing.assert_array_equal(any_rank(x), -x, strict=True)
    with pytest.raises(kiln.ArtifactError, match="example_inputs"):
        any_rank.save(tmp_path / "model.kiln")


def test_a_squeeze_that_names_no_axes():
    model, _ = one_node("Squeeze", [normal(2, 1, 3)], dynamic=[0, 2])
    assert_agrees(model, *({"x0": normal(rows, 1, columns)} for rows, columns in [(2, 3), (1, 3), (5, 4), (1, 1)]))
    with pytest.raises(kiln.InputError, match="keep axis 0"):
        build(model, example_inputs=(normal(2, 1, 3),))(normal(1, 1, 3))


def test_axes_that_come_from_an_input():
    model, feeds = one_node("ReduceSum", [normal(2, 3), [1]], keepdims=0)
    with pytest.raises(NeedsValues, match="'x1'"):
        read(model)
    assert_agrees(model, feeds, feeds | {"x1": np.array([0])})


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Div(f, three)  r = Ceil(h)  s = Cast<to = 7>(r)",
        "d = Sub(f, three)  h = Div(d, three)  a = Add(h, three)  r = Floor(a)  s = Cast<to = 7>(r)",
        "h = Mul(f, half)  s = Cast<to = 7>(h)",
        "l = Shape(n)  o = ConstantOfShape<value = int64[1] {-1}>(l)  e = Equal(n, o)  s = Where(e, l, n)",
        "c = Slice(x, one, end)  s = Shape(c)",
        "q = Squeeze(n)  u = Squeeze(one)  r = Range(u, q, u)  s = Shape(r)",
    ],
)
def test_arithmetic_on_sizes_costs_nothing(nodes):
    model = parse(
        f"(float[?] x) => (y) {{ n = Shape(x)  f = Cast<to = 1>(n)  {nodes}  y = ConstantOfShape(s) }}",
        three=floats(3),
        half=floats(0.5),
        one=[1],
        end=[HIGHEST],
    )
    operators = [node.operator for node in read(model).network.graph.nodes]
    assert all(isinstance(operator, ops.Constant | ops.View | ops.Require) for operator in operators)
    assert_agrees(model, *({"x": normal(length)} for length in range(9)))


def test_an_open_size_beside_one_that_was_broadcast():
    model = parse(
        """(float[b, n, 4] x, float[c, 1, 4] cache) => (y) {
            sum = Add(x, cache)  batch = Shape<end = 1>(x)  shape = Concat<axis = 0>(batch, rest)
            y = Reshape(sum, shape)
        }""",
        rest=[-1, 2, 2],
    )
    graph = read(model).network.graph
    assert graph.outputs[0].shape[:2] == graph.inputs[0].shape[:2]
    assert_agrees(
        model, *({"x": normal(b, 5, 4), "cache": normal(c, 1, 4)} for b, c in [(3, 3), (3, 1), (1, 3), (1, 1)])
    )


def test_a_factor_that_rounds_is_applied_in_floats():
    nodes = "n = Shape(x)  f = Cast<to = 1>(n)  h = Mul(f, factor)  s = Cast<to = 7>(h)  y = ConstantOfShape(s)"
    assert build(parse(f"(float[?] x) => (y) {{ {nodes} }}", factor=floats(0.7)))(normal(10)).shape == (7,)


def test_a_huge_float_is_no_size():
    nodes = "n = Shape(x)  c = Greater(n, one)  y = Where(c, lowest, zero)"
    model = parse(f"(float[?] x) => (y) {{ {nodes} }}", one=[1], lowest=floats(-3e38), zero=floats(0))
    assert_agrees(model, {"x": normal(1)}, {"x": normal(2)})


BORDERS = [LOWEST, -(2**31), -6, -5, -1, 0, 1, 4, 5, 2**31 - 1, HIGHEST]
STEPS = [LOWEST, -3, -1, 1, 2, HIGHEST]


def sliced(x, start, end, step):
    # Unlike Python, ONNX moves a start that lies before the axis onto its first element, also when going backwards.
    return x[max(start, -len(x)) : end : step]


def test_slices_from_data():
    model = build(one_node("Slice", [normal(5), [0], [0], [0], [1]], dynamic=[0], constant=[3])[0])
    for length, start, end, step in itertools.product([0, 1, 5], BORDERS, BORDERS, STEPS):
        x = normal(length)
        np.testing.assert_array_equal(model(x, [start], [end], [step]), sliced(x, start, end, step))


def test_fixed_slices_of_a_dynamic_axis():
    for start, end, step in itertools.product(BORDERS, BORDERS, STEPS[1:5]):
        network = read(
            one_node("Slice", [normal(5), [start], [end], [0], [step]], dynamic=[0], constant=[1, 2, 3, 4])[0]
        ).network
        for x in map(normal, [0, 1, 5]):
            np.testing.assert_array_equal(
                Interpreter().run_network(network, {"x0": x})["y0"], sliced(x, start, end, step)
            )


@pytest.mark.parametrize(
    ("op_type", "good", "bad"),
    [
        (
            "Reshape",
            [[0, -1, 1], [-1, 3, 2], [1, 0, 2]],
            [[-1, -1, 1], [-2, -3, 1], [4, -1, 1], [2, 3, 0], [HIGHEST, HIGHEST, 6]],
        ),
        ("Expand", [[2, 1, 1], [0, 2, 3]], [[1, 3, 3], [-1, 2, 3], [HIGHEST, 2, 3]]),
        ("Tile", [[2, 1], [0, 3]], [[-1, 1], [1, HIGHEST]]),
        ("Pad", [[1, 0, 0, 2], [-1, 0, 0, -1]], [[-3, 0, 0, 0], [HIGHEST, 0, 1, 0], [LOWEST, 0, HIGHEST, 1]]),
    ],
)
def test_sizes_from_data_are_checked(op_type, good, bad):
    x = normal(2, 3)
    model, _ = one_node(op_type, [x, good[0]], dynamic=[0])
    assert_agrees(model, *({"x0": x, "x1": np.array(sizes)} for sizes in good))
    compiled = build(model)
    for sizes in bad:
        with pytest.raises(kiln.InputError, match="'node'"):
            compiled(x, sizes)


def test_sizes_whose_product_wraps_are_no_shape():
    model = build(one_node("Reshape", [normal(0), [1, 1, 1]], dynamic=[0])[0])
    with pytest.raises(kiln.Error):
        model(normal(0), [2**30, 2**30, 16])


@pytest.mark.parametrize("parts", [[4, 2], [-1, 6], [HIGHEST, LOWEST + 6]])
def test_parts_from_data_must_fill_the_axis(parts):
    with pytest.raises(kiln.InputError, match="'node'"):
        build(one_node("Split", [normal(5), [2, 3]], outputs=2)[0])(normal(5), parts)


@pytest.mark.parametrize("limits", [[0, 1, 0], [0, np.inf, 1], [0, np.nan, 1], [0, 1e30, 1]])
def test_a_range_without_an_end(limits):
    model, feeds = one_node("Range", list(floats(limits)))
    with pytest.raises(kiln.InputError, match="'node'"):
        build(model).run(feeds)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("constant", [[], [1]])
def test_margins_longer_than_the_axis(mode, constant):
    model, feeds = one_node("Pad", [normal(2, 3), [0, 7, 1, 2]], dynamic=[1], constant=constant, mode=mode)
    compiled = build(model)
    for x in (normal(2, 1), normal(2, 3), normal(2, 40)):
        np.testing.assert_array_equal(compiled(**feeds | {"x0": x}), np.pad(x, [(0, 1), (7, 2)], mode))
    with pytest.raises(kiln.InputError, match="empty axis"):
        compiled(**feeds | {"x0": normal(2, 0)})


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"ceil_mode": 1, "pads": [1, 1]}),
        ("MaxPool", {"auto_pad": "SAME_LOWER"}),
        ("AveragePool", {"ceil_mode": 1, "pads": [1, 2], "count_include_pad": 1}),
        ("AveragePool", {"ceil_mode": 1, "pads": [2, 1], "dilations": [2]}),
        ("AveragePool", {"auto_pad": "SAME_UPPER", "count_include_pad": 1}),
        ("AveragePool", {"auto_pad": "SAME_LOWER"}),
        ("LpPool", {"p": 3, "pads": [1, 0]}),
        ("Conv", {"auto_pad": "SAME_UPPER"}),
        ("Conv", {"auto_pad": "SAME_LOWER"}),
    ],
)
@pytest.mark.parametrize("stride", [2, 3])
def test_windows_on_an_axis_of_any_size(op_type, attributes, stride):
    inputs = [normal(1, 2, 9), normal(3, 2, 3)][: 2 if op_type == "Conv" else 1]
    model, feeds = one_node(op_type, inputs, dynamic=[2], kernel_shape=[3], strides=[stride], **attributes)
    assert_agrees(model, *(feeds | {"x0": normal(1, 2, length)} for length in range(5, 12)))
