"""Small float models, and a way to quantise them that gives the same choices on every machine."""

import numpy as np
import onnxruntime

import tensorkiln as kiln
from tensorkiln.diagnostics.benchmark import relative_error
from tests.frontends.onnx.spelling import build, parse

TARGET = "avx512-vnni"


def weights(*shape, seed=0):
    """For a convolution, or for a matrix product if there are two sizes. They keep their input's size."""
    depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) / np.float32(np.sqrt(depth))


def samples(*shape, count=8, seed=0, gain=1, shift=0):
    random = np.random.default_rng(seed)
    return [{"x": (random.standard_normal(shape) * gain + shift).astype(np.float32)} for _ in range(count)]


def quantize(model, calibration, **options):
    return kiln.quantize(model, calibration, **{"target": TARGET, "threads": 1} | options)


def named(model):
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def fates(result):
    return {layer.name: layer.precision for layer in result.layers}


def in_onnxruntime(model, saved=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without VNNI, its quicker way to multiply bytes saturates.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if saved:
        options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_close(model, result, feeds, limit):
    """The quantised file keeps the float model's outputs, in both engines."""
    expected = in_onnxruntime(model).run(None, feeds)
    for outputs in (build(result.model).run(feeds).values(), in_onnxruntime(result.model).run(None, feeds)):
        assert max(map(relative_error, outputs, expected)) < limit


def dense(first=None, bias=None):
    graph = """(float[N, 64] x) => (float[N, 64] y) {
        a = MatMul(x, w1)
        b = Add(a, b1)
        c = Relu(b)
        y = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(c, w2, b2)
    }"""
    w1, b1 = weights(64, 96) if first is None else first, weights(96) if bias is None else bias
    return named(parse(graph, w1=w1, b1=b1, w2=weights(64, 96, seed=1), b2=weights(64)))


def residual(opset=21, width=64):
    graph = f"""(float[N, 32, H, W] x) => (float[N, {width}] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = BatchNormalization(a, gain, shift, shift, gain)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        e = Conv(d, w2, shift)
        f = Relu(e)
        g = Conv<pads = [1, 1, 1, 1], group = {width}>(f, w3)
        h = Conv(g, w2)
        i = Add(h, d)
        j = Relu(i)
        k = GlobalAveragePool(j)
        l = Flatten(k)
        y = Gemm(l, w4, shift)
    }}"""
    filters = {"w1": weights(width, 32, 3, 3), "w2": weights(width, width, 1, 1), "w3": weights(width, 1, 3, 3)}
    vectors = {"gain": np.abs(weights(width)) + 0.5, "shift": weights(width, seed=1) / 4}
    return named(parse(graph, opset, w4=weights(width, width), **filters, **vectors))
