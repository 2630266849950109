"""`precision="int16"`."""

import numpy as np
import onnx.reference
import pytest

import tensorkiln as kiln
from tensorkiln import ops, targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.graph import Interpreter, add_node
from tensorkiln.ops.quantized.int16 import Int16MatMul, QuantizeRowsInt16, quantize_filters
from tests.frontends.onnx.test_quantized_files import launches, model_of, products
from tests.library.networks import network_of, random

on_x86 = pytest.mark.skipif(targets.host().architecture != "x86-64", reason="int16 needs x86")


def dense(weights):
    depth, columns = weights.shape
    return model_of(f"net (float[N, {depth}] x) => (float[N, {columns}] y) {{ y = MatMul(x, w) }}", w=weights)


def pointwise(weights):
    """The same as a convolution, whose kernel quantises its own rows."""
    depth, columns = weights.shape
    return model_of(
        f"""net (float[N, {depth}] x) => (float[N, {columns}] y) <int64[1] last = {{2}}> {{
            pixels = Unsqueeze(x, last)
            features = Conv<pads = [0, 1], strides = [2]>(pixels, w)
            y = Squeeze(features, last)
        }}""",
        w=np.ascontiguousarray(weights.T[..., None]),
    )


def compiled(model):
    assert all(kind.startswith("int16") for kind in products(model, precision="int16"))
    return kiln.compile(model, precision="int16", cache=False)


@on_x86
@pytest.mark.parametrize("layer", [dense, pointwise])
def test_rows_and_filters_of_any_size_keep_their_own_precision(layer):
    weights = random(512, 512)
    weights[:, 3], weights[:, 4] = 0, weights[:, 4] * 1e-9
    x = random(9, 512) * np.float32([[1], [1e-25], [1e30], [0], [1], [1], [1], [1], [1]])
    x[4, 9], x[5, 511], x[6, 7], x[7, 0] = 1e4, np.nan, np.inf, -np.inf
    model = compiled(layer(weights))
    y, expected = model(x), x[:5].astype(float) @ weights
    assert all(1e-6 < relative_error(y[row], expected[row]) < 3e-4 for row in (0, 1, 2, 4))
    assert np.all(np.abs(y[:5, 4] - expected[:, 4]) <= 2e-12 * np.abs(expected).mean(1))
    assert not y[3].any()
    assert not y[:5, 3].any()
    assert np.isnan(y[5:8]).all()
    np.testing.assert_array_equal(model(x[8:]), y[8:])
    assert model(x[:0]).shape == (0, 512)


@on_x86
@pytest.mark.parametrize("layer", [dense, pointwise])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_an_extreme_weight_changes_only_its_own_filter(layer, bad):
    weights, x = random(256, 512), random(3, 256)
    weights[5, 7] = bad
    y, expected = compiled(layer(weights))(x), x.astype(float) @ weights
    assert relative_error(np.delete(y, 7, 1), np.delete(expected, 7, 1)) < 3e-4
    assert relative_error(y[:, 7], expected[:, 7]) < 1e-3 if np.isfinite(bad) else np.isnan(y[:, 7]).all()


@on_x86
@pytest.mark.parametrize("depth", [129, 4096, 50_001])
def test_a_row_that_equals_a_filter_cannot_overflow(depth):
    """There the Cauchy-Schwarz bound is reached, and constant ones round all in one direction."""
    rows = np.stack([np.ones(depth), -np.ones(depth), np.abs(random(depth)), random(depth)]).astype(np.float32)
    weights = np.tile(rows.T, (1, 64))
    assert relative_error(compiled(dense(weights))(rows), rows.astype(float) @ weights) < 5e-3


@on_x86
@pytest.mark.parametrize("depth", [255, 2400])
def test_a_weight_that_is_an_input(depth):
    def linear(rows):
        graph = f"net (float[{rows}, {depth}] x, float[130, {depth}] w) => (float[{rows}, 130] y)"
        return model_of(graph + "{ y = Gemm<transB = 1>(x, w) }")

    x, weights = random(70, depth), random(130, depth)
    x[:, 2:6], weights[:, 2:6] = 100, -100
    assert 1e-6 < relative_error(compiled(linear(70))(x, weights), x.astype(float) @ weights.T) < 3e-4
    assert "too few rows" in launches(linear(8), precision="int16")[0].remarks[0]


