"""Quantised and compressed tensors. Codes may differ from the interpreter's by its rounding, which is one step."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import targets
from tests.frontends.tflite.cases import window
from tests.frontends.tflite.quantized import LAYERS, SCHEMES, dense_layer, layer, quantized_input, sparse_layer, step
from tests.frontends.tflite.writer import (
    RELU6,
    SAME,
    TANH,
    VALID,
    assert_agrees,
    by_litert,
    codes,
    ints,
    new_model,
    normal,
    options,
    schema,
)


def operators_in(model, *inputs):
    feeds = {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}
    return [name for dispatch in model.profile(feeds).dispatches for name in dispatch.operators]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("type", LAYERS)
def test_a_quantized_layer(type, scheme):
    graph = new_model()
    graph.gives(layer(graph, type, quantized_input(graph, scheme), scheme))
    calls = [[codes(batch, 7, 6, 20, dtype=SCHEMES[scheme][0])] for batch in (1, 3)]
    model = assert_agrees(graph.file(), *calls, atol=1)
    assert any("integer" in name for name in operators_in(model, *calls[0])) == (scheme != "16x8")


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_same_padding_follows_dynamic_sizes(precision):
    graph, same = new_model(), {"outputs": ["int8"], "quantized": (step("int8"), -9)}
    x = graph.input("int8", (-1, -1, -1, 3), same["quantized"])
    for type, family, shape in (
        ("CONV_2D", "Conv2D", (20, 3, 3, 3)),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 5, 5, 20)),
    ):
        operands = [
            x,
            graph.constant(codes(*shape), (0.001, 0)),
            graph.constant(np.zeros(20, np.int32), (0.001 / 16, 0)),
        ]
        x = graph.add(type, operands, window(family, SAME, (2, 2)), **same)
    model = kiln.compile(file := graph.gives(x).file(), precision=precision)
    for shape in ((1, 1, 1), (2, 9, 14), (1, 4, 1203)):
        np.testing.assert_allclose(model(x := codes(*shape, 3)).astype(int), by_litert(file, x)[0], atol=1)
    assert model(codes(0, 8, 8, 3)).shape == (0, 2, 2, 20)


@pytest.mark.on_opencl_too
def test_codes_stay_integers_between_layers():
    graph, same = new_model(), {"outputs": ["int8"], "quantized": (step("int8"), -9)}
    x = graph.add("QUANTIZE", [graph.input(shape=(-1, 7, 6, 12))], **same)
    x = graph.add("PAD", [x, ints(0, 0, 0, 0, 0, 0, 3, 5).reshape(4, 2)], **same)
    x = graph.add(
        "CONCATENATION", [x, layer(graph, "DEPTHWISE_CONV_2D", x, "int8")], options("Concatenation", axis=1), **same
    )
    x = graph.add("MAX_POOL_2D", [x], window("Pool2D", VALID, (2, 2), filterHeight=2, filterWidth=2), **same)
    x = graph.add("RESIZE_NEAREST_NEIGHBOR", [x, ints(14, 6)], options("ResizeNearestNeighbor"), **same)
    x = graph.add("PAD", [x, ints(0, 0, 1, 2, 0, 1, 0, 0).reshape(4, 2)], **same)
    graph.gives(graph.add("DEQUANTIZE", [layer(graph, "CONV_2D", x, "int8")]))
    model = assert_agrees(graph.file(), [normal(2, 7, 6, 12)], atol=1.01 * step("int8"))
    assert [name for name in operators_in(model, normal(2, 7, 6, 12)) if "conv" in name] == ["integerconv"] * 2


@pytest.mark.parametrize(
    ("type", "table", "result"),
    [
        ("ADD", options("Add", fusedActivationFunction=RELU6), (0.03, -128)),
        ("MUL", options("Mul"), (0.3, 5)),
        ("LOGISTIC", None, (1 / 256, -128)),
        ("SOFTMAX", options("Softmax", beta=1), (1 / 256, -128)),
        ("HARD_SWISH", None, (0.04, -100)),
        ("QUANTIZE", None, (0.11, 17)),
        ("AVERAGE_POOL_2D", window("Pool2D", SAME, (2, 2), filterHeight=3, filterWidth=3), (step("int8"), -9)),
    ],
)
def test_any_operator_rounds_its_real_result(type, table, result):
    graph, x = new_model(), codes(2, 7, 6, 20)
    operands = [quantized_input(graph, "int8"), graph.constant(codes(20), (0.05, 3))]
    graph.gives(graph.add(type, operands[: 1 + (type in ("ADD", "MUL"))], table, ["int8"], result))
    assert_agrees(graph.file(), [x], atol=1)


def test_a_ports_scale_is_in_the_metadata():
    graph = new_model()
    graph.gives(graph.add("QUANTIZE", [graph.input("uint8", (4,), (0.5, 120))], None, ["int8"], (0.25, -3), "y"))
    metadata = kiln.compile(graph.file()).metadata
    assert metadata == {"x0.scale": "0.5", "x0.zero_point": "120", "y.scale": "0.25", "y.zero_point": "-3"}


def test_dynamic_range_quantization_runs_in_integers():
    weights, scales, x = codes(24, 64), np.linspace(0.001, 0.002, 24), normal(5, 64)
    file = dense_layer(lambda graph: graph.constant(weights, (scales, 0))).file()
    model, exact = kiln.compile(file), x @ (weights.T * scales)
    assert np.linalg.norm(model(x) - exact) <= 1.1 * np.linalg.norm(by_litert(file, x)[0] - exact)
    assert "integermatmul" in operators_in(model, x)


@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.int4, np.int8, np.float16])
def test_weights_that_the_file_dequantizes(dtype):
    weights = (codes(24, 64) >> 8 - {ml_dtypes.int2: 2, ml_dtypes.int4: 4}.get(dtype, 8)).astype(dtype)
    scales = np.ones(24) if dtype is np.float16 else np.linspace(0.1, 0.2, 24)
    file = dense_layer(lambda graph: graph.add("DEQUANTIZE", [graph.constant(weights, (scales, 0))])).file()
    np.testing.assert_allclose(
        kiln.compile(file)(normal(3, 64)), normal(3, 64) @ (weights.astype(float).T * scales), atol=1e-3
    )


def test_weights_in_blocks_stay_quantized():
    weights, scales, x = (codes(24, 64) >> 4).astype(ml_dtypes.int4), normal(24, 2).astype(np.float16), normal(3, 64)

    def blocks(graph):
        details = schema.BlockwiseQuantizationT(graph.constant(scales), -1, 32)
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return graph.constant(weights, quantization=schema.QuantizationParametersT(detailsType=kind, details=details))

    model = kiln.compile(dense_layer(blocks).file())
    np.testing.assert_allclose(model(x), x @ (weights.astype(float) * scales.repeat(32, 1)).T, atol=1e-4)
    assert "blockmatmul" in operators_in(model, x)


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(block):
    assert_agrees(sparse_layer(block).file(), [normal(3, 64)])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_activation_of_several_roundings_is_one_table(dtype):
    graph, shift = new_model(), np.iinfo(dtype).min
    x = graph.input(dtype, (-1,), (0.06, shift + 131))
    gate = graph.add("LOGISTIC", [x], None, [dtype], (1 / 256, shift))
    graph.gives(graph.add("MUL", [x, gate], options("Mul"), [dtype], (0.03, shift + 9)))
    every = np.arange(300).astype(dtype)
    model = assert_agrees(graph.file(), [every], [every[:3]], atol=1)
    assert kiln.compile(graph.file(), shapes={"x0": (1,)})(every[7:8]) == model(every)[7]
    assert ("lookup" in operators_in(model, every)) == targets.host().has("avx512f")


@pytest.mark.parametrize("zero", [-128, -3, 4])
def test_requantization_rounds_ties_to_even_and_takes_in_the_activation(zero):
    graph, x, weights = new_model(), codes(50, 4) // 8, codes(16, 4) // 16
    operands = [graph.input("int8", (-1, 4), (0.25, 3)), graph.constant(weights, (0.125, 0)), None]
    table = options("FullyConnected", fusedActivationFunction=RELU6)
    model = kiln.compile(graph.gives(graph.add("FULLY_CONNECTED", operands, table, ["int8"], (1 / 16, zero))).file())
    np.testing.assert_array_equal(model(x), np.rint(((x - 3.0) @ weights.T / 2).clip(0, 96)) + zero)
    assert not {"divide", "maximum", "subtract"} & set(operators_in(model, x))


def test_a_quantized_lstm_computes_with_its_real_numbers():
    def file(is_quantized):
        graph, kind = new_model(), ("int8", (1 / 128, 0)) if is_quantized else ("float32", None)

        def weights(array, scale):
            return graph.constant(array, (scale, 0)) if is_quantized else (array * scale).astype(np.float32)

        x = graph.input(kind[0], (2, 9, 5), kind[1])
        matrices = [weights(codes(6, 5 + gate // 4, seed=gate), 0.002 + gate / 1000) for gate in range(8)]
        biases = [weights(codes(6, seed=gate).astype(np.int32), 0.003) for gate in range(4)]
        state = [graph.tensor(kind[0], (2, 6), kind[1], isVariable=True) for _ in range(2)]
        operands = [x, *matrices, *[None] * 3, *biases, None, None, *state]
        table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
        return graph.gives(graph.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, table, kind[:1], kind[1])).file()

    (exact,) = by_litert(file(False), (x := codes(2, 9, 5)) / np.float32(128))
    np.testing.assert_allclose(kiln.compile(file(True))(x), exact * 128, atol=0.51)
