"""The graph: what is computed, on tensors whose ranks are fixed and whose sizes may be symbolic."""

from tensorkiln.graph.interpreter import Interpreter
from tensorkiln.graph.operator import Operator, TensorType
from tensorkiln.graph.rewriting import Replacement, Rewriter, Rule, rule
from tensorkiln.graph.structure import (
    Graph,
    Network,
    Node,
    Signature,
    Tensor,
    add_node,
    building,
    current_graph,
    current_origins,
    format_graph,
    in_order,
    merge_origins,
    verify,
)

__all__ = [
    "Graph",
    "Interpreter",
    "Network",
    "Node",
    "Operator",
    "Replacement",
    "Rewriter",
    "Rule",
    "Signature",
    "Tensor",
    "TensorType",
    "add_node",
    "building",
    "current_graph",
    "current_origins",
    "format_graph",
    "in_order",
    "merge_origins",
    "rule",
    "verify",
]