def block(returned):
    return model_of(
        f"""net (float[N, 256] x) => (float[N, 256] y) {{
            normal = LayerNormalization(x, gain, shift)
            doubled = Relu({returned})
            product = MatMul(normal, w)
            y = Add(product, doubled)
        }}""",
        gain=random(256),
        shift=random(256, seed=1),
        w=random(256, 256) / 16,
    )


@on_x86
@pytest.mark.parametrize("residual", ["x", "normal"])
def test_a_norm_quantises_its_own_rows(residual):
    model, x = block(residual), random(11, 256) + 3
    assert [step.kind for step in launches(model, precision="int16")] == ["quantizing norm", "int16 matmul"]
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})
    assert relative_error(compiled(model)(x), expected) < 3e-4
    assert kiln.compare(model, {"x": x}, precision="int16").ok


@on_x86
def test_masked_keys_take_no_precision_from_the_others():
    model = model_of(
        """net (float[2, 70, 64] q, float[2, 64, 90] k, float[2, 90, 64] v, bool[90] mask) => (float[2, 70, 64] y) {
            scores = MatMul(q, k)
            masked = Where(mask, scores, lowest)
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }""",
        lowest=np.float32(-np.inf),
    )
    assert launches(model, precision="int16")[-1].kind == "int16 attention"
    attend = kiln.compile(model, precision="int16", cache=False)
    q, k, v, mask = random(2, 70, 64) / 8, random(2, 64, 90), random(2, 90, 64), np.arange(90) % 7 != 0
    plain = attend(q, k, v, mask)
    assert 1e-6 < relative_error(plain, kiln.compile(model, cache=False)(q, k, v, mask)) < 4e-4
    k[..., ~mask], v[:, ~mask] = 1e20, 1e20
    np.testing.assert_array_equal(attend(q, k, v, mask), plain)
    q[0, 3, 1], v[1, 1, 5] = np.inf, np.nan
    spoiled = np.isnan(attend(q, k, v, mask))
    assert np.flatnonzero(spoiled[0].any(-1)).tolist() == [3]
    assert spoiled[1, :, 5].all()


@pytest.mark.parametrize("target", ["aarch64-i8mm", "opencl:dg2"])
def test_a_target_with_no_such_products_stays_in_float_and_says_so(target, command, tmp_path):
    onnx.save(dense(random(256, 256)), path := tmp_path / "m.onnx")
    printed = " ".join(command("inspect", path, "--precision", "int16", "--target", target).out.split())
    assert "in float, because this target has no dot products of 16-bit integers" in printed


def test_a_layer_that_would_not_gain_says_why():
    for shape, reason in ((32, 32), "it is too small to gain"), ((4096, 4), "it sums too little to pay for converting"):
        (step,) = launches(dense(random(*shape)), "avx512-vnni", "int16")
        assert (step.kind, step.remarks) == ("matmul", (f"in float, because {reason}",))


def test_the_expansions_agree_with_the_references():
    x, weights = random(5, 38), random(38, 7)

    def both():
        quantizer = QuantizeRowsInt16(ops.Normalize((1,), 1e-5), keeps_floats=True)
        inputs = [ops.constant(each) for each in (x, x + 2, x - 1)]
        _, codes, pairs, _ = fused = add_node(quantizer, *inputs).outputs
        operands = codes, quantize_filters(ops.constant(weights))[0], pairs
        return [
            *fused,
            ops.apply(Int16MatMul(), *operands),
            *quantizer.expand(*inputs),
            Int16MatMul().expand(*operands),
        ]

    results = list(Interpreter().run_network(network_of(both), {}).values())
    for reference, expansion in zip(results[:5], results[5:], strict=True):
        assert relative_error(expansion, reference) < 1e-4
