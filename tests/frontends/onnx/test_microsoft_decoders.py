"""What ONNX Runtime GenAI's builder writes for a CPU, against ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime import OrtValue

import tensorkiln as kiln
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.graph import Interpreter
from tests.frontends.onnx.spelling import assert_agrees, build, normal, peer, session_for
from tests.frontends.onnx.test_microsoft_quantized import codes, kinds, microsoft, steps, weights, with_constants

X, LOGITS = normal(7, 32), normal(7, 4) * 2


def experts(width=64, **attributes):
    inputs = [X, LOGITS, normal(4, width, 32) / 6, normal(4, width), normal(4, 32, 64) / 8, normal(4, 32)]
    return with_constants("MoE", inputs, fed=(0, 1), **attributes)


def quantized_experts(bits, block, *, has_zeros=False, router=None, **attributes):
    def layer(rows, depth):
        shape = (4, rows, depth // block) if block else (4, rows)
        zeros = codes(*shape[:-1], -(-shape[-1] * bits // 8)) if has_zeros else None
        return codes(4, rows, depth * bits // 8), steps(*shape) * 2.0 ** (6 - bits), normal(4, rows), zeros

    first, second = layer(128, 32), layer(32, 64)
    inputs = [X, LOGITS, *first[:3], *second[:3], None, None, None, first[3], second[3], None, router]
    attributes |= {"block_size": block} if block else {}
    return with_constants(
        "QMoE",
        inputs,
        fed=(0, 1, 14),
        k=2,
        expert_weight_bits=bits,
        activation_type="swiglu",
        swiglu_fusion=1,
        **attributes,
    )


def linear(rule, query_heads=2, key_heads=2, heads=2, decay_depth=1, **attributes):
    inputs = [normal(2, 5, query_heads * 8), normal(1, 2, 5, key_heads * 8)[0] / 3, normal(2, 5, heads * 70)]
    inputs += [normal(2, heads, 8, 70), -np.abs(normal(2, 5, heads * decay_depth)), steps(2, 5, heads) * 30]
    attributes |= {"q_num_heads": query_heads, "kv_num_heads": heads, "update_rule": rule}
    return microsoft("LinearAttention", inputs, outputs=2, dynamic=[0, 1], **attributes)


def conv(x, *others, **attributes):
    return with_constants("CausalConvWithState", [x, normal(6, 1, 4), *others], fed=(0, 3), outputs=2, **attributes)


GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
CASES = {
    "one expert": experts(),
    "experts with gelu": experts(k=2, activation_type="gelu"),
    "all experts": experts(k=4, activation_type="silu", normalize_routing_weights=1),
    "experts with swiglu": experts(
        128, k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1, **GPT_OSS
    ),
    "4-bit experts": quantized_experts(4, 32, normalize_routing_weights=1, **GPT_OSS),
    "4-bit experts with zero points": quantized_experts(4, 16, has_zeros=True),
    "2-bit experts": quantized_experts(2, 16),
    "experts quantised by column": quantized_experts(8, 0),
    "experts by column with zero points": quantized_experts(4, 0, has_zeros=True),
    "experts with weights of their own": quantized_experts(4, 32, router=steps(7, 4), normalize_routing_weights=1),
    **{rule: linear(rule) for rule in ("linear", "gated", "delta", "gated_delta")},
    "grouped queries": linear("gated_delta", 4, scale=0.5),
    "shared queries and keys": linear("gated_delta", 2, 2, 4),
    "a decay for each key": linear("gated", decay_depth=8),
    "conv": conv(normal(2, 6, 5), normal(6), normal(2, 6, 3), activation="silu", dynamic=[0, 2]),
    "conv of one step": conv(normal(1, 6, 1), None, normal(1, 6, 3)),
    "conv with no past": conv(normal(2, 6, 5), dilation=2),
    "conv with channels last": conv(normal(2, 5, 2, 3), normal(6), normal(2, 3, 2, 3), channels_last=1),
    "gates": microsoft(
        "LinearAttentionGate", [normal(2, 3, 4) * 20, normal(4), -steps(4), normal(1, 2, 3, 4)[0]], outputs=2
    ),
    "gated norm": microsoft("GatedRMSNorm", [X, normal(8), X[::-1]], epsilon=0.1),
    "norm gated by a sigmoid": microsoft("GatedRMSNorm", [X, normal(32), X[::-1]], activation="sigmoid"),
    "gated sum": microsoft("GatedAdd", [X, X[::-1], normal(7, 1)]),
    "scaled silu": microsoft("ScaledSiLU", [X], alpha=0.25),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    assert_agrees(*CASES[name])


@pytest.mark.on_opencl_too
def test_experts_serve_any_number_of_tokens_and_stay_quantised():
    model, _ = CASES["4-bit experts"]
    for declared in model.graph.input:
        declared.type.tensor_type.shape.dim[0].dim_param = "tokens"
    all_to_one = np.tile(LOGITS[:1], (7, 1))
    assert_agrees(model, {"x0": X[:1], "x1": LOGITS[:1]}, {"x0": X, "x1": all_to_one})
    assert build(model)(X[:0], LOGITS[:0]).shape == (0, 32)
    # On a GPU, each of the eight has several versions.
    products = [kind for kind in kinds(model) if "matmul" in kind]
    assert products == ["matmul by int4 weights"] * 8 * max(len(products) // 8, 1)


@pytest.mark.parametrize("name", ["gated", "grouped queries"])
def test_the_reference_of_linear_attention(name):
    model, feeds = CASES[name]
    results = Interpreter().run_network(read(model).network, feeds).values()
    for ours, theirs in zip(results, peer(model, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.on_opencl_too
def test_a_state_carries_linear_attention_from_call_to_call():
    model, feeds = linear("gated_delta")
    expected, _ = peer(model, feeds)
    for declared in model.graph.input:
        if declared.name != "x3":
            declared.type.tensor_type.shape.dim[1].dim_param = "length"
    stream = build(model).stream({"x3": "y1"}, {"x3": feeds.pop("x3")})
    parts = [stream.run({name: x[:, part] for name, x in feeds.items()})["y0"] for part in np.s_[:3, 3:3, 3:4, 4:]]
    np.testing.assert_allclose(np.concatenate(parts, 1), expected, rtol=1e-4, atol=1e-5)


TABLES = [np.cos(normal(40, 8)), np.sin(normal(40, 8))]


def grouped(new, past, totals, *others, cache=normal, **attributes):
    """Four heads of 16 share two."""
    batch = len(totals)
    inputs = [normal(batch, new, 64), normal(batch, new, 32), -normal(1, batch, new, 32)[0]]
    inputs += [cache(batch, 2, past, 16), cache(1, batch, 2, past, 16)[0], np.int32(totals) - 1, np.int32(max(totals))]
    inputs += [*TABLES, None, None, *others]
    return microsoft("GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes)


def quantized_cache(new, past, bits, mode):
    scale = steps(*{"PER_TENSOR": [1], "PER_CHANNEL": [1, 2, 1, 16]}[mode]) * 2 ** (9 - bits)
    cache = weights if bits == 8 else lambda *shape: codes(*shape[:-1], 8)
    attributes = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    return grouped(new, past, [new + past], None, scale, scale * 2, cache=cache, **attributes)


def multimodal(x, **attributes):
    return microsoft("MRotaryEmbedding", [x, codes(3, 2, 5, dtype=np.int64, highest=39), *TABLES], **attributes)


ATTENTION = {
    "sinks in a prompt": grouped(5, 0, [5, 5], normal(4), local_window_size=3),
    "sinks in a step": grouped(1, 6, [7, 4], normal(4) * 3),
    "smooth softmax": grouped(3, 4, [7], smooth_softmax=1),
    "int8 prompt": quantized_cache(5, 0, 8, "PER_TENSOR"),
    "int8 step": quantized_cache(1, 6, 8, "PER_CHANNEL"),
    "int4 prompt": quantized_cache(3, 2, 4, "PER_CHANNEL"),
    "int4 step": quantized_cache(1, 6, 4, "PER_TENSOR"),
    "positions in sections": multimodal(normal(2, 5, 32), mrope_section=[2, 3, 3], interleaved=1, num_heads=2),
    "positions in turn": multimodal(normal(2, 3, 5, 16), mrope_section=[4, 2, 2], mrope_layout=1, scale=0.5),
    "positions for part of a head": multimodal(
        normal(2, 5, 64), mrope_section=[3, 3, 2], num_heads=2, rotary_embedding_dim=16
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_agrees_with_onnx_runtime(name):
    assert_agrees(*ATTENTION[name])


@pytest.mark.parametrize(("capacity", "chunks"), [(4, [3, 1, 1, 1, 6, 1]), (7, [9, 1, 1, 1, 1, 3, 1])])
def test_a_windowed_cache_evicts_as_onnx_runtime_does(capacity, chunks):
    model, feeds = grouped(1, capacity, [1], local_window_size=4, sliding_window_cache=1)
    for declared in model.graph.input[:3]:
        declared.type.tensor_type.shape.dim[1].dim_param = "length"
    compiled, session, total = build(model), session_for(model), 0
    for length in chunks:
        total += length
        feeds |= {
            f"x{place}": normal(total, place + 1, length, width)[:1, 0] for place, width in enumerate((64, 32, 32))
        }
        feeds |= {"x5": np.int32([total - 1]), "x6": np.array(total, np.int32)}
        (y, *caches), (expected, *their_caches) = compiled(**feeds), session.run(None, feeds)
        np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-5)
        held = total - (capacity - 3) * max(-((capacity - total) // (capacity - 3)), 0)
        np.testing.assert_allclose(np.array(caches)[..., :held, :], np.array(their_caches)[..., :held, :], atol=1e-5)
        feeds["x3"], feeds["x4"] = caches


@pytest.mark.parametrize(("new", "total"), [(40, 40), (1, 38)])
def test_block_sparse_attention(new, total):
    """ONNX Runtime needs each cache to be updated in place."""
    layouts = [np.int32([[0, 1, 3, 4], [0, 1, 2, 4]]), np.int32([[0, 0, 1, 2], [0, 1, 0, 2]])]
    inputs = [normal(1, new, 128), None, None, normal(1, 2, 48, 16), -normal(1, 2, 48, 16), *layouts]
    inputs += [np.int32(total), np.int32([total]), *TABLES]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    model, feeds = microsoft("SparseAttention", inputs, outputs=3, constant=[5, 6], **attributes)
    y, keys, _ = build(model)(**feeds)
    session = session_for(model)
    binding = session.io_binding()
    values = {name: OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(y, binding.get_outputs()[0].numpy(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(keys[:, :, :total], values["x3"].numpy()[:, :, :total], atol=1e-5)


REFUSED = {
    "a cache of at least 4 rows": grouped(1, 3, [2], local_window_size=4, sliding_window_cache=1),
    "needs a cache of int8": grouped(1, 3, [4], None, steps(1), k_quant_type="PER_TENSOR"),
    "three sections": multimodal(normal(2, 5, 32), mrope_section=[8]),
    "cannot choose 5 of 4 experts": experts(k=5),
    "use_sparse_mixer": experts(k=2, use_sparse_mixer=1),
    "integer weights": quantized_experts(4, 32, quant_type="fp4"),
    "state_window": linear("delta", state_window=2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused(message):
    with pytest.raises((kiln.UnsupportedError, kiln.ModelError), match=f"Node 'node' .*{message}"):
        build(REFUSED[message][0])
