"""Keras networks at full size agree with Keras at two batch sizes, and the example classifies as Keras does."""

import keras
import numpy as np
import pytest
from keras.src.applications import imagenet_utils

import tensorkiln as kiln
import tensorkiln.keras
from benchmarks.workloads import TOLERANCE, keras_networks, material
from benchmarks.workloads.keras_networks import NETWORKS
from examples import classify_picture
from tensorkiln.diagnostics.benchmark import worst_error

pytestmark = pytest.mark.large

#: PoCL takes most of a minute to build the kernels of each of the others.
ON_OPENCL = ["resnet50", "mobilenet-v2", "efficientnet-b0", "convnext", "transformer", "recurrent"]


@pytest.mark.parametrize(("name", "device"), [*((x, "cpu") for x in NETWORKS), *((x, "opencl") for x in ON_OPENCL)])
def test_a_network_agrees_with_keras(name, device):
    path = keras_networks.path(name)
    model, network = kiln.compile(path, device=device), keras.saving.load_model(path)
    for x in map(NETWORKS[name].inputs, (1, 2)):
        expected = np.asarray(network(x))
        assert worst_error({"y": model(x)}, {"y": expected}) < TOLERANCE
    # If the signal had faded, any result would agree.
    assert worst_error({"y": expected[0]}, {"y": expected[1]}) > 100 * TOLERANCE


@pytest.mark.filterwarnings("error:.*runs on Keras")
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_the_example(device, tmp_path, monkeypatch, capsys):
    """With seeded weights and made-up labels, since Keras downloads its own."""
    network = keras.saving.load_model(keras_networks.path("mobilenet-v2"))
    network.save_weights(weights := tmp_path / "seeded.weights.h5")
    photograph = material.photographs(1, 224, 224).astype(np.uint8)
    keras.utils.save_img(picture := tmp_path / "picture.png", photograph[0], scale=False)
    monkeypatch.setattr(imagenet_utils, "CLASS_INDEX", {str(i): ["", f"class-{i}"] for i in range(1000)})
    try:
        classify_picture.main([str(picture), "--device", device, "--weights", str(weights)])
    finally:
        tensorkiln.keras.uninstall()
    best = np.argsort(-np.asarray(network(photograph / 127.5 - 1))[0])[:3]
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[:3]] == [f"class-{i}" for i in best]
