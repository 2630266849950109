"""Files that ONNX Runtime saves through `optimized_model_filepath` give its results, on as few dispatches as ever."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.capi import onnxruntime_pybind11_state as native

import tensorkiln as kiln
import tensorkiln.ort
from tensorkiln import targets
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.frontends.onnx.registry import converters
from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, parse, peer
from tests.frontends.onnx.test_microsoft_quantized import kinds
from tests.frontends.onnx.test_quantized_files import convolutional

METADATA = {"a": "b", "nchwc_block": "16" if any(map(targets.host().has, ("avx512f", "neon"))) else "8"}


def optimized(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def operators(model, domain):
    return {node.op_type for node in model.graph.node if node.domain == domain}


def filters(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


BLOCKED = {
    "a residual network": (
        """(float[N, 3, H, W] x) => (float[N, 10, ?, ?] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, stem, bias)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<pads = [1, 1, 1, 1], group = 32>(c, depthwise)
            e = Sigmoid(d)
            f = Mul(d, e)
            g = Conv<group = 2>(f, grouped)
            h = Add(g, c)
            i = Relu(h)
            j = Concat<axis = 1>(i, c)
            k = AveragePool<kernel_shape = [2, 2]>(j)
            y = Conv(k, head)
        }""",
        {"ReorderOutput", "Conv", "MaxPool", "AveragePool"},
    ),
    "squeeze and excitation": (
        """(float[N, 32, H, W] x) => (float[N, 32, 1, 1] y) {
            a = Conv<group = 2>(x, grouped)
            b = GlobalAveragePool(a)
            c = Conv<group = 2>(b, grouped, bias)
            d = HardSigmoid(c)
            e = Mul(a, d)
            f = Conv<group = 32>(e, depthwise)
            g = Add(f, c)
            h = BatchNormalization(g, bias, bias, bias, variance)
            y = GlobalMaxPool(h)
        }""",
        {"ReorderInput", "GlobalAveragePool", "GlobalMaxPool"},
    ),
    "upsampling, channels last": (
        """(float[N, H, W, 20] x) => (float[N, ?, ?, 32] y) {
            a = Transpose<perm = [0, 3, 1, 2]>(x)
            b = Conv(a, uneven)
            c = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(b, , twice)
            d = Resize<mode = "linear">(c, , twice)
            e = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(d, , twice)
            y = Transpose<perm = [0, 2, 3, 1]>(e)
        }""",
        {"ReorderInput", "Upsample"},
    ),
}
WEIGHTS = {
    "stem": filters(32, 3, 3, 3),
    "depthwise": filters(32, 1, 3, 3),
    "grouped": filters(32, 16, 1, 1),
    "uneven": filters(32, 20, 1, 1),
    "head": filters(10, 64, 1, 1),
    "bias": normal(32),
    "variance": normal(32) ** 2 + 1,
    "twice": floats([1, 1, 2, 2]),
}


@pytest.mark.parametrize("name", BLOCKED)
def test_blocked_convolutions(name, tmp_path):
    text, expected = BLOCKED[name]
    original = parse(text, **WEIGHTS)
    model = optimized(original, tmp_path)
    if not (blocked := operators(model, "com.microsoft.nchwc")):
        pytest.skip("ONNX Runtime has no blocked layout on this CPU")
    assert blocked >= expected
    sizes = [
        size.dim_value or free
        for size, free in zip(model.graph.input[0].type.tensor_type.shape.dim, (2, 5, 7, 6), strict=True)
    ]
    feeds = {"x": normal(*sizes)}
    wanted = peer(original, feeds)[0]
    (in_session,) = tensorkiln.ort.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(in_session, wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(kiln.UnsupportedError, match=r"does not record(.|\n)*'nchwc_block'") as refusal:
        build(model)
    onnx.helper.set_model_props(model, {"nchwc_block": re.search(r"this CPU it is (\d+)", str(refusal.value))[1]})
    np.testing.assert_allclose(build(model)(**feeds), wanted, rtol=1e-4, atol=1e-5)
    assert len(kinds(model)) <= len(kinds(original)) + 1


def test_a_quantised_network_with_channels_last(tmp_path):
    feeds = {"x": normal(4, 8, 9, 9)}

    class Reader(quantization.CalibrationDataReader):
        pending = iter([feeds])

        def get_next(self):
            return next(self.pending, None)

    onnx.save(convolutional(), path := tmp_path / "int8.onnx")
    quantization.quantize_static(path, path, Reader(), activation_type=quantization.QuantType.QUInt8, reduce_range=True)
    model = optimized(onnx.load(path), tmp_path)
    assert operators(model, "com.microsoft") >= {"QLinearConv", "QGemm"}
    assert [kind for kind in kinds(model) if "int8" in kind] == ["int8 conv", "int8 depthwise conv", "int8 matmul"]
    # A rounding that falls the other way moves a probability by one level.
    np.testing.assert_allclose(build(model)(**feeds), peer(model, feeds)[0], atol=1.1 / 255)


def test_a_gated_layer(tmp_path):
    text = """(float[N, 32] x) => (float[N, 32] y) {
        a = Gemm(x, w, bias)  b = Tanh(a)  c = Sigmoid(b)  d = Mul(b, c)  t = Transpose(x)
        e = MatMul(d, t)  f = Mul(e, half)  y = MatMul(f, x)
    }"""
    model = optimized(parse(text, w=filters(32, 32), bias=normal(32), half=floats(0.5)), tmp_path)
    assert operators(model, "com.microsoft") >= {"FusedGemm", "FusedMatMul"}
    assert_agrees(model, {"x": normal(3, 32)})


def test_every_cpu_operator_that_the_quantisers_and_the_optimiser_name_is_supported():
    """The optimiser's fusions are its `fusion_*` and `onnx_model_*` modules."""
    root = Path(onnxruntime.__file__).parent
    sources = [
        *root.glob("quantization/**/*.py"),
        *root.glob("transformers/fusion_*.py"),
        *root.glob("transformers/onnx_model*.py"),
    ]
    named = {name for file in sources for name in re.findall(r'"([A-Z]\w+)"', file.read_text(encoding="utf-8"))}
    for_cpus = {kernel.op_name for kernel in native.get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider"}
    assert {"DynamicQuantizeLSTM", "SkipLayerNormalization"} <= named & for_cpus
    assert not (named & for_cpus) - {name for _, name in converters()}


@pytest.fixture(scope="module")
def ort_file(tmp_path_factory):
    text = """(float[N, 32, 3, 3] x, bool flag) => (float[N, 32, 3, 3] y, int64[2, 2] z) {
        a = Conv<group = 2>(x, grouped, bias)
        b = LeakyRelu<alpha = 0.25>(a)
        c = Resize<mode = "linear">(b, , same)
        y = If(flag) <then_branch = t() => (p) { p = Neg(c) }, else_branch = e() => (q) { q = Add(c, x) }>
        rank = Size(x)
        z = Mul(rank, table)
    }"""
    model = parse(text, **WEIGHTS, same=floats([1, 1, 1, 1]), table=np.int64([[1, 2], [3, 4]]))
    onnx.helper.set_model_props(model, METADATA)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path_factory.mktemp("ort") / "model.ort"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Path(options.optimized_model_filepath)


def test_the_ort_format(ort_file, tmp_path):
    options = tensorkiln.ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "plain.onnx")
    theirs = onnxruntime.InferenceSession(ort_file)
    for source in (ort_file.read_bytes(), tmp_path / "plain.onnx"):
        ours = tensorkiln.ort.InferenceSession(source, options if isinstance(source, bytes) else None)
        assert [each.shape for each in ours.get_inputs()] == [["N", 32, 3, 3], []]
        assert ours.get_modelmeta().custom_metadata_map == METADATA
        for flag in (True, False):
            feeds = {"x": normal(2, 32, 3, 3), "flag": np.array(flag)}
            for actual, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    assert build(ort_file)(**feeds)[1].tolist() == [[576, 1152], [1728, 2304]]


def test_a_damaged_ort_file_is_read_or_refused(ort_file):
    content, generator = ort_file.read_bytes(), np.random.default_rng(0)
    with pytest.raises(kiln.ModelError, match=r"is a damaged \.ort file: it has 4,000 bytes, but refers to"):
        build(content[:4000])
    refusals = 0
    for _ in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[generator.integers(8, len(content), 6)] = generator.integers(0, 256, 6)
        try:
            read(damaged.tobytes())
        except kiln.Error:
            refusals += 1
    assert 0 < refusals < 300
