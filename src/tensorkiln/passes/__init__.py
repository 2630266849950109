"""Rewrites of the graph that hold on every target. Layouts, fusion and packing are the schedule's."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import ops
from tensorkiln.graph import Graph, Node, Operator, Rewriter, Rule
from tensorkiln.ops.quantization import Dequantize, Quantize
from tensorkiln.passes import (
    activations,
    affine,
    arithmetic,
    attention,
    constants,
    control,
    gathers,
    halving,
    motion,
    narrowing,
    norms,
    products,
    quantized,
    quantized_products,
    siblings,
    slices,
    splitting,
    views,
)
from tensorkiln.passes.equalities import assume_equalities
from tensorkiln.passes.halving import Halving
from tensorkiln.passes.precision import LEAST_SHARE, Int8

#: These keep the graph in the form that all other rules expect, so they run in every phase.
SIMPLIFICATIONS: tuple[Rule, ...] = (
    *constants.RULES,
    *views.RULES,
    *slices.RULES,
    *gathers.RULES,
    *arithmetic.RULES,
    motion.compute_before_broadcast,
    *products.RULES,
    *control.RULES,
    *quantized.RULES,
)

RECOGNITIONS: tuple[Rule, ...] = (*activations.RULES, *norms.RULES, *attention.RULES)

#: Each phase runs until none of its rules applies.
PHASES: dict[str, tuple[Rule, ...]] = {
    # Weights in blocks would not survive having a scale folded into them, or being merged.
    "keep weights": (quantized_products.keep_weights_quantized,),
    # Patterns are sought as the exporter wrote them, before anything is moved through them or folded out of them.
    "recognize": RECOGNITIONS,
    "fold": (motion.compute_before_rearranging, *RECOGNITIONS, *affine.RULES, *narrowing.RULES),
    "split": (*splitting.RULES, motion.compute_before_rearranging),
    # This comes last, because a merged product has several readers, and so takes part in nothing more.
    "merge": siblings.RULES,
}


def optimize(graph: Graph, rewriter: Rewriter, int8: Int8 | None = None) -> dict[Node, str]:
    """Rewrite the graph, and the bodies inside it, in place. Gives the reason for each product that stays in float."""
    assume_equalities(graph, rewriter)
    rewriter.run(graph, SIMPLIFICATIONS)
    # Simplifying has added checks, and merged the tensors that sizes are read from.
    if assume_equalities(graph, rewriter):
        rewriter.run(graph, SIMPLIFICATIONS)
    for rules in PHASES.values():
        rewriter.run(graph, rules, upkeep=SIMPLIFICATIONS)
    if int8 is None and not any(_nodes(graph, Quantize, Dequantize)):
        return {}
    return _use_integers(graph, rewriter, int8)


def optimize_halved(graph: Graph, rewriter: Rewriter, precision: Halving) -> dict[Node, str]:
    """`optimize`, with all folding done in fp32, so that each weight is rounded once."""
    rewriter.run(graph, halving.WIDENING)
    remarks = optimize(graph, rewriter)
    rewriter.run(graph, [precision.rule()])
    return remarks


def _use_integers(graph: Graph, rewriter: Rewriter, int8: Int8 | None) -> dict[Node, str]:
    """Up to here a quantised layer is a float one between `Dequantize` and `Quantize`, so every rule serves it too."""
    futility = None
    if int8 and int8.is_futile(graph):
        futility = f"all the layers that would gain are under {LEAST_SHARE:.0%} of the model's weights and of its work"
    elif int8:
        rewriter.run(graph, (*SIMPLIFICATIONS, int8.rule()))
    rewriter.run(graph, (*SIMPLIFICATIONS, *quantized_products.RULES))
    reasons = dict.fromkeys(_nodes(graph, ops.Attention), "attention multiplies activations by activations")
    for node in _nodes(graph, ops.MatMul, ops.Conv):
        reasons[node] = (int8 and int8.objection(node)) or futility or quantized_products.obstacle(node) or ""
    rewriter.run(graph, (*SIMPLIFICATIONS, quantized_products.fold_requantization))
    rewriter.run(graph, (*SIMPLIFICATIONS, quantized_products.spell_out_quantization))
    return {node: f"in float, because {reason}" for node, reason in reasons.items() if reason}


def _nodes(graph: Graph, *kinds: type[Operator]) -> Iterator[Node]:
    return (node for body in graph.walk() for node in body.nodes if isinstance(node.operator, kinds))


__all__ = ["PHASES", "SIMPLIFICATIONS", "Halving", "Int8", "assume_equalities", "optimize", "optimize_halved"]
