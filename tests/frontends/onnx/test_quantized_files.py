"""What ONNX Runtime's quantisers write gives its results, on the integer kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import pipeline, targets
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.frontends.source import Source
from tensorkiln.host.program import Launch
from tensorkiln.ops.quantized.formats import FORMATS
from tensorkiln.options import CompileOptions
from tensorkiln.schedule import new_context
from tests.library.cpu.test_blocks import random_blocks
from tests.ops.single_node import Fed, Single, integers, normal

quantization = pytest.importorskip("onnxruntime.quantization")


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}{number}"
    return model


def launches(model, target=None, precision=None):
    target, compilation = targets.named(target) if target else targets.host(), pipeline.Compilation()
    network = compilation.optimize(compilation.read(Source.of(model), CompileOptions([target], precision=precision)))
    return [step for step in compilation.schedule(network, new_context(target)).steps if isinstance(step, Launch)]


def products(model, **options):
    return [step.kind for step in launches(model, **options) if "conv" in step.kind or "matmul" in step.kind]


def convolutional():
    return model_of(
        """net (float[N, 8, 9, 9] x) => (float[N, 10] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1], group = 16>(b, w2)
            d = Add(c, b)
            e = Sigmoid(d)
            f = Mul(d, e)
            g = LeakyRelu(f)
            h = Concat<axis = 1>(g, b)
            i = MaxPool<kernel_shape = [2, 2]>(h)
            j = AveragePool<kernel_shape = [2, 2]>(i)
            k = GlobalAveragePool(j)
            l = Flatten(k)
            m = Gemm<transB = 1>(l, w3, b3)
            y = Softmax(m)
        }""",
        w1=normal(16, 8, 3, 3) / 8,
        b1=normal(16),
        w2=normal(16, 1, 3, 3) / 3,
        w3=normal(10, 32) / 20,
        b3=normal(10) / 4,
    )


def by_onnxruntime(path, feeds):
    """Unoptimised, since its fused kernels saturate on a CPU with no VNNI."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")])
def test_static_quantisation(tmp_path, form, activations):
    feeds, path = {"x": normal(4, 8, 9, 9)}, tmp_path / "int8.onnx"

    class Reader(quantization.CalibrationDataReader):
        pending = iter([feeds])

        def get_next(self):
            return next(self.pending, None)

    onnx.save(convolutional(), path)
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(path, path, Reader(), per_channel=True, reduce_range=form != "QDQ", **options)
    assert products(path) == ["int8 conv", "int8 depthwise conv", "int8 matmul"]
    # A rounding that falls the other way moves a probability by one level.
    np.testing.assert_allclose(kiln.compile(path, cache=False)(**feeds), by_onnxruntime(path, feeds), atol=1.1 / 255)


def test_dynamic_quantisation_merges_siblings(tmp_path):
    model = model_of(
        """net (float[N, 40] x) => (float[N, N] y) {
            a = MatMul(x, w1)
            q = Add(a, b1)
            k = MatMul(x, w2)
            t = Transpose(k)
            y = MatMul(q, t)
        }""",
        w1=normal(40, 32),
        b1=normal(32),
        w2=normal(40, 32),
    )
    feeds, path = {"x": normal(7, 40)}, tmp_path / "int8.onnx"
    quantization.quantize_dynamic(model, path, per_channel=True, reduce_range=True)
    assert products(path) == ["int8 matmul", "matmul"]
    assert relative_error(kiln.compile(path, cache=False)(**feeds), by_onnxruntime(path, feeds)) < 1e-5


def test_dynamic_quantisation_of_convolutions(tmp_path):
    model = model_of(
        "net (float[N, 8, H, W] x) => (float[N, 16, H, W] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w, b) }",
        w=normal(16, 8, 3, 3),
        b=normal(16),
    )
    feeds, path = {"x": normal(2, 8, 5, 7)}, tmp_path / "int8.onnx"
    quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    assert set(products(path)) == {"int8 conv"}
    assert relative_error(kiln.compile(path, cache=False)(**feeds), by_onnxruntime(path, feeds)) < 1e-5


def microsoft(op_type, *inputs, **attributes):
    return Single(op_type, *inputs, domain="com.microsoft", opset=1, **attributes)


def test_products_that_give_floats():
    weights, scales, zeros = integers(0, 256, 24, 9, dtype=np.uint8), normal(9), integers(99, 150, 9, dtype=np.uint8)
    microsoft("DynamicQuantizeMatMul", Fed(normal(2, 3, 24)), weights, scales, zeros, normal(9)).check()
    rows, scale, zero = Fed(integers(0, 256, 5, 24, dtype=np.uint8)), np.float32(0.1), np.uint8(77)
    microsoft("MatMulIntegerToFloat", rows, weights, scale, scales, zero, zeros, normal(9)).check()
    bias = integers(-9999, 9999, 9, dtype=np.int32)
    microsoft("QGemm", rows, scale, zero, weights.T, scales, zeros, bias, transB=1, alpha=0.5).check()


