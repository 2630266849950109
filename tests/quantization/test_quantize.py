"""`kiln.quantize`: what it writes, what it leaves in float, and what it refuses."""

import pickle
import tracemalloc

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.quantization import result as results
from tensorkiln.quantization.accuracy import OutputErrors
from tensorkiln.quantization.float_model import FloatModel
from tensorkiln.quantization.observers import HistogramObserver
from tests.frontends.onnx.spelling import build, parse
from tests.frontends.onnx.test_quantized_files import launches
from tests.quantization.float_models import (
    TARGET,
    assert_close,
    dense,
    fates,
    in_onnxruntime,
    named,
    quantize,
    residual,
    samples,
    weights,
)

pytestmark = pytest.mark.usefixtures("cache_folder")


def one_product(matrix):
    return named(
        parse(f"(float[N, {len(matrix)}] x) => (float[N, {matrix.shape[1]}] y) {{ y = MatMul(x, w) }}", w=matrix)
    )


def test_a_convolutional_network_stays_in_eight_bits_in_both_engines(tmp_path):
    model = residual()
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    result = quantize(model, iter(samples(2, 32, 8, 8)))
    assert result.ok
    assert fates(result) == dict.fromkeys("aeghy", "int8")
    assert all(0 < layer.error < 0.03 and layer.harm is None for layer in result.layers)
    assert_close(model, result, samples(3, 32, 10, 6, seed=1)[0], 0.03)

    result.save(tmp_path / "int8.onnx")
    onnx.checker.check_model(tmp_path / "int8.onnx", full_check=True)
    assert kiln.compile(tmp_path / "int8.onnx").metadata == {"labels": "a,b"}
    assert (tmp_path / "int8.onnx").stat().st_size < model.ByteSize() / 2
    in_onnxruntime(result.model, tmp_path / "fused.onnx")
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert [fused.count(kind) for kind in ("QLinearConv", "QGemm", "QuantizeLinear", "DequantizeLinear")] == [
        4,
        1,
        1,
        0,
    ]
    kinds = [step.kind for step in launches(result.model, TARGET) if "conv" in step.kind or "matmul" in step.kind]
    assert len(kinds) == 5
    assert all("int8" in kind for kind in kinds)


@pytest.mark.parametrize("seed", ["<seed = 1.0>", ""])
def test_random_numbers_are_not_taken_for_error(seed):
    graph = f"""(float[N, 256] x) => (float[N, 256] y) {{
        h = MatMul(x, w)
        noise = RandomNormalLike{seed}(h)
        y = Add(h, noise)
    }}"""
    result = quantize(named(parse(graph, w=weights(256, 256))), samples(64, 256))
    assert fates(result) == {"h": "int8"}
    assert result.errors["y"] < 0.02


@pytest.mark.parametrize("opset", [9, 11])
def test_an_old_file_is_upgraded(opset):
    model = residual(opset)
    model.ir_version = 3
    model.graph.input.extend(onnx.helper.make_tensor_value_info(x.name, 1, x.dims) for x in model.graph.initializer)
    result = quantize(model, samples(1, 32, 6, 6))
    onnx.checker.check_model(result.model, full_check=True)
    assert [port.name for port in result.model.graph.input] == ["x"]
    assert set(fates(result).values()) == {"int8"}
    assert_close(model, result, samples(1, 32, 6, 6, seed=1)[0], 0.03)


def test_weights_in_other_files_and_layers_in_functions(tmp_path, monkeypatch):
    function = '<domain: "local", opset_import: ["": 21]> layer (a, w) => (c) { b = MatMul(a, w) c = Tanh(b) }'
    graph = "(float[N, 64] x) => (float[N, 64] y) { h = local.layer(x, w) y = local.layer(h, w) }"
    model = parse(graph, functions=function, w=weights(64, 64))
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True)
    result = quantize(tmp_path / "m.onnx", samples(16, 64))
    assert [layer.precision for layer in result.layers] == ["int8", "int8"]
    monkeypatch.setattr(results, "_MAX_EMBEDDED_BYTES", 0)
    result.save(tmp_path / "int8.onnx")
    assert (tmp_path / "int8.onnx.data").stat().st_size == 2 * 64 * 64
    (feeds,) = samples(5, 64, count=1, seed=1)
    assert relative_error(kiln.compile(tmp_path / "int8.onnx")(**feeds), build(model)(**feeds)) < 0.03


