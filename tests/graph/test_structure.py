import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.errors import CompilerError
from tensorkiln.graph import TensorType, building, format_graph, verify
from tensorkiln.sizes import Symbol
from tests.library.networks import network_of


@pytest.fixture
def graph():
    return network_of(lambda x: ops.exp(ops.transpose(x, (1, 0))), ("n", 3)).graph


@pytest.fixture
def counting():
    return network_of(lambda count: ops.iota(ops.read_size(count, Symbol("count"))), (INT64, ())).graph


def test_printing(graph):
    assert format_graph(graph).splitlines() == [
        "graph(%0: float32[n, 3]):",
        "  %1: float32[3, n] = transpose(%0, axes=(1, 0))  # node",
        "  %2: float32[3, n] = exp(%1)  # node",
        "  return %2",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is made"),
        (lambda graph: graph.nodes[0].remove(), "was removed"),
        (lambda graph: graph.inputs[0].uses.clear(), "do not list"),
        (lambda graph: setattr(graph.nodes[0].output, "type", TensorType(FLOAT32, (3, 3))), "but its results are"),
    ],
)
def test_the_verifier_finds_damage(graph, damage, message):
    verify(graph)
    damage(graph)
    with pytest.raises(CompilerError, match=message):
        verify(graph)


def test_a_symbol_must_be_defined_before_it_is_used(counting):
    counting.nodes.reverse()
    with pytest.raises(CompilerError, match="before it has a value"):
        verify(counting)
    counting.tidy()
    assert [node.operator.name for node in counting.nodes] == ["readsize", "iota"]


def test_tidying_drops_unused_work_and_keeps_checks(graph):
    (x,) = graph.inputs
    with building(graph):
        ops.log(ops.sqrt(x))
        ops.require_equal(x.shape[0], 4)
    graph.tidy()
    verify(graph)
    assert [node.operator.name for node in graph.nodes] == ["transpose", "exp", "require"]
