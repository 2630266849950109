"""Run with `KERAS_BACKEND` set, which a process cannot change."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import tensorkiln as kiln
import tensorkiln.keras
from tests.frontends.keras import networks
from tests.frontends.keras.networks import TEXTS, keras, layers


def check(found, network, x):
    np.testing.assert_allclose(found, keras.ops.convert_to_numpy(network(x)), 1e-4, 1e-5)


rng = np.random.default_rng(0)
pictures = [rng.standard_normal((batch, 12, 12, 3), np.float32) for batch in (1, 3)]
with tempfile.TemporaryDirectory() as folder:
    (network := networks.convolutional()).save(path := Path(folder, "model.keras"))
    model = kiln.compile(path)
assert [port.name for port in (*model.inputs, *model.outputs)] == ["images", "logits"]
for x in pictures:
    check(model(x), network, x)

# PyTorch unrolls a recurrent layer, so its length would be fixed.
for network in [networks.transformer(), *([networks.recurrent()] if keras.backend.backend() == "jax" else [])]:
    model = kiln.compile(network)
    for x in TEXTS:
        check(model(x), network, x)

warnings.filterwarnings("error", ".*runs on Keras")
tensorkiln.keras.install()
network, x = (
    keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(2)]),
    rng.normal(size=(9, 4)),
)
network.compile("sgd", "mse")
for _ in range(3):
    check(network.predict(x, batch_size=4, verbose=0), network, x)
    network.fit(x, x[:, :2], verbose=0)
network.weights[-1].assign([5, 6])
check(network.predict_on_batch(x), network, x)