def test_smoothquant_migrates_outlier_channels():
    gain, shift = np.ones(64), np.zeros(64)
    gain[[3, 40]], shift[7] = 100, 50
    model = one_product(weights(64, 64) / gain[:, None].astype(np.float32))
    result = quantize(model, samples(64, 64, gain=gain, shift=shift))
    assert result.layers[0].smoothed
    (feeds,) = samples(64, 64, count=1, seed=1, gain=gain, shift=shift)
    actual, expected = build(result.model)(**feeds), build(model)(**feeds)
    # With one scale for all channels, the quiet ones would get a code or two.
    assert relative_error(actual - expected.mean(0), expected - expected.mean(0)) < 0.06


def test_few_rows_leave_room_for_louder_inputs():
    model, calibration = one_product(weights(64, 64)), samples(4, 64, count=4)
    louder = {"x": calibration[0]["x"] * np.float32(1.4)}
    assert_close(model, quantize(model, calibration), louder, 0.02)


def test_the_bias_makes_up_for_weights_that_all_round_one_way():
    filters = np.full((64, 64, 1), 0.4 / 127, np.float32)
    filters[:, 0] = 1
    model = named(parse("(float[1, 64, T] x) => (float[1, 64, T] y) { y = Conv(x, w) }", w=filters))
    result = quantize(model, samples(1, 64, 200, gain=0.1, shift=1))
    assert_close(model, result, samples(1, 64, 50, seed=1, gain=0.1, shift=1)[0], 0.01)


def fragile():
    """The middle layer takes the difference of two channels that are nearly equal."""
    graph = """(float[N, 64] x) => (float[N, 64] y) {
        a = MatMul(x, w1)
        twice = Concat<axis = 1>(a, a)
        zeros = Sub(x, x)
        small = Concat<axis = 1>(x, zeros)
        b = Mul(small, tiny)
        c = Add(twice, b)
        d = MatMul(c, w2)
        e = Add(d, a)
        y = MatMul(e, w3)
    }"""
    difference = np.concatenate([np.eye(64), -np.eye(64)]).astype(np.float32) * 1000
    return named(parse(graph, w1=weights(64, 64), w2=difference, w3=weights(64, 64, seed=1), tiny=np.float32(0.001)))


def test_the_most_sensitive_layer_alone_goes_back_to_float():
    result = quantize(fragile(), samples(32, 64), max_error=0.05)
    assert fates(result) == {"a": "int8", "d": "float", "y": "int8"}
    assert "budget" in result.layers[1].reason
    assert result.layers[1].harm > 0.5 > 0.05 > result.layers[0].harm
    assert result.errors["y"] <= 0.05
    assert_close(fragile(), result, samples(32, 64, seed=1)[0], 0.05)


def test_a_metric_can_be_the_budget():
    (feeds,) = samples(200, 64, count=1, seed=1)
    labels = build(fragile())(**feeds).argmax(1)

    def accuracy(model):
        return (model(**feeds).argmax(1) == labels).mean()

    result = quantize(fragile(), samples(32, 64), metric=accuracy, max_drop=0.1)
    assert fates(result) == {"a": "int8", "d": "float", "y": "int8"}
    assert result.drop == pytest.approx(1 - accuracy(build(result.model)))
    assert result.drop <= 0.1


def test_the_error_is_that_on_the_samples_set_aside():
    calibration = samples(16, 64, count=4)
    calibration[1]["x"] *= 3
    result = quantize(dense(), calibration, max_error=1)
    expected = relative_error(build(result.model)(**calibration[1]), build(dense())(**calibration[1]))
    assert result.errors == {"y": pytest.approx(expected)}
    assert expected > 0.1


