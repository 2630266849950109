"""Small Flax networks agree with JAX at two batch sizes, and reach the tuned kernels."""

from collections import Counter
from functools import partial

import pytest

from benchmarks.jax_models import Case, decoding, noise, text
from benchmarks.workloads import flax_networks as networks
from tests.frontends.stablehlo.agreeing import assert_same, kinds

DECODER = networks.Decoder(layers=1, width=48, heads=6, groups=2, vocabulary=50)
#: Each with the dispatches that show its parts to have been recognised.
NETWORKS = {
    "transformer": (
        Case("", networks.Encoder(1, 32, 2, 1000), partial(text, 7), ("batch, length",) * 2),
        {"attention": 1, "norm": 3, "matmul": 4, "reduce": 0, "softmax": 0},
    ),
    "resnet": (Case("", networks.ResNet((1, 1), 8), noise(32, 32, 3)), {"pool": 1, "reduce": 1}),
    "unet": (Case("", networks.UNet((16,), 4), noise(8, 8, 3)), {"groupstatistics": 4, "reduce": 0}),
    "lstm": (Case("", networks.Recurrent(16), noise(9, 5), ("batch, steps, _",)), {"matmul": 4}),
    "decoder": (
        Case("", DECODER, partial(decoding, DECODER, 1, 5, 16), ("batch, _", None, "batch, ...")),
        {"attention": 1, "norm": 3, "reduce": 0, "softmax": 0},
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name, device):
    case, expected = NETWORKS[name]
    function, model = case.compile(device=device)
    for batch in 1, 3:
        assert_same(model(*case.inputs(batch)), function(*case.inputs(batch)), 1e-4)
    if device == "cpu":
        found = Counter(kinds(model))
        assert {kind: found[kind] for kind in expected} == expected
