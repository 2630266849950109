"""ONNX Runtime's quantised operators give its results, and their products run on the integer kernels."""

from functools import partial

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn, int4, uint4
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tensorkiln as kiln
from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, one_node, parse

microsoft = partial(one_node, domain="com.microsoft")
int32 = partial(np.array, dtype=np.int32)


def codes(*shape, dtype=np.uint8, lowest=0, highest=255):
    return np.random.default_rng(shape).integers(lowest, highest + 1, shape).astype(dtype)


#: Without VNNI, ONNX Runtime's sums of larger weights saturate.
weights = partial(codes, dtype=np.int8, lowest=-60, highest=60)


def steps(*shape):
    return np.abs(normal(*shape)) / 100 + np.float32(0.002)


def kinds(model):
    return [dispatch["kind"] for dispatch in build(model).specializer.executable.runner.program["dispatches"]]


def with_constants(op_type, inputs, fed=(0,), **attributes):
    constant = [place for place, x in enumerate(inputs) if x is not None and place not in fed]
    return microsoft(op_type, inputs, constant=constant, **attributes)


def lstm(directions, *, is_per_column=False, extras=(None,) * 5, **attributes):
    shape = (directions, 32) if is_per_column else (directions,)
    parameters = [steps(*shape), np.zeros(shape, np.int8), steps(*shape) * 2, np.zeros(shape, np.int8)]
    inputs = [normal(5, 3, 12), weights(directions, 12, 32), weights(directions, 8, 32), *extras, *parameters]
    return with_constants("DynamicQuantizeLSTM", inputs, hidden_size=8, outputs=3, dynamic=[0], **attributes)


def attention(*others, **attributes):
    inputs = [codes(2, 5, 32), weights(32, 96), normal(96), floats(0.01), steps(96), *others]
    return with_constants("QAttention", inputs, fed=(0, 3, 5, 6, 8)[: 1 + len(others)], num_heads=2, **attributes)


def gather(table, indices, scales, *zeros, **attributes):
    inputs = [table, np.array(indices), scales, *zeros]
    return with_constants("GatherBlockQuantized", inputs, fed=[1], **{"block_size": 16} | attributes)


def grouped(groups, *zeros):
    inputs = [normal(3, 64), codes(20, 4, 8), steps(20, 4), *(zeros or [None]), int32(groups)]
    return with_constants("MatMulNBits", inputs, K=64, N=20, block_size=16, dynamic=[0])


STEP, ZERO = floats(0.02), np.uint8(120)
TOKENS = int32([[1, 4, 2], [5, 0, 0]])
TABLES = [codes(6, 16), codes(4, 16), codes(2, 16), codes(16), codes(1, 16)[0]]
STATES = (normal(2, 64), int32([5, 5, 5]), normal(2, 3, 8), normal(1, 2, 3, 8)[0], normal(2, 24))
CONV = [codes(2, 6, 7, 8), STEP, ZERO, weights(16, 8, 3, 3), steps(16), np.zeros(16, np.int8), floats(0.25), ZERO]
SHUFFLED = np.random.default_rng(0).permutation(64) // 16