def test_a_quiet_sample_is_not_drowned_by_the_others():
    model, calibration = one_product(weights(64, 96)), samples(16, 64, count=16)
    calibration[9]["x"] *= 0.03
    loose = quantize(model, calibration, max_error=1)
    expected = relative_error(build(loose.model)(**calibration[9]), build(model)(**calibration[9]))
    assert loose.errors == {"y": pytest.approx(expected)}
    assert expected > 0.1
    with pytest.warns(UserWarning, match="off by 0.* on sample 9 "):
        assert not quantize(model, calibration).ok


def test_the_layer_that_spoils_the_worst_sample_goes_back():
    """On loud samples `b` is more sensitive than `a`, which alone sees how quiet a sample is."""
    graph = """(float[N, 64] x) => (float[N, 64] y) {
        a = MatMul(x, w1)
        unit = LpNormalization(a)
        skewed = Mul(unit, unit)
        b = MatMul(skewed, w2)
        y = MatMul(b, w3)
    }"""
    model = named(parse(graph, **{f"w{seed}": weights(64, 64, seed=seed) for seed in (1, 2, 3)}))
    calibration = samples(32, 64, count=12)
    calibration[5]["x"] *= 0.03
    result = quantize(model, calibration)
    assert fates(result) == {"a": "float", "b": "int8", "y": "int8"}
    assert_close(model, result, calibration[5], 0.1)


def test_silence_does_not_keep_a_model_in_float():
    calibration = samples(16, 64)
    calibration[1]["x"] *= 0
    result = quantize(one_product(weights(64, 96)), calibration)
    assert result.ok
    assert 0 < result.errors["y"] < 0.03


def test_it_says_so_if_the_budget_cannot_be_met():
    with pytest.warns(UserWarning, match="the budget cannot be met.*output 'y' is off by 0.0.*max_error is 1e-05"):
        result = quantize(dense(), samples(16, 64), max_error=1e-5)
    assert not result.ok
    assert set(fates(result).values()) == {"float"}
    assert list(result.model.graph.node) == list(dense().graph.node)


def test_every_product_that_stays_in_float_has_its_reason():
    graph = """(float[N, 64] x, bool flag) => (float[N, N] square, float[N, 2] thin, float[N, 64] y, float[N, 64] z) {
        a = MatMul(x, w)
        turned = Transpose(a)
        square = MatMul(a, turned)
        few = MatMul(x, narrowing)
        thin = MatMul(few, tiny)
        y = If(flag) <
            then_branch = yes () => (float[N, 64] inner) { inner = MatMul(a, w) },
            else_branch = no () => (float[N, 64] same) { same = Identity(a) }>
        nothing = Sub(x, x)
        z = MatMul(nothing, w)
    }"""
    model = named(parse(graph, w=weights(64, 64), narrowing=weights(64, 4), tiny=weights(4, 2)))
    calibration = [feeds | {"flag": True} for feeds in samples(16, 64)]
    result = quantize(model, calibration)
    assert [(layer.name, layer.reason) for layer in result.layers] == [
        ("a", ""),
        ("square", "it is not a product of activations and constant weights"),
        ("few", "int8 would be no faster: it sums too little to pay for converting"),
        ("thin", "int8 would be no faster: it sums too little to pay for converting"),
        ("MatMul:inner", "it lies inside the If 'y'"),
        ("z", "its input was zero in every sample"),
    ]
    assert_close(model, result, calibration[1] | {"flag": np.array(True)}, 0.05)


@pytest.mark.extended
def test_the_choice_follows_the_target():
    result = quantize(residual(width=192), samples(1, 32, 6, 6), target="avx2")
    assert fates(result) == {"a": "float"} | dict.fromkeys("eghy", "int8")
    (levels,) = (x for x in result.model.graph.initializer if x.name == "e_weights_quantized")
    assert np.abs(onnx.numpy_helper.to_array(levels).reshape(-1, 2).sum(1)).max() <= 128
    assert result.errors["y"] < 0.03
    with pytest.warns(UserWarning, match="no layer of the model would gain"):
        assert not quantize(residual(), samples(1, 32, 6, 6), target=["aarch64", TARGET]).ok


