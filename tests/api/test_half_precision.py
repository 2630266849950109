"""`precision="fp16"` and `"bf16"`: what is narrow and what is not, and tensors that overflow."""

import json
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import tensorkiln as kiln
from tensorkiln import cli, pipeline, targets
from tensorkiln.diagnostics.benchmark import relative_error
from tests.native_targets import native

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TARGETS = [target.name for target in native("x86-64", "avx2", "avx512", "aarch64")]
#: A few of each type's own steps.
TOLERANCES = {"fp16": 2e-3, "bf16": 1.6e-2}


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def layer(*shape):
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return normal(*shape, scale=fan_in**-0.5)


def parse(graph, **weights):
    """Each node is named after its result."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> model {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def stored(model):
    """The type of each tensor that a dispatch writes."""
    return {
        x["name"]: x["dtype"]
        for each in model.specializer.executable.runner.program["dispatches"]
        for x in each["writes"]
    }


def convolutional():
    graph = """(float[n, 3, h, w] x) => (float[n, 24, ?, ?] y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, w1)
        winograd = Conv<pads = [1, 1, 1, 1]>(first, w2)
        normal = GroupNormalization<num_groups = 8>(winograd, ones, ones)
        depthwise = Conv<pads = [2, 2, 2, 2], group = 64>(normal, w3)
        sum = Add(depthwise, first)
        strided = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(sum, w4)
        y = Conv(strided, w5)
    }"""
    shapes = [(64, 3, 3, 3), (64, 64, 3, 3), (64, 1, 5, 5), (41, 64, 3, 3), (24, 41, 1, 1)]
    weights = {f"w{number}": layer(*shape) for number, shape in enumerate(shapes, 1)}
    return parse(graph, ones=np.ones(64, np.float32), **weights), {"x": normal(2, 3, 13, 18)}


def transformer():
    graph = """(int64[n, t] ids, float[n, 1, t] mask) => (float[n, t, 64] y) {
        embedded = Gather(table, ids)
        normal = LayerNormalization(embedded, ones)
        queries = MatMul(normal, wq)
        keys = Transpose<perm = [0, 2, 1]>(normal)
        scores = MatMul(queries, keys)
        scaled = Mul(scores, eighth)
        hidden = Mul(mask, lowest)
        masked = Add(scaled, hidden)
        weights = Softmax(masked)
        mixed = MatMul(weights, normal)
        residual = Add(mixed, embedded)
        wide = MatMul(residual, w1)
        active = Gelu(wide)
        narrow = MatMul(active, w2)
        y = Add(narrow, residual)
    }"""
    weights = {"table": normal(500, 64), "wq": layer(64, 64), "w1": layer(64, 700), "w2": layer(700, 64)}
    numbers = {"eighth": np.float32(0.125), "lowest": np.finfo(np.float32).min, "ones": np.ones(64, np.float32)}
    feeds = {"ids": np.arange(106).reshape(2, 53) * 4, "mask": np.float32(normal(2, 1, 53) > 1)}
    return parse(graph, **weights, **numbers), feeds


def growing(dtype=np.float32):
    """`first` and `second` grow with the input, and the norm takes that back."""
    name = "float" if dtype is np.float32 else "float16"
    graph = f"""({name}[n, 64] x) => ({name}[n, 64] y) {{
        first = MatMul(x, w1)
        second = MatMul(first, w2)
        normal = LayerNormalization(second, ones)
        third = MatMul(normal, w3)
        y = MatMul(third, w4)
    }}"""
    weights = {"w1": 100 * layer(64, 80), "w2": layer(80, 72), "w3": layer(72, 96), "w4": layer(96, 64)}
    return parse(graph, ones=np.ones(72, dtype), **{key: array.astype(dtype) for key, array in weights.items()})


QUIET, LOUD = normal(5, 64), normal(5, 64, scale=2000)


@pytest.fixture(scope="module")
def loud_result():
    return kiln.compile(growing())(LOUD)


@pytest.fixture
def file(tmp_path):
    onnx.save(growing(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def warns_of(*names):
    listed = ", ".join(f"'{name}'" if name == "w" else f"'{name}' of 'make_{name}'" for name in names)
    return pytest.warns(RuntimeWarning, match=f"kept in fp32: {listed}.$")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("network", "narrow"),
    [(convolutional, {"first", "winograd", "sum", "strided"}), (transformer, {"residual", "active"})],
)
def test_weights_and_activations_are_narrow_and_the_result_is_close(network, narrow, precision, target):
    source, feeds = network()
    exact, model = kiln.compile(source), kiln.compile(source, precision=precision, target=target)
    result = model.run(feeds)["y"]
    assert (model.inputs, model.outputs) == (exact.inputs, exact.outputs)
    assert 1e-5 < relative_error(result, exact.run(feeds)["y"]) < TOLERANCES[precision]
    assert {stored(model)[name] for name in narrow} == {"float16" if precision == "fp16" else "bfloat16"}
    source_bytes = sum(len(weight.raw_data) for weight in source.graph.initializer)
    assert sum(span.nbytes for span in model.specializer.executable.runner.variant.weights[:-1]) < 0.65 * source_bytes


def storing(source, precision):
    """Compiled for a target that has no bf16 products, so that only storing rounds."""
    return kiln.compile(source, precision=precision, target=targets.baseline(targets.host()).name)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_what_is_fused_is_not_rounded(precision):
    graph = """(float[n, 64] x) => (float[n, 64] y) {
        product = MatMul(x, w)  huge = Mul(product, product)  biased = Add(huge, bias)  y = Sqrt(biased)
    }"""
    source = parse(graph, w=np.round(normal(64, 64)), bias=abs(normal(64, scale=1e6)))
    np.testing.assert_array_equal(storing(source, precision)(LOUD), storing(source, None)(LOUD))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_positions_and_timesteps_are_not_rounded(precision):
    graph = """(float[n, 1] time) => (float[n, 64] y) {
        angles = MatMul(time, frequencies)  waves = Sin(angles)  y = MatMul(waves, w)
    }"""
    source = parse(graph, frequencies=abs(normal(1, 64)), w=np.round(normal(64, 64)))
    time = np.float32([[999], [4097], [70001]])
    np.testing.assert_array_equal(storing(source, precision)(time), storing(source, None)(time))
    # Products of bf16 round the waves, but a rounded angle would give another wave altogether.
    assert relative_error(kiln.compile(source, precision=precision)(time), kiln.compile(source)(time)) < 3e-3


def test_statistics_and_masked_scores_stay_wide():
    graph = """(float[n, 64] x, float[n, 64] mask) => (float[n, 64] y, float[n, 64] z) {
        product = MatMul(x, w)  squares = Mul(product, product)  energy = ReduceSum(squares, last)
        y = Div(product, energy)
        hidden = Mul(mask, lowest)  masked = Add(product, hidden)  z = Softmax(masked)
    }"""
    source = parse(graph, w=layer(64, 64), last=[1], lowest=np.float32(-1e9))
    model, feeds = kiln.compile(source, precision="fp16"), {"x": 100 * QUIET, "mask": np.float32(QUIET > 0)}
    assert relative_error(model.run(feeds)["y"], kiln.compile(source).run(feeds)["y"]) < TOLERANCES["fp16"]
    assert stored(model) | {
        "product": "float16",
        "squares": "float32",
        "energy": "float32",
        "masked": "float32",
    } == stored(model)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_beyond_the_range_stay_wide(scale):
    source = parse("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64, scale=scale))
    with warns_of("w"):
        model = kiln.compile(source, precision="fp16")
    np.testing.assert_array_equal(model(QUIET), kiln.compile(source)(QUIET))


@pytest.mark.parametrize("target", TARGETS)
def test_an_overflow_in_a_run_widens_all_that_overflows_at_once(target, loud_result):
    model = kiln.compile(growing(), precision="fp16", target=target, cache=False)
    model(QUIET)
    assert stored(model)["first"] == "float16"
    with warns_of("first", "second") as caught:
        assert relative_error(model(LOUD), loud_result) < TOLERANCES["fp16"]
    assert len(caught) == 1
    assert [stored(model)[name] for name in ("first", "second", "third")] == ["float32", "float32", "float16"]


def test_the_largest_numbers_of_fp16_infinities_and_nans_are_no_overflow():
    graph = "(float[n, 2] x) => (float[n, 2] y) { kept = MatMul(x, w)  y = Softmax(kept) }"
    model = kiln.compile(parse(graph, w=np.float32([[1, 0.5], [1, 2]])), precision="fp16", cache=False)
    model(np.float32([[65519, 0], [-65519, 0], [np.inf, 0], [-np.inf, 0], [np.nan, 0]]))
    with warns_of("kept"):
        np.testing.assert_array_equal(model(np.float32([[-65520, 0], [np.inf, 0]])), [[0, 1], [np.nan, np.nan]])


@pytest.mark.parametrize("target", [None, "aarch64-macos"])
@pytest.mark.parametrize("examples", [(LOUD,), {"x": LOUD / 20}], ids=["beyond", "near"])
def test_examples_find_the_tensors_before_any_run(examples, target):
    with warns_of("first", "second"):
        kiln.compile(growing(), precision="fp16", example_inputs=examples, target=target, cache=False)


def test_the_cache_and_an_artifact_keep_the_choice(file, loud_result, monkeypatch, capsys):
    model = kiln.compile(file, precision="fp16", example_inputs=(QUIET,))
    with warns_of("first", "second"):
        model(LOUD)
    model.save(file.with_suffix(".kiln"))

    monkeypatch.delattr(pipeline, "build")
    with warns_of("first", "second"):
        cached = kiln.compile(file, precision="fp16", example_inputs=(QUIET,))
    for each in (cached, kiln.load(file.with_suffix(".kiln"))):
        assert relative_error(each(LOUD), loud_result) < TOLERANCES["fp16"]
    for options in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["inspect", str(file.with_suffix(".kiln")), *options])
    text, _, document = capsys.readouterr().out.partition("{")
    assert "in fp32     'second' of 'make_second', for which fp16 has too little range" in text
    assert json.loads("{" + document)["kept_wide"] == {"first": "make_first", "second": "make_second"}


def test_with_no_source_an_overflow_is_an_error_that_names_the_tensor(file):
    model = kiln.compile(file, precision="fp16")
    model.save(file.with_suffix(".kiln"))
    file.unlink()
    for each, remedy in ((kiln.load(file.with_suffix(".kiln")), "example_inputs"), (model, "has changed or gone")):
        with pytest.raises(kiln.InputError, match=f"(?s)Node 'make_first' stores 'first' as fp16.*{remedy}"):
            each(LOUD)
        assert np.isfinite(each(QUIET)).all()


@pytest.mark.on_opencl_too
def test_a_stream_keeps_its_state_through_an_overflow():
    graph = """(float[n, 64] x, float[t, 64] past) => (float[?, 64] present) {
        first = MatMul(x, w)  second = MatMul(first, w)  present = Concat<axis = 0>(past, second)
    }"""
    source = parse(graph, w=normal(64, 64, scale=10))
    streams = [kiln.compile(source, precision=each, cache=False).stream({"past": "present"}) for each in (None, "fp16")]
    with pytest.warns(RuntimeWarning, match="'first'"):
        exact, narrow = ([each.run({"x": x}, ["present"]) for x in (QUIET, LOUD, QUIET)][-1] for each in streams)
    for rows in (slice(5), slice(5, 10), slice(10, None)):
        assert relative_error(narrow["present"][rows], exact["present"][rows]) < TOLERANCES["fp16"]


def test_an_overflow_inside_a_loop():
    graph = """(float[n, 64] x) => (float[n, 64] y) {
        start = MatMul(x, w)
        y = Loop(turns, , start) <body = turn(int64 i, bool go, float[n, 64] state) => (bool on, float[n, 64] next) {
            on = Identity(go)  inner = MatMul(state, w)  outer = MatMul(inner, w)  next = Add(outer, start)
        }>
    }"""
    source = parse(graph, w=normal(64, 64), turns=np.int64(4))
    with pytest.warns(RuntimeWarning, match="'inner'"):
        result = kiln.compile(source, precision="fp16", cache=False)(QUIET)
    assert relative_error(result, kiln.compile(source)(QUIET)) < TOLERANCES["fp16"]


def test_a_model_saved_in_fp16_overflows_as_written_but_not_under_precision(loud_result):
    source, feeds = growing(np.float16), {"x": LOUD.astype(np.float16)}
    plain = kiln.compile(source)
    assert np.isnan(plain.run(feeds)["y"]).all()
    assert plain.trace(feeds).first_bad.node == "make_first"
    with warns_of("first", "second"):
        result = kiln.compile(source, precision="fp16").run(feeds)["y"]
    assert result.dtype == np.float16
    assert relative_error(result, loud_result) < TOLERANCES["fp16"]


def test_the_diagnostics_watch_the_code_that_is_left_after_widening():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        assert kiln.compare(growing(), {"x": LOUD}, precision="fp16").ok
        assert kiln.compile(growing(), precision="fp16", cache=False).trace({"x": LOUD}).first_bad is None


def test_bf16_has_the_range_of_fp32(loud_result):
    assert relative_error(kiln.compile(growing(), precision="bf16")(LOUD), loud_result) < TOLERANCES["bf16"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_16_bit_kv_cache_is_not_widened(precision):
    source = parser.parse_model("""<ir_version: 11, opset_import: ["": 24]>
        step (float16[1, 2, 1, 8] x, float16[1, 2, p, 8] k, float16[1, 2, p, 8] v) => (y, all_k, all_v) {
            y, all_k, all_v = Attention(x, x, x, "", k, v)
        }""")
    feeds = {name: normal(1, 2, length, 8).astype(np.float16) for name, length in (("x", 1), ("k", 5), ("v", 5))}
    model = kiln.compile(source, precision=precision)
    assert relative_error(model.run(feeds)["y"], kiln.compile(source).run(feeds)["y"]) < 1e-2
    assert [each.kind for each in model.profile(feeds, seconds=0.01).dispatches][:2] == ["copy", "copy"]