#: The node, and the kinds of its products.
CASES = {
    "lstm": (lstm(1), ["int8 matmul"] * 2),
    "lstm in reverse": (lstm(1, direction="reverse", is_per_column=True, clip=2.0), ["int8 matmul"] * 2),
    "lstm both ways": (lstm(2, direction="bidirectional", extras=STATES), ["int8 matmul"] * 3),
    "lstm both ways by column": (lstm(2, direction="bidirectional", is_per_column=True), ["int8 matmul"] * 3),
    "attention": (attention(int32([5, 3]), ZERO, np.zeros(96, np.int8)), ["int8 matmul"]),
    "attention to the past": (
        attention(None, ZERO, None, normal(2, 2, 2, 3, 16), unidirectional=1, outputs=2),
        ["int8 matmul"],
    ),
    "conv": (with_constants("QLinearConv", CONV, channels_last=1, pads=[1, 0, 1, 0]), ["int8 conv"]),
    "max pool": (microsoft("NhwcMaxPool", [codes(2, 6, 7, 8)], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1), []),
    "where": (
        microsoft(
            "QLinearWhere",
            [normal(4, 1) > 0, codes(4, 9), STEP, ZERO, codes(9), floats(0.013), np.uint8(7), floats(0.0271), ZERO],
        ),
        [],
    ),
    "embedding": (
        with_constants(
            "QEmbedLayerNormalization",
            [TOKENS, TOKENS % 2, *TABLES, np.minimum(TOKENS, 1), *map(floats, steps(5)), *codes(5)],
            fed=(0, 1, 7),
            outputs=2,
        ),
        [],
    ),
    "embedding with no segments": (
        with_constants(
            "QEmbedLayerNormalization",
            [
                TOKENS,
                None,
                *TABLES[:2],
                None,
                *TABLES[3:],
                None,
                *[STEP, STEP, None, STEP, STEP],
                *[ZERO, ZERO, None, ZERO, ZERO],
            ],
            outputs=2,
        ),
        [],
    ),
    "rows of 4 bits": (gather(codes(7, 24), [[6, 0], [-2, 9]], steps(7, 3)), []),
    "rows of 4 bits with zero points": (gather(codes(7, 24), [3, 3, 1], steps(7, 3), codes(7, 2)), []),
    "rows of 2 bits": (gather(codes(7, 8), [5], steps(7, 2), bits=2), []),
    "rows of 8 bits, with a short block": (gather(codes(7, 40), 2, steps(7, 3), codes(7, 3), bits=8), []),
    "no rows": (gather(codes(7, 24), np.zeros(0, np.int64), steps(7, 3)), []),
    "rows of int4": (gather(weights(7, 32, lowest=-8, highest=7, dtype=int4), [4, 1], steps(7, 2)), []),
    "columns in blocks of rows": (
        gather(codes(40, 6, highest=15, dtype=uint4), [4, 1], steps(3, 6), gather_axis=1, quantize_axis=0),
        [],
    ),
    "rows in blocks of rows": (
        gather(
            codes(40, 6, highest=15, dtype=uint4),
            [39, 1],
            steps(3, 6),
            codes(3, 6, highest=15, dtype=uint4),
            quantize_axis=0,
        ),
        [],
    ),
    "rows of float8": (gather(normal(7, 20).astype(float8_e4m3fn), [4, 1], steps(1, 1), block_size=0), []),
    "activation order": (grouped(SHUFFLED), ["matmul by int4 weights"]),
    "groups of unequal sizes": (grouped(np.minimum(SHUFFLED + np.arange(64) % 2, 3)), ["matmul by int4 weights"]),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    (model, feeds), products = CASES[name]
    assert_agrees(model, feeds)
    assert [kind for kind in kinds(model) if "matmul" in kind or "conv" in kind] == products


def test_activation_order_with_zero_points():
    """ONNX Runtime 1.32 loses these zero points if they are constant."""
    model, feeds = grouped(SHUFFLED, codes(20, 2))
    levels, zeros = (
        np.stack([x & 15, x >> 4], -1).reshape(20, -1).astype(int) for x in (codes(20, 4, 8), codes(20, 2))
    )
    expected = feeds["x0"] @ ((levels - zeros[:, SHUFFLED]) * steps(20, 4)[:, SHUFFLED]).T
    np.testing.assert_allclose(build(model)(**feeds), expected, rtol=1e-4, atol=1e-5)


def test_an_lstm_as_the_quantiser_writes_it(tmp_path):
    text = "(float[T, 1, 8] x) => (float[T, 1, 1, 8] y) { y = LSTM<hidden_size = 8>(x, w, r) }"
    model = parse(text, w=normal(1, 32, 8), r=normal(1, 1, 32, 8)[0])
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx", reduce_range=True)
    assert_agrees(onnx.load(tmp_path / "int8.onnx"), {"x": normal(5, 1, 8)}, {"x": np.zeros((1, 1, 8), np.float32)})


def embedding_and_product():
    text = "(int64[N] ids) => (float[N, 9] y) { x = Gather(table, ids)  y = MatMul(x, w) }"
    return parse(text, table=normal(11, 40), w=normal(40, 9))


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_weights_as_the_block_quantiser_writes_them(is_symmetric):
    kinds = ("MatMul", "Gather")
    tool = MatMulNBitsQuantizer(
        embedding_and_product(), block_size=16, is_symmetric=is_symmetric, op_types_to_quantize=kinds
    )
    tool.process()
    assert {node.op_type for node in tool.model.model.graph.node} == {"GatherBlockQuantized", "MatMulNBits"}
    assert_agrees(tool.model.model, {"ids": np.array([10, 0, 3])})


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_weights_as_the_bitsandbytes_quantiser_writes_them(kind):
    tool = MatMulBnb4Quantizer(embedding_and_product(), kind, 16)
    tool.process()
    assert "MatMulBnb4" in {node.op_type for node in tool.model.model.graph.node}
    assert_agrees(tool.model.model, {"ids": np.array([10, 0, 3])})


REFUSED = {
    "a group from 0 to 3": grouped(SHUFFLED + 1),
    "too few zero points": gather(codes(7, 24), [3], steps(7, 3), codes(7, 1)),
    "an axis that it does not gather": gather(codes(7, 24), [3], steps(7, 3), gather_axis=1),
    "elements of absmax": with_constants(
        "MatMulBnb4", [normal(2, 16), codes(32), steps(3)], K=16, N=4, block_size=16, quant_type=1
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_weights_that_do_not_fit_are_refused(message):
    with pytest.raises(kiln.ModelError, match=f"Node 'node' .*{message}"):
        build(REFUSED[message][0])
