"""Kinds of wrong result that other engines have shipped, on every target that this machine runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as kiln
from tensorkiln import targets
from tests.frontends.onnx.spelling import build, floats, normal, one_node, parse

NAN, INF = np.nan, np.inf
TARGETS = [name for name in targets.names() if targets.can_run(targets.named(name))]


# Dot-product instructions matter to integer products alone.
@pytest.fixture(params=[name for name in TARGETS if not name.endswith(("-vnni", "-dotprod"))])
def run(request):
    return lambda model, feeds: build(model, target=request.param)(**feeds)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_the_zeros_of_a_pad_compete_in_a_max_pool(run):
    model = parse(
        "(float[1, 1, 2, 2] x) => (y) { p = Pad(x, pads)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p) }",
        pads=[0, 0, 1, 1] * 2,
    )
    assert_array_equal(run(model, {"x": -np.ones((1, 1, 2, 2), np.float32)}), np.zeros((1, 1, 2, 2)))


@pytest.mark.parametrize("factor", [1.0, 1.702])
@pytest.mark.parametrize(("use", "sign"), [("Identity", 1), ("Neg", -1)])
def test_a_gate_that_is_used_twice(run, factor, use, sign):
    nodes = f"a = Mul(x, c)  s = Sigmoid(a)  y = Mul(x, s)  z = {use}(s)"
    y, z = run(parse(f"(float[37] x) => (y, z) {{ {nodes} }}", c=floats(factor)), {"x": (x := normal(37))})
    gate = 1 / (1 + np.exp(-factor * x))
    assert_allclose([y, z], [x * gate, sign * gate], rtol=1e-5)


def test_a_transpose_that_moves_nothing(run):
    model = parse("(float[4, 4] a, float[4, 4] b) => (y) { t = Transpose<perm = [0, 1]>(a)  y = MatMul(t, b) }")
    a, b = normal(2, 4, 4)
    assert_allclose(run(model, {"a": a, "b": b}), a @ b, atol=1e-5)


def test_a_cast_through_an_integer(run):
    model = parse("(float[2] x) => (y) { i = Cast<to = 6>(x)  y = Cast<to = 9>(i) }")
    assert_array_equal(run(model, {"x": floats([-0.2, 0.2])}), [False, False])


def test_what_only_looks_like_a_layer_norm(run):
    model = parse(
        """(float[4, 4] x) => (y) {
            m = ReduceMean<axes = [-1], keepdims = 0>(x)  d = Sub(x, m)  p = Pow(d, two)
            v = ReduceMean<axes = [-1], keepdims = 0>(p)  e = Add(v, epsilon)  s = Sqrt(e)  y = Div(d, s)
        }""",
        opset=13,
        two=floats(2),
        epsilon=floats(1e-5),
    )
    centered = (x := normal(4, 4)) - x.mean(-1)
    assert_allclose(run(model, {"x": x}), centered / np.sqrt((centered**2).mean(-1) + 1e-5), atol=1e-5)


@pytest.mark.parametrize("order", [[0, 2, 3, 1], [0, 3, 2, 1], [0, 1, 2, 3], [0, 2, 1, 3]], ids=str)
def test_attention_with_keys_in_any_order(run, order):
    model = parse(f"""(float[1, 4, 4, 4] q, float[1, 4, 4, 4] k, float[1, 4, 4, 4] v) => (y) {{
        t = Transpose<perm = {order}>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
    }}""")
    q, k, v = normal(3, 1, 4, 4, 4)
    assert_allclose(run(model, {"q": q, "k": k, "v": v}), softmax(q @ k.transpose(order)) @ v, atol=1e-5)


def test_multiplying_by_zero_keeps_nan(run):
    assert_array_equal(run(*one_node("Mul", [floats([1, INF, NAN]), floats(0)], constant=[1])), [0, NAN, NAN])


def test_layer_norm_of_large_numbers(run):
    y = run(*one_node("LayerNormalization", [floats([40000, 40001, 40002, 40003]), floats([1] * 4)]))
    assert_allclose(y, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)


def test_rms_norm_whose_squares_overflow_fp16(run):
    ones = np.ones(1024, np.float16)
    assert_array_equal(run(*one_node("RMSNormalization", [ones * 10000, ones], opset=23)), ones)


@pytest.mark.parametrize("run", TARGETS, indirect=True)
def test_an_integer_product_does_not_saturate(run):
    inputs = [np.array([[255, 255]], np.uint8), np.array([[127], [127]], np.int8)]
    assert_array_equal(run(*one_node("MatMulInteger", inputs, constant=[1])), [[64770]])


def test_a_fully_masked_row(run):
    q, k, v = normal(3, 1, 2, 2, 8)
    mask = floats([[0, 0], [-INF, -INF]])
    spelled = parse("""(float[1, 2, 2, 8] q, float[1, 2, 2, 8] k, float[1, 2, 2, 8] v, float[2, 2] m) => (y) {
        t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  a = Add(s, m)  p = Softmax(a)  y = MatMul(p, v)
    }""")
    plain = run(spelled, {"q": q, "k": k, "v": v, "m": mask})
    fused = run(*one_node("Attention", [q, k, v, mask], opset=23, scale=1.0))
    assert_allclose(fused[:, :, 0], plain[:, :, 0], atol=1e-5)
    assert np.isnan(plain[:, :, 1]).all()
    assert_array_equal(fused[:, :, 1], 0)


def test_fp16_attention_whose_scores_keep_rising_past_its_range(run):
    q = np.full((1, 1, 3, 16), 100, np.float16)
    k = np.broadcast_to(np.linspace(1, 100, 700)[:, None], (1, 1, 700, 16)).astype(np.float16)
    v = normal(1, 1, 700, 16).astype(np.float16)
    expected = softmax(q.astype(np.float64) @ k.astype(np.float64).mT) @ v
    assert_allclose(run(*one_node("Attention", [q, k, v], opset=23, scale=1.0)), expected, rtol=1e-3)


@pytest.mark.parametrize("dynamic", [[], [1]])
def test_a_product_of_no_terms(run, dynamic):
    assert_array_equal(run(*one_node("MatMul", [normal(4, 0), normal(0, 4)], dynamic=dynamic)), np.zeros((4, 4)))


@pytest.mark.parametrize("constant", [[], [1, 2, 3, 4]])
def test_a_slice_backwards(run, constant):
    assert_array_equal(run(*one_node("Slice", [np.arange(10), [9], [0], [0], [-3]], constant=constant)), [9, 6, 3])


def test_an_average_that_counts_uneven_padding(run):
    ones = np.ones((1, 1, 2, 2), np.float32)
    y = run(*one_node("AveragePool", [ones], kernel_shape=[2, 2], pads=[0, 0, 1, 1], count_include_pad=1))
    assert_array_equal(y[0, 0], [[1, 0.5], [0.5, 0.25]])


def test_functions_at_their_extremes(run):
    model = parse(
        """(float[3] x) => (a, b, c, d, e, f) {
            a = Softplus(x)  b = Tanh(x)  c = Relu(x)  d = Max(x, one)  e = Max(one, x)  f = Clip(x, zero, one)
        }""",
        zero=floats(0),
        one=floats(1),
    )
    softplus, tanh, *others = run(model, {"x": floats([200, 1e-8, NAN])})
    assert softplus[0] == 200
    assert tanh[1] == pytest.approx(1e-8, rel=1e-6, abs=0)
    assert np.isnan([y[2] for y in (softplus, tanh, *others)]).all()


@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
def test_an_index_past_the_end_is_an_error(run, index):
    with pytest.raises(kiln.InputError, match=f"node.*index {index}"):
        run(*one_node("Gather", [normal(4, 3), [0, index]]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_never_traps(run, dtype):
    lowest = np.iinfo(dtype).min
    inputs = [np.array([7, lowest, -7], dtype), np.array([0, -1, 2], dtype)]
    assert_array_equal(run(*one_node("Div", inputs)), [0, lowest, -3])
    assert_array_equal(run(*one_node("Mod", inputs)), [0, 0, 1])


@pytest.mark.parametrize(
    ("spectrum", "phase"), [("DFT<onesided = 1>(x)", np.pi), ("Concat<axis = 2>(x, zeros)", -np.pi)]
)
def test_the_exported_phase_of_a_negative_first_bin_is_pi(spectrum, phase):
    """Outside a spectrum, the file's own -π stands."""
    model = parse(
        f"""(float[n, 20, 1] x) => (y) {{
            z = {spectrum}  re = Gather<axis = 2>(z, first)  im = Gather<axis = 2>(z, second)
            slope = Div(im, re)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
            is_above = Greater(im, zero)  turned = Where(is_above, up, down)
            is_left = Less(re, zero)  y = Where(is_left, turned, angle)
        }}""",
        first=0,
        second=1,
        pi=floats(np.pi),
        zero=floats(0),
        zeros=np.zeros((2, 20, 1), np.float32),
    )
    assert_allclose(build(model)(normal(2, 20, 1) - 5)[:, 0], [phase] * 2, rtol=1e-6)
