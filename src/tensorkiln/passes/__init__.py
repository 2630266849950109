"""The graph optimisation pipeline. Layouts, fusion and packing are left to the schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import HALF_TYPES
from tensorkiln.graph import Graph, Node, Operator, Rewriter, Rule
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize
from tensorkiln.passes import decomposition, horizontal_fusion, lossless_narrowing, scale_folding, slice_pushdown
from tensorkiln.passes.precision import float16, integer_lowering, qdq_propagation
from tensorkiln.passes.precision.dynamic_int8 import MIN_SHARE, Int8
from tensorkiln.passes.precision.float16 import HalfPrecision
from tensorkiln.passes.recognize import activations, attention, norms
from tensorkiln.passes.simplify import arithmetic, constants, control, linear, slices, views
from tensorkiln.passes.simplify.equalities import assume_equalities
from tensorkiln.targets import Target

#: Canonicalisation: these keep the graph in the form that all other rules expect, so they run in every phase.
SIMPLIFICATIONS: tuple[Rule, ...] = (
    *constants.RULES,
    *views.RULES,
    *slices.RULES,
    *arithmetic.RULES,
    views.compute_before_broadcast,
    *linear.RULES,
    *control.RULES,
    *qdq_propagation.RULES,
)

RECOGNITIONS: tuple[Rule, ...] = (*activations.RULES, *norms.RULES, *attention.RULES)

#: Each phase runs until none of its rules applies.
PHASES: dict[str, tuple[Rule, ...]] = {
    # Weights in blocks would not survive having a scale folded into them, or being merged.
    "keep weights": (integer_lowering.keep_weights_quantized,),
    # Patterns are sought as the exporter wrote them, before anything is moved through them or folded out of them.
    "recognize": RECOGNITIONS,
    "fold": (views.compute_before_rearranging, *RECOGNITIONS, *scale_folding.RULES, *slice_pushdown.RULES),
    "split": (*decomposition.RULES, views.compute_before_rearranging),
    # This comes last, because a merged product has several readers, and so takes part in nothing more.
    "merge": horizontal_fusion.RULES,
}


class Precision:
    """What `precision=` asks of the passes, for these targets."""

    def __init__(self, name: str | None = None, targets: Sequence[Target] = ()) -> None:
        self.int8 = Int8.for_targets(targets) if name == "int8" else None
        self.half = next((HalfPrecision(dtype) for dtype in HALF_TYPES if HALF_TYPES[dtype] == name), None)
        self.narrow_types = lossless_narrowing.narrow_types(targets) if name is None else ()


def optimize(graph: Graph, rewriter: Rewriter, precision: Precision | None = None) -> dict[Node, str]:
    """Rewrite the graph, and the bodies inside it, in place. Gives the reason for each product that stays in float."""
    if precision and precision.half:
        return _optimize_half_precision(graph, rewriter, precision.half)
    int8 = precision.int8 if precision else None
    assume_equalities(graph, rewriter)
    rewriter.run(graph, SIMPLIFICATIONS)
    # Simplifying has added checks, and merged the tensors that sizes are read from.
    if assume_equalities(graph, rewriter):
        rewriter.run(graph, SIMPLIFICATIONS)
    for rules in PHASES.values():
        rewriter.run(graph, rules, cleanup=SIMPLIFICATIONS)
    if int8 is None and not any(_nodes(graph, Quantize, Dequantize)):
        if precision and precision.narrow_types:
            rewriter.run(graph, [lossless_narrowing.narrowing_rule(graph, precision.narrow_types)])
        return {}
    return _use_integers(graph, rewriter, int8)


def _optimize_half_precision(graph: Graph, rewriter: Rewriter, precision: HalfPrecision) -> dict[Node, str]:
    """`optimize`, with all folding done in fp32, so that each weight is rounded once."""
    rewriter.run(graph, float16.UPCAST_RULES)
    remarks = optimize(graph, rewriter)
    rewriter.run(graph, [precision.rule()])
    return remarks


def _use_integers(graph: Graph, rewriter: Rewriter, int8: Int8 | None) -> dict[Node, str]:
    """Up to here a quantised layer is a float one between `Dequantize` and `Quantize`, so every rule serves it too."""
    negligible = None
    if int8 and int8.is_negligible(graph):
        negligible = f"all the layers that would gain are under {MIN_SHARE:.0%} of the model's weights and of its work"
    elif int8:
        rewriter.run(graph, (*SIMPLIFICATIONS, int8.rule()))
    rewriter.run(graph, (*SIMPLIFICATIONS, *integer_lowering.RULES))
    reasons = dict.fromkeys(_nodes(graph, ops.Attention), "attention multiplies activations by activations")
    for node in _nodes(graph, ops.MatMul, ops.Conv):
        reasons[node] = (int8 and int8.reason_to_skip(node)) or negligible or integer_lowering.obstacle(node) or ""
    rewriter.run(graph, (*SIMPLIFICATIONS, integer_lowering.fold_requantization))
    rewriter.run(graph, (*SIMPLIFICATIONS, integer_lowering.expand_quantization))
    return {node: f"in float, because {reason}" for node, reason in reasons.items() if reason}


def _nodes(graph: Graph, *kinds: type[Operator]) -> Iterator[Node]:
    return (node for body in graph.walk() for node in body.nodes if isinstance(node.operator, kinds))


__all__ = [
    "PHASES",
    "SIMPLIFICATIONS",
    "Int8",
    "Precision",
    "assume_equalities",
    "optimize",
]