@pytest.mark.parametrize(("bits", "depth", "has_zeros"), [(4, 96, True), (4, 70, False), (8, 96, True), (8, 64, False)])
def test_blockwise_weights_stay_small(bits, depth, has_zeros):
    blocks, columns = -(-depth // 32), 19
    packed = integers(0, 256, columns, blocks, 4 * bits, dtype=np.uint8)
    zeros = integers(0, 256, columns, -(-blocks * bits // 8), dtype=np.uint8) if has_zeros else None
    inputs = Fed(normal(2, 3, depth)), packed, normal(columns, blocks), zeros, None, normal(columns)
    single = microsoft("MatMulNBits", *inputs, K=depth, N=columns, bits=bits, block_size=32).check()
    assert products(single.proto) == [f"matmul by int{bits} weights"]


@pytest.mark.parametrize(("level", "kind", "error"), [(0, "", 1e-6), (3, "", 1e-6), (4, "int8 ", 1e-2)])
@pytest.mark.parametrize(("block", "dtype"), [(32, np.float32), (8, np.float32), (512, np.float16)])
def test_activations_are_quantised_only_where_the_accuracy_level_allows(level, kind, error, block, dtype):
    packed, x = integers(0, 256, 19, 512 // block, block // 2, dtype=np.uint8), normal(5, 512).astype(dtype)
    scales, attributes = normal(19, 512 // block).astype(dtype), {"K": 512, "N": 19, "block_size": block}
    single = microsoft("MatMulNBits", Fed(x), packed, scales, accuracy_level=level, **attributes)
    assert products(single.proto) == [f"{kind}matmul by int4 weights"]
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(19, -1) - 8.0) * scales.repeat(block, 1)
    assert relative_error(kiln.compile(single.proto, cache=False)(x), x @ weights.T) < max(error, np.finfo(dtype).eps)


def test_a_gguf_matrix_stays_in_blocks_for_a_product_and_an_embedding():
    model = model_of(
        """net (int64[N, 2] ids) => (float[N, 2, 40] y) {
            w = DequantizePacked<format = "gguf:q5_k", shape = [40, 256]>(data)
            x = Gather(w, ids)
            t = Transpose(w)
            y = MatMul(x, t)
        }""",
        data=(data := random_blocks(FORMATS["q5_k"], 40, 256)).ravel(),
    )
    model.opset_import[0].version = 29
    assert products(model) == ["matmul by q5_k weights"]
    weights, ids = FORMATS["q5_k"].decode(data).astype(float), np.array([[7, -1], [39, 20]])
    assert relative_error(kiln.compile(model, cache=False)(ids), weights[ids] @ weights.T) < 1e-6


def test_blockwise_weights_of_the_wrong_size_are_refused():
    inputs = Fed(normal(2, 64)), np.zeros((8, 2, 15), np.uint8), normal(8, 2)
    with pytest.raises(kiln.ModelError, match="240 elements of weights, but needs 256"):
        microsoft("MatMulNBits", *inputs, K=64, N=8, block_size=32)


def test_blockwise_dequantisation_in_front_of_a_product():
    model = model_of(
        """net (float[N, 64] x) => (float[N, 9] y) {
            w = DequantizeLinear<axis = 0, block_size = 16>(q, s)
            y = MatMul(x, w)
        }""",
        s=(scales := normal(4, 9)),
    )
    levels, x = integers(-8, 8, 64, 9), normal(3, 64)
    model.graph.initializer.append(helper.make_tensor("q", onnx.TensorProto.INT4, levels.shape, levels.ravel()))
    assert products(model) == ["matmul by int4 weights"]
    assert relative_error(kiln.compile(model, cache=False)(x), x @ (levels * scales.repeat(16, 0))) < 1e-6


def test_a_group_norm_reads_levels_where_they_lie(tmp_path):
    """Its reshape moves to the levels. If that hid it, they would be copied to another layout and back."""
    model = model_of(
        """net (float[N, 64, H, W] x) => (float[N, 64, H, W] y)
        <float step = {0.05}, uint8 zero = {120}, int64[3] by_group = {0, 8, -1}> {
            levels = QuantizeLinear(x, step, zero)
            rounded = DequantizeLinear(levels, step, zero)
            groups = Reshape(rounded, by_group)
            normal = InstanceNormalization(groups, gain, shift)
            whole = Shape(x)
            y = Reshape(normal, whole)
        }""",
        gain=normal(8),
        shift=normal(8),
    )
    kinds = [step.kind for step in launches(model)]
    assert "moments" in kinds
    assert "norm" not in kinds
    onnx.save(model, path := tmp_path / "m.onnx")
    x = normal(2, 64, 5, 7)
    np.testing.assert_allclose(kiln.compile(path)(x), by_onnxruntime(path, {"x": x}), atol=1e-5)
