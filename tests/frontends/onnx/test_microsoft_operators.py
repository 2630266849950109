"""The com.microsoft operators, against ONNX Runtime, which defines them."""

from functools import partial

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import assert_agrees, build, normal, one_node, peer

microsoft = partial(one_node, domain="com.microsoft")
int32 = partial(np.array, dtype=np.int32)

X, VECTOR, OTHER = normal(2, 5, 32), normal(32), normal(1, 32)[0]
IMAGE, FILTERS = normal(1, 4, 6, 7), normal(6, 4, 3, 3)
TOKENS = int32([[1, 4, 2, 0, 3], [5, 5, 1, 0, 0]])
PADDING = int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
PROJECTION = [X, normal(32, 96) / 6, normal(96)]
KEYS, VALUES = normal(2, 7, 32), normal(1, 2, 7, 32)[0]
PAST = normal(2, 2, 2, 3, 16)
TABLES = [np.cos(normal(20, 8)), np.sin(normal(20, 8))]
EMBEDDINGS = [TOKENS, PADDING, normal(6, 32), normal(9, 32), normal(2, 32), VECTOR, OTHER]

CASES = {
    "gelu": microsoft("Gelu", [X]),
    "bias gelu": microsoft("BiasGelu", [X, VECTOR]),
    "fast gelu": microsoft("FastGelu", [X, VECTOR]),
    "quick gelu": microsoft("QuickGelu", [X], alpha=1.5),
    "matmul": microsoft("FusedMatMul", [X, KEYS], transB=1, alpha=0.5),
    "matmul across batches": microsoft(
        "FusedMatMul", [normal(4, 2, 3), normal(4, 2, 5)], transA=1, transBatchA=1, transBatchB=1
    ),
    "gemm": microsoft("FusedGemm", [X[0], normal(32, 32), VECTOR], activation="LeakyRelu", activation_alpha=0.3),
    "conv": microsoft("FusedConv", [IMAGE, FILTERS, normal(6)], activation="Clip", activation_params=[0.0, 2.0]),
    "conv and sum": microsoft("FusedConv", [IMAGE, FILTERS, normal(6), normal(1, 6, 4, 5)], activation="Relu"),
    "skip norm": microsoft("SkipLayerNormalization", [X, X[::-1] * 2, VECTOR, OTHER, normal(2, 32)[0]], dynamic=[0, 1]),
    "skip rms norm": microsoft("SkipSimplifiedLayerNormalization", [X, X[:1], VECTOR, OTHER], epsilon=0.1),
    "rms norm": one_node("SimplifiedLayerNormalization", [X, VECTOR], epsilon=0.1),
    "embedding": microsoft("EmbedLayerNormalization", [*EMBEDDINGS, PADDING], outputs=3, dynamic=[0, 1]),
    "embedding at positions": microsoft(
        "EmbedLayerNormalization", [TOKENS, None, *EMBEDDINGS[2:4], None, VECTOR, OTHER, None, TOKENS[:1]], outputs=2
    ),
    "attention": microsoft("Attention", PROJECTION, num_heads=2, dynamic=[0, 1]),
    "attention to lengths": microsoft("Attention", [*PROJECTION, int32([5, 2])], num_heads=2, dynamic=[0, 1]),
    "attention to ranges": microsoft("Attention", [*PROJECTION, int32([5, 4, 1, 2])], num_heads=2, scale=0.3),
    "attention to flags": microsoft("Attention", [*PROJECTION, PADDING, None, normal(1, 2, 5, 5)], num_heads=2),
    "attention to pairs": microsoft("Attention", [*PROJECTION, int32(normal(2, 5, 5) > -1)], num_heads=4),
    "attention of two widths": microsoft("Attention", PROJECTION, num_heads=2, qkv_hidden_sizes=[24, 24, 48]),
    "attention to the past": microsoft(
        "Attention", [*PROJECTION, None, PAST], num_heads=2, unidirectional=1, outputs=2
    ),
    "heads": microsoft("MultiHeadAttention", [X, KEYS, VALUES, normal(96), int32([7, 3])], num_heads=2),
    "heads from a cache": microsoft("MultiHeadAttention", [X, *PAST], num_heads=2),
    "heads with a past": microsoft(
        "MultiHeadAttention",
        [X, X * 2, -X, None, None, normal(2, 1, 5, 8), *PAST],
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    "rotary": microsoft("RotaryEmbedding", [X, TOKENS.astype(np.int64), *TABLES]),
    "rotary from an offset": microsoft("RotaryEmbedding", [PAST[0], np.array([4]), *TABLES], interleaved=1),
    "rotary in part": microsoft("RotaryEmbedding", [X, np.array([0]), *TABLES], num_heads=1, rotary_embedding_dim=16),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_agrees(*CASES[name])


@pytest.mark.parametrize(("new", "past", "totals"), [(5, 0, [5, 5]), (1, 6, [7, 7]), (1, 6, [7, 4]), (3, 4, [7])])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"do_rotary": 1, "local_window_size": 3}, {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}],
    ids=["plain", "window", "cap"],
)
def test_group_query_attention(new, past, totals, attributes):
    batch = len(totals)
    packed = normal(batch, new, 128)
    inputs = [packed, None, None] if "softcap" in attributes else np.split(packed, [64, 96], -1)
    inputs += [*normal(2, batch, 2, past, 16), int32(totals) - 1, int32(max(totals)), *(TABLES if attributes else [])]
    assert_agrees(*microsoft("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes))


@pytest.mark.parametrize("past", [[], [None, None, None, *PAST]], ids=["joined outside", "past"])
def test_unidirectional_heads_with_more_keys_than_queries(past):
    attributes = {"num_heads": 2, "unidirectional": 1, "outputs": 3 if past else 1}
    model, feeds = microsoft("MultiHeadAttention", [X, KEYS, VALUES, *past], dynamic=[1], **attributes)
    assert_agrees(model, *(feeds | {"x0": normal(2, length, 32)} for length in (1, 2, 7, 9)))


def grouped(new, past, totals, *more, total=None, **attributes):
    inputs = [*np.split(normal(len(totals), new, 128), [64, 96], -1), *normal(2, len(totals), 2, past, 16)]
    inputs += [int32(totals) - 1, int32(total or max(totals)), *more]
    return microsoft("GroupQueryAttention", inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


GROUPED = {
    "padded prompt": grouped(5, 0, [5, 2]),
    "padded prompt in a window": grouped(5, 0, [5, 2], local_window_size=2),
    "padded prompt both ways": grouped(5, 0, [5, 2], causal=0),
    "empty window": grouped(5, 0, [5], local_window_size=0),
    "window of one": grouped(1, 4, [5], local_window_size=1),
    "positions of a prompt": grouped(3, 0, [3, 3], *TABLES, [[5, 99, 1], [1, 1, 0]], do_rotary=1),
    "positions of a step": grouped(1, 4, [5, 3], *TABLES, [[9], [2]], do_rotary=1),
    "positions of a chunk": grouped(2, 4, [6], *TABLES, [[9, 2, 4]], do_rotary=1),
    "static cache": grouped(1, 9, [5, 3], k_quant_type="NONE"),
}


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention_places_and_windows(name):
    assert_agrees(*GROUPED[name])


OUT_OF_RANGE = {
    "seqlens_k from 0 to 4, but got 40": grouped(1, 4, [41], total=5),
    "seqlens_k from 0 to 4, but got -3": grouped(1, 4, [-2], total=5),
    "seqlens_k from 1 to 5, but got 0": grouped(2, 4, [1], total=6),
    "total length of 5, but only 2 cached": grouped(1, 2, [5]),
    "positions from 0 to 19, but got 20": grouped(3, 0, [3], *TABLES, [[18, 0, 0]], do_rotary=1),
    "positions from 0 to 19, but got -2": grouped(1, 4, [5], *TABLES, [[-2]], do_rotary=1),
    "positions from 0 to 19, but got -1": microsoft("RotaryEmbedding", [X, np.array([-1]), *TABLES]),
    "mask indices from 0 to 7, but got 8": microsoft(
        "MultiHeadAttention", [X, KEYS, VALUES, None, int32([8, 3])], num_heads=2
    ),
    "input_ids from 0 to 5, but got -1": microsoft("EmbedLayerNormalization", [TOKENS - 1, *EMBEDDINGS[1:]]),
}


@pytest.mark.parametrize("message", OUT_OF_RANGE)
def test_lengths_and_positions_out_of_range_are_refused(message):
    with pytest.raises(kiln.InputError, match=message):
        run(*OUT_OF_RANGE[message])


def test_a_device_refuses_them_too():
    message = "positions from 0 to 19, but got -1"
    model, feeds = OUT_OF_RANGE[message]
    with pytest.raises(kiln.InputError, match=message):
        build(model, device="opencl").run(feeds)


def run(model, feeds):
    return next(iter(build(model).run(feeds).values()))


# ONNX Runtime has the next operators only on GPUs, so they are compared with what they stand for.


def test_channels_last_conv():
    last = [np.moveaxis(array, 1, -1) for array in (IMAGE, FILTERS)]
    (expected,) = peer(*one_node("Conv", [IMAGE, FILTERS], strides=[2, 1]))
    np.testing.assert_allclose(
        run(*microsoft("NhwcConv", last, strides=[2, 1])), np.moveaxis(expected, 1, -1), atol=1e-5
    )


def test_group_norm_with_a_skip():
    scale, shift, bias, skip = *normal(3, 4), normal(1, 4)
    (y,) = peer(*one_node("GroupNormalization", [IMAGE + (skip + bias)[..., None, None], scale, shift], num_groups=2))
    result = run(
        *microsoft("SkipGroupNorm", [np.moveaxis(IMAGE, 1, -1), scale, shift, skip, bias], groups=2, activation=1)
    )
    np.testing.assert_allclose(result, np.moveaxis(y / (1 + np.exp(-y)), 1, -1), atol=1e-5)


@pytest.mark.parametrize(("is_bidirectional", "first_row"), [(0, [0] * 12), (1, [0, 5, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7])])
def test_relative_position_bias(is_bidirectional, first_row):
    """ONNX Runtime's optimiser writes it for T5, although it has no kernel for a CPU."""
    table = np.arange(16, dtype=np.float32).reshape(8, 2)
    model, feeds = microsoft(
        "RelativePositionBias", [table, 12, 12], max_distance=10, is_bidirectional=is_bidirectional
    )
    first, second = build(model)(**feeds)[0]
    first_column = [0, 1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3] if is_bidirectional else [0, 1, 2, 3, 4, 4, 5, 6, 7, 7, 7, 7]
    assert (first[0].tolist(), first[:, 0].tolist()) == (first_row, first_column)
    np.testing.assert_array_equal(second, first + 8)


def test_split_gelu():
    left, right = np.split(X + VECTOR, 2, -1)
    expected = left * peer(*one_node("Gelu", [right]))[0]
    np.testing.assert_allclose(run(*microsoft("BiasSplitGelu", [X, VECTOR])), expected, atol=1e-5)


def test_packed_heads():
    packed = normal(2, 5, 2, 3, 16)
    apart = [packed[:, :, :, part].reshape(2, 5, 32) for part in range(3)]
    (expected,) = peer(*microsoft("MultiHeadAttention", apart, num_heads=2))
    np.testing.assert_allclose(run(*microsoft("MultiHeadAttention", [packed], num_heads=2)), expected, atol=1e-5)


PACKED = [X, np.zeros((4, 1, 16), np.uint8), normal(4)]
REFUSED = {
    "sets 'do_rotary'": microsoft("Attention", PROJECTION, num_heads=2, do_rotary=1),
    "shared cache buffer": microsoft("Attention", [*PROJECTION, None, None, None, int32(0)], num_heads=2),
    "sets 'scale'": microsoft("RotaryEmbedding", [X, np.array([0]), *TABLES], scale=2.0),
    "weight_prepacked": microsoft("MatMulNBits", PACKED, K=32, N=4, block_size=32, weight_prepacked=1),
    "quantised cache": grouped(1, 4, [5], k_quant_type="PER_TENSOR"),
    "local_window_size to be -1": grouped(1, 4, [5], causal=0, local_window_size=2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_option_that_is_not_supported_is_refused(message):
    with pytest.raises((kiln.UnsupportedError, kiln.ModelError), match=f"Node 'node' .*{message}"):
        build(REFUSED[message][0])


@pytest.mark.large
@pytest.mark.parametrize("tool", ["session", "transformers"])
def test_minilm_as_onnx_runtime_rewrites_it(tool, tmp_path):
    import onnx
    import onnxruntime

    from benchmarks.workloads import TOLERANCE, WORKLOADS

    workload, path = WORKLOADS["minilm-16"], tmp_path / "optimised.onnx"
    if tool == "session":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(workload.path(), options)
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(workload.path()), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))
    optimised, model = onnx.load(path), build(path)
    assert any(node.domain == "com.microsoft" for node in optimised.graph.node)
    for feeds in workload.samples()[:3]:
        feeds = {port.name: feeds[port.name].astype(port.dtype) for port in model.inputs}
        (expected,) = peer(optimised, feeds)
        assert np.linalg.norm(model(**feeds) - expected) < TOLERANCE * np.linalg.norm(expected)
