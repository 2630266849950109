"""ONNX's own cases on a device: one for each operator, and the others as a large run."""

from functools import partial

import pytest

from tests.frontends.onnx.node_suite import cases, check, run_compiled
from tests.frontends.onnx.test_node_suite import PASSING


def one_for_each_operator():
    """The middle one, since the first tends to be the plainest and the last an oddity."""
    by_operator = {}
    for name in PASSING:
        if len(nodes := cases()[name].model.graph.node) == 1:
            by_operator.setdefault(nodes[0].op_type, []).append(name)
    return {names[len(names) // 2] for names in by_operator.values()}


CHOSEN = one_for_each_operator()


@pytest.mark.parametrize(
    "name", [name if name in CHOSEN else pytest.param(name, marks=pytest.mark.large) for name in PASSING]
)
def test_passes_on_opencl(name):
    check(cases()[name], partial(run_compiled, device="OPENCL"))
