"""Each operator agrees with LiteRT's interpreter."""

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.frontends.tflite.registry import converters
from tests.frontends.tflite import cases
from tests.frontends.tflite.cases import CASES, MEDIAPIPE, SORT, Case
from tests.frontends.tflite.writer import SAME, assert_agrees, by_litert, ints, new_model, normal, options


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.type)
def test_operator(case):
    assert_agrees(case.graph().file(), case.inputs)


@pytest.mark.extended
@pytest.mark.parametrize(
    "case", [*cases.LAYERS[::3], *cases.RECURRENT[2:3], *cases.DETECTION[3:5]], ids=lambda x: x.type
)
@pytest.mark.parametrize("default_device", ["opencl"], indirect=True)
def test_operator_on_opencl(case):
    assert_agrees(case.graph().file(), case.inputs)


def test_every_operator_has_a_test():
    elsewhere = {
        *("QUANTIZE", "DEQUANTIZE", "DENSIFY", "IF", "WHILE", "STABLEHLO_WHILE", "STABLEHLO_COMPOSITE"),
        *("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", MEDIAPIPE.type, SORT.type),
        *("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
    }
    assert converters().keys() == {case.type for case in CASES} | elsewhere


def test_a_sort_takes_its_direction_from_its_comparator():
    order = np.argsort(-SORT.inputs[0], 1)
    assert_agrees(
        SORT.graph().file(), SORT.inputs, reference=lambda _, *xs: [np.take_along_axis(x, order, 1) for x in xs]
    )


def test_mediapipes_transposed_convolution():
    x, weights, bias = MEDIAPIPE.operands
    builtin = Case("TRANSPOSE_CONV", [[2, 13, 12, 3], weights, x, bias], cases.window("TransposeConv", SAME, (2, 2)))
    # Its SAME padding is that of a convolution of its input, not of its result.
    assert_agrees(MEDIAPIPE.graph().file(), [x.array], reference=lambda _, x: by_litert(builtin.graph().file(), x))


@pytest.mark.parametrize("lengths", [(1, 16), (4, 8)])
def test_a_spectrum_passes_through_views(lengths):
    graph = new_model()
    spectrum = graph.add("RFFT2D", [graph.input(shape=(-1, 3, 12)), ints(*lengths)], outputs=["complex64"])
    rows = graph.add("RESHAPE", [spectrum, ints(-1, lengths[1] // 2 + 1)], outputs=["complex64"])
    graph.gives(*(graph.add(type, [rows]) for type in ("REAL", "IMAG", "COMPLEX_ABS")))
    assert_agrees(graph.file(), [normal(2, 3, 12)], [normal(1, 3, 12)])


def test_random_numbers_have_their_distributions():
    graph = new_model()
    graph.gives(*(graph.add(type, [ints(100, 100)]) for type in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")))
    graph.gives(graph.add("MULTINOMIAL", [graph.input(shape=(1, 2)), np.int32(10_000)], outputs=["int64"]))
    uniform, gaussian, classes = kiln.compile(graph.file())(np.log(cases.floats(1, 3))[None])
    np.testing.assert_allclose([uniform.mean(), gaussian.std(), classes.mean()], [0.5, 1, 0.75], atol=0.04)


def test_shape_arithmetic_stays_symbolic():
    """A dense layer on three axes, as the converter writes it for a dynamic batch."""
    graph = new_model()
    x, whole = graph.input(shape=(-1, -1, 5)), {"outputs": ["int32"]}
    shape = graph.add("SHAPE", [x], options("Shape", outType=2), **whole)
    front = graph.add("GATHER", [shape, ints(0, 1)], options("Gather"), **whole)
    rows = graph.add("REDUCE_PROD", [front, ints(0)], options("Reducer"), **whole)
    flat = graph.add("RESHAPE", [x, graph.add("PACK", [rows, np.int32(5)], options("Pack", valuesCount=2), **whole)])
    y = graph.add("FULLY_CONNECTED", [flat, normal(7, 5), None], options("FullyConnected"))
    graph.gives(
        graph.add("RESHAPE", [y, graph.add("CONCATENATION", [front, ints(7)], options("Concatenation"), **whole)])
    )
    model = assert_agrees(graph.file(), [normal(2, 3, 5)], [normal(1, 9, 5)])
    assert len(model.profile({"x0": normal(2, 3, 5)}).dispatches) == 1
    assert model(normal(0, 3, 5)).shape == (0, 3, 7)
