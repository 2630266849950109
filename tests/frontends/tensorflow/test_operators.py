"""The operators that tf2onnx lacks or gets wrong, and a sample of those that it converts."""

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.onnx.spelling import parse
from tests.frontends.tensorflow.agreement import all_of, assert_agrees, assert_same, integers, kinds_in, normal, tf

keras = pytest.importorskip("keras")
ops, layers = keras.ops, keras.layers


def test_floats():
    cases = {
        "erfc": tf.math.erfc,
        "expm1": tf.math.expm1,
        "log1p": tf.math.log1p,
        "inv": lambda x: tf.raw_ops.Inv(x=x),
        "xlogy": lambda x: [f(tf.nn.relu(x), x) for f in (tf.math.xlogy, tf.math.xlog1py, tf.math.xdivy)],
        "no nan": lambda x: tf.math.multiply_no_nan(tf.sqrt(x), tf.nn.relu(x)),
        "select beside nan": lambda x: tf.where(x > 0, tf.sqrt(x), -np.inf),
        "select rows": lambda x: tf.compat.v1.where(x[:, 0] > 0, x, -x),
        "floored": lambda x: [x // 0.3, x % -0.3, tf.truncatemod(x, 0.3)],
        "bitcast": lambda x: [ops.argmax(x, 1), ops.signbit(x)],
        "buckets": layers.Discretization([-1.0, 0.0, 0.5]),
        "search": lambda x: [tf.searchsorted(tf.sort(x), x, side) for side in ("left", "right")],
        "repeated scatter": lambda x: tf.scatter_nd([[0], [0], [2]], tf.transpose(x)[:3], [4, tf.shape(x)[0]]),
        "update": lambda x: ops.slice_update(x, [0, 5], x[:1, :2]),
        "slices": lambda x: [x[..., None, ::-2], x[-1], x[:, : tf.shape(x)[0]], tf.reverse(x, [0, 1])],
        "no axes": lambda x: tf.reduce_sum(x, []),
        "l2": tf.nn.l2_loss,
        "broadcast": lambda x: tf.broadcast_to(x[0], tf.broadcast_dynamic_shape(tf.shape(x), [1, 6])),
        "bfloat16's range": lambda x: tf.cast(tf.sign(x) * 1e6, tf.bfloat16) < 1e7,
        "spectrum": lambda x: [tf.abs(tf.signal.stft(tf.tile(x, [1, 6]), 12, 8)), *ops.rfft(x, 4)],
    }
    assert_agrees(all_of(cases), normal(2, 6), normal(5, 6))


def test_integers():
    cases = {
        "floored": lambda x: [x // 4, x % 4, x // -3, x % -3],
        "beyond float32": lambda x: [x + 2**30 < 2**30 + 1, tf.maximum(x + 2**30, 2**30 + 1)],
        "one hot": lambda x: [tf.one_hot(x, 5), tf.one_hot(x, 3, 2.0, -1.0, axis=1)],
        "table": layers.IntegerLookup(vocabulary=[3, -5, 7]),
    }
    assert_agrees(all_of(cases), integers(-9, 9, 2, 6), integers(-9, 9, 5, 6))


def test_resizing():
    def resized(method, antialias=False):
        return lambda x: tf.image.resize(x, (4, 13), method, antialias=antialias)

    cases = {name: resized(name) for name in ("bilinear", "nearest", "bicubic", "area", "lanczos3")}
    assert_agrees(all_of(cases | {"antialias": resized("bilinear", True)}), normal(1, 9, 7, 2), normal(2, 9, 7, 2))


@pytest.mark.parametrize("other", [(2, 8, 9, 16), (2, 11, 7, 16)], ids=["fixed", "varying"])
def test_a_dilated_convolution_is_one_dispatch(other):
    line = layers.Conv1D(16, 3, padding="causal", dilation_rate=2)
    cases = {
        "same": layers.Conv2D(16, 3, dilation_rate=2, padding="same"),
        "valid": layers.DepthwiseConv2D(3, dilation_rate=3),
        "causal": lambda x: line(x[:, 0]),
    }
    model = assert_agrees(all_of(cases), normal(1, 8, 9, 16), normal(*other))
    assert len([kind for kind in kinds_in(model) if "conv" in kind]) == 3
    assert len(kinds_in(model)) <= 4


@pytest.mark.extended
def test_layers_of_images():
    cases = {
        "strided": layers.Conv2D(4, 3, 2, "same"),
        "grouped": layers.Conv2D(4, 3, groups=2),
        "depthwise": layers.DepthwiseConv2D(3, 2, "same", 2),
        "separable": layers.SeparableConv2D(3, 3),
        "transposed": layers.Conv2DTranspose(3, 3, 2, "same"),
        "max": layers.MaxPool2D(3, 2, "same"),
        "average": layers.AveragePooling2D(3, 2, "same"),
        "up": layers.UpSampling2D(3, interpolation="bilinear"),
        "groups": layers.GroupNormalization(2),
        "rms": layers.RMSNormalization(),
        "prelu": layers.PReLU(keras.initializers.RandomNormal(), shared_axes=[1, 2]),
        "patches": lambda x: ops.image.extract_patches(x, 3, 2, padding="same"),
    }
    assert_agrees(all_of(cases), normal(1, 8, 9, 4), normal(2, 11, 6, 4))


def test_an_onnx_file_from_tf2onnx_may_hold_what_it_left():
    x = normal(7)
    assert_same(kiln.compile(parse("(float[n] x) => (float[n] y) { y = Erfc(x) }"))(x), tf.math.erfc(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.math.lgamma(x, name="mine"), "TensorFlow operators.*\n  Lgamma, in node 'mine'"),
        (lambda x: tf.strings.as_string(x + 1), "AsString.*string"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32, stateful=False), "calls Python"),
        (lambda x: tf.RaggedTensor.from_tensor(x + 1), "ragged"),
    ],
)
def test_what_is_unsupported_is_named(function, message):
    with pytest.raises(kiln.UnsupportedError, match=message):
        kiln.compile(tf.function(function, autograph=False), example_inputs=(normal(2, 3),))
