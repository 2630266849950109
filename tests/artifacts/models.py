"""Small models, and what they should give."""

import subprocess
import sys

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.frontends.onnx.spelling import parse


def sawtooth(*shape, period=17):
    """The values that the C example makes up, too."""
    return ((np.arange(np.prod(shape)) % period) / 8 - 1).astype(np.float32).reshape(shape)


def dense(scale=1):
    model = parse(
        "(float[batch, 8] x) => (float[batch, 6] y) { h = MatMul(x, w) y = Tanh(h) }",
        w=sawtooth(8, 6, period=13) * np.float32(scale),
    )
    onnx.helper.set_model_props(model, {"author": "Zoë"})
    return model


def stateful():
    """One state grows, and the other has an element replaced."""
    return parse(
        """(float[2, n] x, int64[1, 1] at, float[2, p] past, float[4] table)
            => (float[2, 1] y, float[2, ?] present, float[4] updated) {
            present = Concat<axis = 1>(past, x)
            y = ReduceSum(present, last)
            peak = ReduceMax<keepdims = 0>(x)
            one = Unsqueeze(peak, last)
            updated = ScatterND(table, at, one)
        }""",
        last=[-1],
    )


def varied():
    """Has one kernel of each tuned kind, and with a length of 64, enough work for several threads."""
    return parse(
        """(float[batch, 4, length, length] image, int64[batch, length] ids)
            => (float[batch, length, 32] mixed, float[batch, 32, half, half] pooled) {
            convolved = Conv<pads = [1, 1, 1, 1]>(image, filters)
            active = Gelu(convolved)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
            rows = ReduceMean<keepdims = 0>(active, last)
            steps = Transpose<perm = [0, 2, 1]>(rows)
            embedded = Gather(table, ids)
            summed = Add(steps, embedded)
            normal = LayerNormalization(summed, gain)
            keys = Transpose<perm = [0, 2, 1]>(normal)
            queries = MatMul(normal, projection)
            scores = MatMul(queries, keys)
            weights = Softmax(scores)
            attended = MatMul(weights, normal)
            rounded = Floor(gain)
            mixed = Add(attended, rounded)
        }""",
        filters=sawtooth(32, 4, 3, 3, period=19) / 4,
        last=np.array([3]),
        table=sawtooth(5, 32, period=11),
        gain=sawtooth(32) + 2,
        projection=sawtooth(32, 32, period=23) / 64,
    )


def varied_feeds(length):
    return {"image": sawtooth(1, 4, length, length), "ids": np.ones((1, length), np.int64)}


def reference(model, feeds):
    evaluator = ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def assert_right(outputs, model, feeds):
    expected = reference(model, feeds)
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-5)


def python(script, *arguments, emulator=()):
    """What a script prints in a fresh process."""
    command = [*emulator, sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def failing():
    """Can fail a reshape's check, meet a bad index and overflow fp16, and has a factor of zero."""
    return parse(
        """(float[n, 64] x, int64[k] ids, float[m] z) => (float[] y, float[] rows, float[] folded, float[] faded) {
            h = MatMul(x, w)  y = MatMul(h, w)
            rows = Gather(x, ids)
            length = Shape(z)  shape = Concat<axis = 0>(length, rest)  folded = Reshape(x, shape)
            waves = Sin(z)  gone = Mul(waves, nothing)  faded = Add(gone, z)
        }""",
        w=sawtooth(64, 64, period=13),
        rest=np.array([-1]),
        nothing=np.float32(1e-38),
    )