def test_a_gain_that_the_whole_model_would_not_show_is_not_taken():
    graph = """(float[N, 128, H, W] x) => (float[N, 64, H, W] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, window)
        y = Conv(a, point)
    }"""
    model = named(parse(graph, window=weights(128, 128, 3, 3), point=weights(64, 128, 1, 1)))
    assert fates(quantize(model, samples(1, 128, 6, 6)))["y"] == "int8"
    with pytest.warns(UserWarning, match="no layer of the model would gain"):
        result = quantize(model, samples(1, 128, 6, 6), target="avx2")
    assert "saves under 3% of the work" in result.layers[1].reason
    assert list(result.model.graph.node) == list(model.graph.node)


@pytest.mark.extended
def test_the_budget_may_leave_too_little_to_gain():
    graph = """(float[N, 512] x) => (float[N, 512] y, float[N, 64] z) {
        a = MatMul(x, w)
        b = Mul(a, a)
        y = Sin(b)
        z = MatMul(x, few)
    }"""
    model = named(parse(graph, w=weights(512, 512) * 8, few=weights(512, 64)))
    with pytest.warns(UserWarning, match="the budget leaves too few layers"):
        result = quantize(model, samples(1, 512))
    assert not result.ok
    assert fates(result) == {"a": "float", "z": "float"}
    assert result.errors == {"y": 0, "z": 0}


@pytest.mark.parametrize(
    ("target", "declared", "sides", "reason"),
    [
        ("avx512-vnni", "8, 8", [8, 8], ""),
        ("avx512-vnni", "64, 64", [64, 64], "Winograd's algorithm in float is as fast"),
        ("avx512-vnni", "H, W", [8, 8], ""),
        ("avx512-vnni", "H, W", [8, 8, 64], "Winograd's algorithm in float is as fast"),
        ("avx2", "4, 4", [4, 4], ""),
        ("avx2", "16, 16", [16, 16], "Winograd's algorithm in float is as fast"),
        ("avx2", "H, W", [4, 4], "on inputs larger than the samples"),
    ],
)
@pytest.mark.extended
def test_winograd_gains_more_on_larger_maps(target, declared, sides, reason):
    """A pointwise layer follows, which always gains, so that the model as a whole has something to quantise."""
    graph = f"""(float[1, 256, {declared}] x) => (float[1, 1024, ?, ?] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, square)
        y = Conv(a, pointwise)
    }}"""
    model = named(parse(graph, square=weights(256, 256, 3, 3), pointwise=weights(1024, 256, 1, 1)))
    result = quantize(model, [samples(1, 256, side, side, count=1)[0] for side in sides], target=target)
    assert fates(result) == {"a": "float" if reason else "int8", "y": "int8"}
    assert reason in result.layers[0].reason


def speaking():
    """A sound as long as the number of durations above zero."""
    graph = """(float[N, 64] x) => (float[L] y) <float[1] zero = {0}, int64[1] flat = {-1}> {
        durations = MatMul(x, w1)
        voice = MatMul(x, w2)
        layout = Shape(voice)
        arranged = Reshape(durations, layout)
        is_voiced = Greater(arranged, zero)
        places = NonZero(is_voiced)
        length = Shape<start = 1>(places)
        silence = ConstantOfShape(length)
        squares = Mul(voice, voice)
        loudness = ReduceMean<keepdims = 0>(squares)
        y = Add(silence, loudness)
    }"""
    return named(parse(graph, w1=weights(64, 64), w2=weights(64, 64, seed=1)))


def test_layers_that_change_the_size_of_an_output_go_back_first():
    result = quantize(speaking(), samples(512, 64))
    assert fates(result) == {"durations": "float", "voice": "int8"}
    assert "the size of an output depends on it" in result.layers[0].reason
    assert_close(speaking(), result, samples(512, 64, seed=1)[0], 0.01)


