"""Layers with quantised or sparse tensors."""

import itertools

import numpy as np

from tests.frontends.tflite.cases import window
from tests.frontends.tflite.writer import (
    RELU6,
    SAME,
    codes,
    new_model,
    normal,
    options,
    schema,
)

#: For each scheme: the types of the activations, the weights and the biases, and the activations' zero point.
SCHEMES = {
    "int8": ("int8", "int8", "int32", -9),
    "uint8": ("uint8", "uint8", "int32", 119),
    "16x8": ("int16", "int8", "int64", 0),
}
#: The shape of the weights, the axis of their filters, and the options.
LAYERS = {
    "CONV_2D": ((24, 3, 3, 20), 0, window("Conv2D", SAME, (2, 1), fusedActivationFunction=RELU6)),
    "DEPTHWISE_CONV_2D": ((1, 3, 3, 20), 3, window("DepthwiseConv2D", SAME, (1, 1))),
    "FULLY_CONNECTED": ((24, 20), 0, options("FullyConnected", keepNumDims=True)),
}


def step(dtype):
    return 2.0 ** (4 - np.iinfo(dtype).bits)


def layer(graph, type, x, scheme):
    (activations, weights, biases, zero), (shape, axis, table) = SCHEMES[scheme], LAYERS[type]
    scales = 0.001 if scheme == "uint8" else np.linspace(0.0005, 0.002, shape[axis])
    kernel = graph.constant(codes(*shape, dtype=weights), (scales, 135 if scheme == "uint8" else 0, axis))
    bias = graph.constant(codes(shape[axis]).astype(biases) * 50, (scales * step(activations), 0))
    return graph.add(type, [x, kernel, bias], table, [activations], (step(activations), zero))


def quantized_input(graph, scheme):
    activations, _, _, zero = SCHEMES[scheme]
    return graph.input(activations, (-1, 7, 6, 20), (step(activations), zero))


def dense_layer(weights):
    graph = new_model()
    x = graph.input(shape=(-1, 64))
    return graph.gives(graph.add("FULLY_CONNECTED", [x, weights(graph), None], options("FullyConnected")))


def sparse_layer(block):
    blocks = normal(24, 64 // block, block) * (normal(24, 64 // block, 1, seed=1) > 0.5)
    rows, columns = np.nonzero(blocks.any(2))
    kind, starts = schema.SparseIndexVector, np.searchsorted(rows, np.arange(25)).astype(np.int32)
    indices = kind.Int32Vector, schema.Int32VectorT(starts), kind.Uint8Vector, schema.Uint8VectorT(columns.astype("u1"))
    levels = [
        schema.DimensionMetadataT(0, 24),
        schema.DimensionMetadataT(1, 0, *indices),
        schema.DimensionMetadataT(0, block),
    ]
    sparsity = schema.SparsityParametersT(*(([0, 1], None, levels[:2]) if block == 1 else ([0, 1, 2], [1], levels)))

    def weights(graph):
        return graph.add("DENSIFY", [graph.constant(blocks[rows, columns], shape=(24, 64), sparsity=sparsity)])

    return dense_layer(weights)


def examples():
    """Each with its inputs."""
    found = [(sparse_layer(block), [normal(3, 64)]) for block in (1, 4)]
    for scheme, type in itertools.product(SCHEMES, LAYERS):
        graph = new_model()
        graph.gives(layer(graph, type, quantized_input(graph, scheme), scheme))
        found.append((graph, [codes(1, 7, 6, 20, dtype=SCHEMES[scheme][0])]))
    return found


def classifier():
    """For the manual."""
    graph = new_model()
    image = graph.input("int8", (-1, 8, 8, 3), (1 / 255, -128), "image")
    operands = [image, graph.constant(codes(4, 192), (0.001, 0)), None]
    scores = graph.add("FULLY_CONNECTED", operands, options("FullyConnected"), ["int8"], (0.05, 0), "dense")
    return graph.gives(graph.add("DEQUANTIZE", [scores], name="scores"))
