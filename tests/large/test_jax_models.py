"""Flax networks at full size agree with JAX at two batch sizes."""

import pytest

from benchmarks.jax_models import CASES, by_position
from benchmarks.workloads import TOLERANCE
from tensorkiln.diagnostics.benchmark import worst_error

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "cpu") for name in CASES if name != "minilm-16"), ("minilm-16", "opencl")]
)
def test_a_network_agrees_with_jax(name, device):
    function, model = CASES[name].compile(device=device)
    for arguments in map(CASES[name].inputs, (1, 3)):
        assert worst_error(by_position(model(*arguments)), by_position(function(*arguments))) < TOLERANCE