def test_a_size_that_changes_only_during_the_search_counts_too():
    """The errors of the four durations cancel until a trial parts them, and the short samples never show them."""
    graph = """(float[N, 64] x) => (float[L] y, float[N, 64] z, float[N, 64] voice)
    <float[1] least = {1e-4}, int64[1] start = {8}, int64[1] end = {1000}> {
        a = MatMul(x, w)
        b = MatMul(x, w)
        c = MatMul(x, w)
        d = MatMul(x, w)
        ab = Sub(a, b)
        cd = Sub(c, d)
        durations = Add(ab, cd)
        late = Slice(durations, start, end)
        is_voiced = Greater(late, least)
        places = NonZero(is_voiced)
        length = Shape<start = 1>(places)
        y = ConstantOfShape(length)
        harmful = MatMul(x, loud)
        z = Sin(harmful)
        voice = MatMul(x, soft)
    }"""
    model = named(parse(graph, w=weights(64, 64), loud=weights(64, 64, seed=1) * 50, soft=weights(64, 64, seed=2)))
    result = quantize(model, [*samples(512, 64), *samples(8, 64, count=4)])
    assert [name for name, fate in fates(result).items() if fate == "int8"] == ["voice"]
    assert all("the size of an output depends on it" in layer.reason for layer in result.layers[:4])


def test_a_metric_does_not_change_that():
    (feeds,) = samples(512, 64, count=1, seed=1)
    result = quantize(speaking(), samples(512, 64), metric=lambda model: model(**feeds).mean(), max_drop=0.01)
    assert fates(result) == {"durations": "float", "voice": "int8"}


def test_it_says_so_if_every_layer_changes_the_size_of_an_output():
    graph = """(float[N, 64] x) => (int64[2, L] y) <float[1] zero = {0}> {
        a = MatMul(x, w)
        b = Greater(a, zero)
        y = NonZero(b)
    }"""
    with pytest.warns(UserWarning, match="depends on every layer, which only a metric can judge"):
        assert not quantize(parse(graph, w=weights(64, 64)), samples(512, 64)).ok
    (feeds,) = samples(512, 64, count=1, seed=1)
    judged = {"metric": lambda model: model(**feeds).shape[1], "max_drop": 100}
    assert quantize(parse(graph, w=weights(64, 64)), samples(512, 64), **judged).ok


