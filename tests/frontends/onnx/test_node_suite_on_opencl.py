"""ONNX's own cases on a device: one for each operator, and the others as a large run."""

from functools import partial

import pytest

from tests.frontends.onnx.node_suite import cases, check, run_compiled
from tests.frontends.onnx.test_node_suite import CHOSEN, PASSING


@pytest.mark.parametrize(
    "name", [name if name in CHOSEN else pytest.param(name, marks=pytest.mark.large) for name in PASSING]
)
@pytest.mark.extended
def test_passes_on_opencl(name):
    check(cases()[name], partial(run_compiled, device="OPENCL"))
