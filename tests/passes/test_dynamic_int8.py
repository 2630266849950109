"""`precision="int8"`."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import pipeline, targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tests.frontends.onnx.test_quantized_files import launches, model_of, products
from tests.native_targets import native
from tests.ops.single_node import normal

TARGETS = [target.name for target in native("avx2", "avx512", "avx512-vnni", "aarch64-dotprod")]


def dense(weights):
    return model_of("net (float[N, 512] x) => (float[N, 512] y) { y = MatMul(x, w) }", w=weights)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_and_channels_of_any_size_keep_their_own_precision(target):
    weights, x = normal(512, 512), normal(7, 512) * np.float32([[1], [1e-20], [1e20], [0], [1], [1], [1]])
    weights[:, 3], x[4], x[5, 100], x[6, 7] = 0, np.abs(x[4]) + 1, np.nan, np.inf
    weights[:, 4] *= 1e-9
    model = kiln.compile(dense(weights), precision="int8", target=target, cache=False)
    y, expected = model(x), x[:5].astype(float) @ weights
    assert all(1e-4 < relative_error(y[row], expected[row]) < 0.015 for row in (0, 1, 2, 4))
    assert np.all(np.abs(y[:5, 4] - expected[:, 4]) <= 0.05 * 1e-9 * np.abs(expected).mean(1))
    assert not y[3].any()
    assert not y[:5, 3].any()
    assert np.isnan(y[5]).all()
    assert not np.isfinite(y[6]).any()
    np.testing.assert_array_equal(model(x[:1]), y[:1])
    assert model(x[:0]).shape == (0, 512)


def convolutional():
    return model_of(
        """net (float[N, 3, H, W] x) => (float[N, 256, ?, ?] y) {
            a = Conv(x, first)
            b = Conv<strides = [2, 2], pads = [1, 0, 1, 2]>(a, strided)
            c = Conv<group = 256>(b, depthwise)
            y = Conv(c, pointwise)
        }""",
        first=normal(64, 3, 3, 3),
        strided=normal(256, 64, 3, 3),
        depthwise=normal(256, 1, 2, 2),
        pointwise=normal(256, 256, 1, 1),
    )


def test_convolutions_are_quantised_window_by_window():
    x = normal(2, 3, 12, 15) * np.float32([1, 1e-4]).reshape(2, 1, 1, 1)
    model = convolutional()
    exact, quantized = (kiln.compile(model, precision=each, cache=False)(x) for each in (None, "int8"))
    assert max(map(relative_error, quantized, exact)) < 0.03


def test_what_stays_in_float_says_why():
    steps = launches(convolutional(), target="avx512-vnni", precision="int8")
    reasons = {step.kind: step.remarks[0] for step in steps if "conv" in step.kind}
    assert reasons == {
        "conv": "in float, because it is too small to gain",
        "depthwise conv": "in float, because each of its groups sums too little to pay for quantising its input",
    }
    assert [step.kind for step in steps].count("int8 matmul") == 2


def test_a_model_with_almost_nothing_to_gain_keeps_its_precision():
    graph = """net (float[N, 512, H, W] x) => (float[N, ?, ?, ?] y) {
        a = Conv(x, first)
        b = Conv(a, second)
        c = Conv(b, third)
        d = Conv(c, fourth)
        e = Conv(d, fifth)
        y = Conv(e, pointwise)
    }"""
    squares = dict.fromkeys(("first", "second", "third", "fourth", "fifth"), normal(512, 512, 3, 3))
    slight, ample = (model_of(graph, **squares, pointwise=normal(filters, 512, 1, 1)) for filters in (256, 512))
    assert products(ample, target="avx2", precision="int8")[-1] == "int8 matmul"
    last = [step for step in launches(slight, "avx2", "int8") if "conv" in step.kind or "matmul" in step.kind][-1]
    assert last.kind == "conv"
    assert "all the layers that would gain are under 5% of the model" in last.remarks[0]


def test_a_wide_head_gains_on_small_inputs_however_large_they_may_be():
    model = model_of(
        """net (float[N, 64, H, W] x) => (float[N, 4096] y) {
            a = Conv(x, square)
            b = GlobalMaxPool(a)
            c = Flatten(b)
            y = MatMul(c, head)
        }""",
        square=normal(512, 64, 3, 3),
        head=normal(512, 4096),
    )
    assert products(model, target="avx2", precision="int8") == ["winograd conv", "int8 matmul"]


def test_a_target_with_slow_integers_only_stores_its_weights_so():
    model = dense(normal(512, 512))
    assert products(model, target="aarch64", precision="int8") == ["matmul by int8 weights"]
    assert [step.kind for step in launches(model, "aarch64-dotprod", "int8")] == ["quantize rows", "int8 matmul"]


def test_without_vnni_weights_are_scaled_for_the_quicker_step():
    options = CompileOptions([targets.named("avx2")], precision="int8")
    assert "pmaddubsw" in pipeline.stage_text(Source.of(dense(normal(512, 512))), options, "asm")


def test_the_cache_keeps_the_precisions_apart(tmp_path):
    onnx.save(dense(normal(512, 512)), path := tmp_path / "m.onnx")
    x = normal(1, 512)
    assert not np.array_equal(kiln.compile(path)(x), kiln.compile(path, precision="int8")(x))


def test_a_sum_too_long_for_int32_is_right():
    weights = np.ones((70_000, 128), np.float32)
    weights[0] = 0
    model = model_of("net (float[N, 70000] x) => (float[N, 128] y) { y = MatMul(x, w) }", w=weights)
    y = kiln.compile(model, precision="int8", cache=False)(np.ones((1, 70_000), np.float32))
    np.testing.assert_allclose(y, 69_999, rtol=1e-2)
