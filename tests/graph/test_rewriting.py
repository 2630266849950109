import pytest

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.errors import CompilerError
from tensorkiln.graph import Graph, Rewriter, Tensor, TensorType, building, rule, verify


def chain(*operations):
    """Each node is named after its place."""
    graph = Graph([x := Tensor(TensorType(FLOAT32, (3,)))])
    for place, operation in enumerate(operations):
        with building(graph, (f"node{place}",)):
            x = ops.elementwise(operation, x)
    graph.outputs = [x]
    return graph


def names(graph):
    return [node.operator.name for node in graph.nodes]


@rule("sin")
def sine_to_cosine(node):
    return ops.elementwise("cos", *node.inputs)


@rule("log")
def join_exp_and_log(node):
    inner = node.inputs[0].node
    return ops.elementwise("absolute", *inner.inputs) if inner and inner.operator.name == "exp" else None


def test_applications_are_numbered():
    graph, rewriter = chain("sin", "exp", "sin"), Rewriter()
    rewriter.run(graph, [sine_to_cosine])
    assert names(graph) == ["cos", "exp", "cos"]
    assert rewriter.history == [("sine_to_cosine", ("node0",)), ("sine_to_cosine", ("node2",))]


@pytest.mark.parametrize("limit", range(4))
def test_the_driver_stops_at_a_number(limit):
    Rewriter(limit).run(graph := chain("sin", "sin", "sin"), [sine_to_cosine])
    verify(graph)
    assert names(graph) == ["cos"] * limit + ["sin"] * (3 - limit)


def test_a_new_node_has_the_origins_of_all_that_it_replaces():
    Rewriter().run(graph := chain("sin", "exp", "log"), [join_exp_and_log])
    assert [node.origins for node in graph.nodes] == [("node0",), ("node1", "node2")]


def test_a_node_that_is_still_read_keeps_its_origin_to_itself():
    graph = chain("exp", "log")
    graph.outputs = [node.output for node in graph.nodes]
    Rewriter().run(graph, [join_exp_and_log])
    assert [node.origins for node in graph.nodes] == [("node0",), ("node1",)]


def test_equal_nodes_merge_with_their_origins():
    graph = chain("exp")
    with building(graph, ("twin",)):
        graph.outputs = [*graph.outputs, ops.exp(graph.inputs[0])]
    Rewriter().run(graph, [])
    assert [node.origins for node in graph.nodes] == [("node0", "twin")]
    assert graph.outputs[0] is graph.outputs[1]


def test_a_replacement_of_another_type_names_its_rule():
    @rule(ops.Elementwise)
    def change_type(node):
        return ops.cast(node.inputs[0], INT32)

    with pytest.raises(CompilerError, match=r"change_type put a int32\[3\] in the place of a float32\[3\].*node0"):
        Rewriter().run(chain("exp"), [change_type])


def test_a_rule_that_gives_up_leaves_no_trace():
    @rule("exp")
    def give_up(node):
        ops.log(node.inputs[0])

    Rewriter().run(graph := chain("exp"), [give_up])
    assert graph.inputs[0].uses == graph.nodes
    assert names(graph) == ["exp"]


def test_rules_that_undo_each_other_are_caught():
    @rule("cos")
    def cosine_to_sine(node):
        return ops.elementwise("sin", *node.inputs)

    with pytest.raises(CompilerError, match=r"do not settle.*cosine_to_sine"):
        Rewriter().run(chain("sin"), [sine_to_cosine, cosine_to_sine])


def test_upkeep_sees_only_the_nodes_beside_a_change():
    Rewriter().run(graph := chain("sin", "tanh", "exp", "log", "sin"), [join_exp_and_log], cleanup=[sine_to_cosine])
    assert names(graph) == ["sin", "tanh", "absolute", "cos"]


def test_a_deep_graph_needs_no_deep_stack():
    Rewriter().run(graph := chain(*["sin"] * 3000), [sine_to_cosine])
    assert names(graph) == ["cos"] * 3000