def test_channels_of_zeros_stay_exact():
    graph = "(float[N, 64] x) => (float[N, 64] y) { y = Gemm(x, w, b) }"
    matrix, bias, gain = weights(64, 64), weights(64), np.ones(64)
    matrix[:, :3], matrix[5], bias[0], bias[2], gain[9] = 0, 0, 0, 1e4, 0
    matrix[:, 3] *= 1e-12
    model = named(parse(graph, w=matrix, b=bias))
    result, (feeds,) = quantize(model, samples(16, 64, gain=gain)), samples(16, 64, count=1, seed=1)
    assert fates(result) == {"y": "int8"}
    for y in (build(result.model)(**feeds), in_onnxruntime(result.model).run(None, feeds)[0]):
        np.testing.assert_allclose(y[:, :4], np.tile(bias[:4], (16, 1)), rtol=1e-6)
        assert relative_error(y[:, 4:], build(model)(**feeds)[:, 4:]) < 0.03


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        quantize(one_product(weights(64, 64)), (samples(2048, 64, count=1, seed=seed)[0] for seed in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    sample_bytes = 2048 * 64 * 4
    assert peak(4) + 8 * sample_bytes > peak(48)


def test_trials_read_the_weights_where_they_lie(tmp_path):
    onnx.save(one_product(weights(512, 512)), tmp_path / "model.onnx")
    float_model = FloatModel(tmp_path / "model.onnx", {})
    trial = float_model.assemble(float_model.nodes, {})
    assert trial.opened()[0].ByteSize() < 1024
    assert np.shares_memory(ops.value_of(read(trial).tensors["w"]), float_model.weights["w"])
    assert not float_model.weights["w"].flags.owndata


def test_a_metric_may_trace_and_pickle_its_trials():
    (feeds,), traced = samples(16, 64, count=1), []

    def metric(model):
        traced.append(pickle.loads(pickle.dumps(model)).trace(feeds, keep=["y"]).tensors["y"])
        np.testing.assert_array_equal(traced[-1], model(**feeds))
        return 1.0

    assert quantize(one_product(weights(64, 64)), samples(16, 64), metric=metric, max_drop=0).ok
    in_float, in_int8 = traced
    assert 0 < relative_error(in_int8, in_float) < 0.03


def test_one_sample_is_enough_but_warned_of():
    with pytest.warns(UserWarning, match="none can be set aside"):
        result = quantize(dense(), samples(1, 64, count=1))
    assert result.ok
    assert_close(dense(), result, samples(8, 64, seed=1)[0], 0.1)


def spoiled(value):
    calibration = samples(4, 64)
    calibration[2]["x"][1, 5] = value
    return calibration


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        ([], {}, "the calibration data is empty"),
        (iter(()), {}, "the calibration data is empty"),
        (samples(0, 64), {}, "the calibration data is empty"),
        (spoiled(np.nan), {}, r"sample 2 \(counting from 0\): input 'x' holds a NaN"),
        (spoiled(np.inf), {}, "sample 2 .* the float model gives a NaN in 'y'"),
        (samples(4, 64)[0], {}, "this is one dict"),
        (None, {}, "this is of type NoneType"),
        ([{"z": 1}], {}, "sample 0 .* no input 'z'"),
        (samples(4, 64) + samples(4, 63), {}, r"sample 8 .* \(4, 63\)"),
        (samples(4, 64), {"max_error": -1}, "max_error must be a number"),
        (samples(4, 64), {"max_error": float("nan")}, "max_error must be a number"),
        (samples(4, 64), {"max_drop": 0.1}, "metric and max_drop go together"),
        (samples(4, 64), {"metric": lambda model: None, "max_drop": 0.1}, "metric must give one number"),
        (samples(4, 64), {"metric": lambda model: np.nan, "max_drop": 0.1}, "must give a finite number"),
    ],
)
def test_bad_requests_are_refused(calibration, options, message):
    with pytest.raises(kiln.InputError, match=message):
        quantize(dense(), calibration, **options)


def test_a_quantised_model_is_refused():
    with pytest.raises(kiln.InputError, match="quantised already"):
        quantize(quantize(dense(), samples(4, 64)).model, samples(4, 64))


def test_calibration_clips_a_thin_tail_but_not_a_heavy_outlier():
    values = np.random.default_rng(0).exponential(size=1_000_000).astype(np.float32)
    scales = []
    for data in (values, np.append(values[:1000], np.float32(500))):
        histogram = HistogramObserver(data.min(), data.max())
        histogram.add(data)
        scales.append(histogram.best_params().scale * 255 / data.max())
    assert scales[0] < 0.9
    assert scales[1] == pytest.approx(1)


def test_distances_of_labels_masks_and_sizes():
    distance, mask = OutputErrors(), np.finfo(np.float32).min
    expected = {"labels": np.arange(4), "scores": np.float32([3, 4, mask, -np.inf]), "boxes": np.ones(2, np.float32)}
    actual = {"labels": np.array([0, 1, 2, 99]), "scores": np.float32([3, 5, mask, -np.inf]), "boxes": np.ones(3)}
    distance.add(actual, expected)
    assert distance.errors == {"labels": 0.25, "scores": pytest.approx(0.2), "boxes": np.inf}


def test_distances_are_those_of_the_worst_sample():
    distance, mask = OutputErrors(), np.float32([-np.inf])
    for label, level, off in [(0, 100, 1), (1, 2, 0), (0, 0, 1)]:
        expected = {"label": np.array([0]), "level": np.float32([level]), "mask": mask}
        distance.add({"label": np.array([label]), "level": np.float32([level + off]), "mask": mask}, expected)
    assert distance.errors == {"label": 1, "level": 0.5, "mask": 0}
    assert distance.worst_samples == {"label": 1, "level": 2, "mask": 0}
    distance.add({"mask": np.float32([0])}, {"mask": mask})
    assert distance.errors["mask"] == np.inf
