"""The com.microsoft operators, against ONNX Runtime, which defines them."""

from functools import partial

import numpy as np
import pytest
from spelling import assert_agrees, build, normal, one_node, peer

import tensorkiln as kiln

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


def test_split_gelu():
    left, right = np.split(X + VECTOR, 2, -1)
    expected = left * peer(*one_node("Gelu", [right]))[0]
    np.testing.assert_allclose(run(*microsoft("BiasSplitGelu", [X, VECTOR])), expected, atol=1e-5)


def test_packed_heads():
    packed = normal(2, 5, 2, 3, 16)
    apart = [packed[:, :, :, part].reshape(2, 5, 32) for part in range(3)]
    (expected,) = peer(*microsoft("MultiHeadAttention", apart, num_heads=2))
    np.testing.assert_allclose(run(*microsoft("MultiHeadAttention", [packed], num_heads=2)), expected, atol=1e-5)


def test_an_option_that_is_not_supported_is_refused():
    with pytest.raises(kiln.UnsupportedError, match=r"Node 'node' \(Attention\) sets 'do_rotary'"):
        run(*microsoft("Attention", PROJECTION, num_heads=2, do_rotary=1))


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
