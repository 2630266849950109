"""Keras models in memory."""

import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as kiln
from tests.frontends.keras import networks
from tests.frontends.keras.networks import TEXTS, keras, layers, seeded
from tests.frontends.tensorflow.agreement import assert_same, kinds_in, normal

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")


def compiled_and_checked(network, *inputs):
    model = kiln.compile(network)
    for x in inputs:
        assert_same(model(x), network(x))
    return model


def test_a_convolutional_network_has_no_copies_and_keeps_its_names():
    model = compiled_and_checked(networks.convolutional(), normal(1, 12, 12, 3), normal(3, 12, 12, 3))
    assert kinds_in(model) == ["conv", "depthwise conv", "norm", "matmul", "reduce", "matmul"]
    assert model(normal(0, 12, 12, 3)).shape == (0, 5)
    dispatches = model.profile({"images": normal(1, 12, 12, 3)}, seconds=0.01).dispatches
    assert [each.name.split("/")[0] for each in dispatches] == [
        "stem",
        "spatial",
        "layer_norm",
        "mix",
        "pool",
        "logits",
    ]


def test_a_trace_keeps_a_layers_output_by_its_name():
    network, x = networks.convolutional(), normal(2, 12, 12, 3)
    names = ["stem", "relu", "mix"]
    expected = keras.Model(network.input, {name: network.get_layer(name).output for name in names})(x)
    assert_same(kiln.compile(network).trace({"images": x}, keep=names).tensors, expected)


def test_a_transformer_reaches_the_attention_kernel_and_errors_name_its_layers():
    model = compiled_and_checked(networks.transformer(), *TEXTS)
    assert {"attention", "norm"} <= set(kinds_in(model))
    with pytest.raises(kiln.InputError, match="embedding/"):
        model(np.array([[30]], np.int32))


@pytest.mark.on_opencl_too
def test_a_masked_recurrent_network():
    compiled_and_checked(networks.recurrent(), *TEXTS)


def test_several_inputs_and_outputs():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    total, product = layers.Add(name="total")([a, b]), layers.Multiply(name="product")([a, b])
    x, y = normal(2, 3), normal(2, 3) + 1
    model = kiln.compile(keras.Model([a, b], [total, product]))
    for results in model([x, y]), model(x, y), model(b=y, a=x):
        assert_same(results, [x + y, x * y])
    assert [port.name for port in model.outputs] == ["total", "product"]
    model = kiln.compile(keras.Model({"left": a, "right": b}, {"sum": total}), example_inputs={"left": x, "right": y})
    assert_same(model({"right": y, "left": x}), {"sum": x + y})


class Gated(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(3), layers.Dropout(0.5)

    def call(self, x, gate, training=None):
        return self.dropout(self.dense(x), training=training) * gate


def test_a_subclass():
    network, x = Gated(), normal(4, 3)
    with pytest.raises(kiln.InputError, match="not built"):
        kiln.compile(network, example_inputs=(x, x))
    expected = network(x, x)
    assert_same(kiln.compile(network, example_inputs=(x[:1], x[:1]))(x, gate=x), expected)
    with pytest.raises(kiln.InputError, match="does not declare its inputs"):
        kiln.compile(network)
    assert_same(kiln.compile(network.dense)(x), network.dense(x))


def test_time_distributed_over_any_number_of_steps():
    network = seeded(keras.Sequential([keras.Input((None, 5, 2)), layers.TimeDistributed(layers.Conv1D(3, 2))]))
    assert len(kinds_in(compiled_and_checked(network, normal(2, 3, 5, 2), normal(1, 4, 5, 2)))) == 1


def test_a_stateful_layer_is_refused():
    network = keras.Sequential([keras.Input((4, 2), 1), layers.SimpleRNN(2, stateful=True, name="memory")])
    with pytest.raises(kiln.UnsupportedError, match=r"memory/.*changes a variable"):
        kiln.compile(network)


@pytest.mark.extended
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_back_end(backend, monkeypatch):
    pytest.importorskip(backend)
    monkeypatch.setenv("KERAS_BACKEND", backend)
    command = [sys.executable, "-m", "tests.frontends.keras.other_back_end"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
