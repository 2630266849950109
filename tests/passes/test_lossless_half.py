"""Weights that fit 16 bits exactly are stored so, and no result changes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln import targets
from tensorkiln.dtypes import BFLOAT16, FLOAT16
from tensorkiln.passes.precision import lossless_half
from tests.frontends.onnx.spelling import normal, parse
from tests.native_targets import native

DEPTH, COLUMNS = 300, 250
LINEAR = f"(float[batch, {DEPTH}] x) => (float[batch, {COLUMNS}] y) {{ y = MatMul(x, w) }}"


def rounded(dtype):
    return normal(DEPTH, COLUMNS).astype(dtype.numpy).astype(np.float32)


def compiled(graph, target=None, **weights):
    return kiln.compile(parse(graph, **weights), device="cpu", target=target, cache=False)


def is_half(model):
    largest = max(span.nbytes for span in model.specializer.executable.artifact.best_variant().weights)
    return largest < 4 * DEPTH * COLUMNS


@pytest.mark.parametrize("target", [each.name for each in native("x86-64", "avx2", "avx512", "aarch64")])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_no_bit_of_a_result_changes(dtype, target, monkeypatch):
    w = rounded(dtype)
    w[0, :4] = -0.0, dtype.limits.largest, 2.0**-24, np.inf if dtype is BFLOAT16 else 0
    half, is_cheap = compiled(LINEAR, target, w=w), dtype is BFLOAT16 or targets.named(target).has_f16_conversion
    monkeypatch.setattr(lossless_half, "half_types", lambda _: ())
    full = compiled(LINEAR, target, w=w)
    assert (is_half(half), is_half(full)) == (is_cheap, False)
    for rows in (0, 1, 5, 13, 70):
        assert_array_equal(half(x := normal(rows, DEPTH)), full(x))


@pytest.mark.parametrize("misfit", [0.1, 2.0**-25, 2.0**-14 - 2.0**-25, 2.0**16, np.nan])
def test_one_value_that_does_not_fit_keeps_the_weight_wide(misfit):
    w = rounded(FLOAT16)
    w[-1, -1] = misfit
    assert not is_half(compiled(LINEAR, w=w))


@pytest.mark.parametrize("scale", [np.float32(0.3), normal(COLUMNS)], ids=["number", "vector"])
def test_a_folded_scale_is_taken_out_again(scale):
    w, x = rounded(BFLOAT16), normal(2, DEPTH)
    model = compiled(LINEAR.replace("y = MatMul(x, w)", "h = MatMul(x, w)  y = Mul(h, s)"), w=w, s=np.asarray(scale))
    assert is_half(model)
    assert_allclose(model(x), x.astype(float) @ w * scale, atol=1e-4)


def test_a_sequence_of_any_length_is_taken_for_few_rows_only_beside_a_kv_cache():
    w, x = rounded(BFLOAT16), f"float[b, n, {DEPTH}] x"
    encoder = f"({x}) => (float[b, n, ?] y) {{ y = MatMul(x, w) }}"
    decoder = f"""({x}, float[b, p, {COLUMNS}] past) => (float[b, ?, ?] present) {{
        y = MatMul(x, w)  present = Concat<axis = 1>(past, y)
    }}"""
    assert [is_half(compiled(graph, w=w)) for graph in (encoder, decoder)] == [False, True]


def test_a_merged_decoder_is_one_too_and_copies_each_cache_once():
    """Each cache has a length of its own, and only the branch that uses them shows that these are equal."""
    caches = f"float[b, p, {COLUMNS}] keys, float[b, p, {COLUMNS}] values"
    decoder = f"""(float[b, n, {DEPTH}] x, {caches}, bool has_past) => (all_keys, all_values, both) {{
        all_keys, all_values, both = If(has_past) <
            then_branch = t() => (k, v, s) {{
                y = MatMul(x, w)  k = Concat<axis = 1>(keys, y)  v = Concat<axis = 1>(values, y)
                s = Concat<axis = 2>(k, v)
            }},
            else_branch = e() => (k, v, s) {{ k = MatMul(x, w)  v = Neg(k)  s = Concat<axis = 2>(k, v) }}>
    }}"""
    model = compiled(decoder, w=(w := rounded(BFLOAT16)))
    feeds = {
        "x": normal(2, 1, DEPTH),
        "keys": normal(2, 3, COLUMNS),
        "values": -normal(2, 3, COLUMNS),
        "has_past": True,
    }
    assert_allclose(model(**feeds)[1], np.concatenate([feeds["values"], feeds["x"] @ w], 1), atol=1e-4)
    assert is_half(model)
    dispatches = model.specializer.executable.runner.program["dispatches"]
    assert all("concat" in each["operators"] for each in dispatches if each["kind"] == "copy")
