"""The graph optimisation pipeline. Layouts, fusion and packing are left to the schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.dtypes import HALF_TYPES
from tensorkiln.graph import Graph, Node, Rewriter, Rule
from tensorkiln.ops.quantized.qdq import Dequantize, Quantize
from tensorkiln.passes import (
    block_products,
    decomposition,
    horizontal_fusion,
    memory_bound,
    scale_folding,
    slice_pushdown,
)
from tensorkiln.passes.precision import cost_model, float16, integer_lowering, lossless_half, qdq_propagation
from tensorkiln.passes.precision.arithmetic import ReducedArithmetic, products_of
from tensorkiln.passes.precision.bfloat16 import Bfloat16
from tensorkiln.passes.precision.dynamic_int8 import Int8
from tensorkiln.passes.precision.float16 import HalfPrecision
from tensorkiln.passes.precision.int16 import Int16, quantize_in_norm
from tensorkiln.passes.precision.requantization import fold_requantization
from tensorkiln.passes.precision.size_deciders import DECIDES_A_SIZE, size_deciders
from tensorkiln.passes.precision.tabulation import tabulate
from tensorkiln.passes.recognize import activations, attention, masks, norms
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
    "keep weights": (integer_lowering.keep_weights_quantized, *block_products.KEEPING_RULES),
    # Patterns are sought as the exporter wrote them, before anything is moved through them or folded out of them.
    "recognize": RECOGNITIONS,
    "fold": (
        views.compute_before_rearranging,
        views.concatenate_before_transposing,
        *RECOGNITIONS,
        *scale_folding.RULES,
        *slice_pushdown.RULES,
    ),
    "split": (*decomposition.RULES, *masks.RULES, views.compute_before_rearranging),
    # This comes last, because a merged product has several readers, and so takes part in nothing more.
    "merge": (*masks.FOLDING_RULES, *horizontal_fusion.RULES),
    **block_products.PHASES,
}


class Precision:
    """What `precision=` asks of the passes, for these targets."""

    def __init__(self, name: str | None = None, targets: Sequence[Target] = ()) -> None:
        self.name, self.targets = name, targets
        self.half = next((HalfPrecision(dtype) for dtype in HALF_TYPES if HALF_TYPES[dtype] == name), None)

    def arithmetic(self) -> ReducedArithmetic | None:
        if self.name == "int8":
            return Int8(cost_model.dynamic_int8(self.targets))
        if self.name == "int16":
            return Int16(int16) if (int16 := cost_model.int16(self.targets)) else None
        return Bfloat16(bf16, rounds=self.name == "bf16") if (bf16 := cost_model.bf16(self.targets)) else None


def optimize(graph: Graph, rewriter: Rewriter, precision: Precision | None = None) -> dict[Node, str]:
    """Rewrite the graph, and the bodies inside it, in place. Gives the reason for each product that stays in float."""
    precision = precision or Precision()
    if precision.half:
        # All folding is then done in fp32, so that each weight is rounded once.
        is_for_gpu = any(target.gpu for target in precision.targets)
        expand = block_products.expand_fp32 if is_for_gpu else block_products.expand_plain_floats
        rewriter.run(graph, (*float16.UPCAST_RULES, expand))
    assume_equalities(graph, rewriter)
    rewriter.run(graph, SIMPLIFICATIONS)
    # Simplifying has added checks, and merged the tensors that sizes are read from.
    if assume_equalities(graph, rewriter):
        rewriter.run(graph, SIMPLIFICATIONS)
    for rules in PHASES.values():
        rewriter.run(graph, rules, cleanup=SIMPLIFICATIONS)
    reasons = _reduce_precision(graph, rewriter, precision)
    return {node: f"in float, because {reason}" for node, reason in reasons.items() if reason}


def _reduce_precision(graph: Graph, rewriter: Rewriter, precision: Precision) -> dict[Node, str | None]:
    arithmetic, reasons = precision.arithmetic(), dict[Node, str | None]()
    if isinstance(arithmetic, Int8):
        reasons = arithmetic.apply(graph, rewriter, SIMPLIFICATIONS)
    if any(isinstance(node.operator, Quantize | Dequantize) for body in graph.walk() for node in body.nodes):
        reasons = _lower_to_integers(graph, rewriter, precision.targets, reasons)
    elif precision.name != "int8" and (dtypes := lossless_half.half_types(precision.targets)):
        rules = [lossless_half.downcasting_rule(dtypes)] if precision.name is None else []
        rewriter.run(graph, [memory_bound.marking_rule(graph), *rules])
    if isinstance(arithmetic, Bfloat16):
        arithmetic.apply(graph, rewriter)
    if precision.half:
        deciders = size_deciders(graph)
        exempt = deciders | (arithmetic.unrounded(graph) if isinstance(arithmetic, Bfloat16) else set())
        rewriter.run(graph, [precision.half.rule(exempt)])
        reasons |= dict.fromkeys(deciders.intersection(products_of(graph)), DECIDES_A_SIZE)
    if isinstance(arithmetic, Bfloat16):
        reasons |= arithmetic.reasons(graph)
    elif isinstance(arithmetic, Int16):
        reasons |= arithmetic.apply(graph, rewriter, SIMPLIFICATIONS)
        rewriter.run(graph, [quantize_in_norm])
    elif precision.name == "int16":
        reasons |= dict.fromkeys(products_of(graph), "this target has no dot products of 16-bit integers")
    return reasons


def _lower_to_integers(
    graph: Graph, rewriter: Rewriter, targets: Sequence[Target], known: Mapping[Node, str | None]
) -> dict[Node, str | None]:
    """Up to here a quantised layer is a float one between `Dequantize` and `Quantize`, so every rule serves it too."""
    rewriter.run(graph, (*SIMPLIFICATIONS, *integer_lowering.RULES))
    reasons = {node: known.get(node) or integer_lowering.obstacle(node) for node in products_of(graph)}
    if targets and all(target.has("avx512f") for target in targets):
        rewriter.run(graph, [tabulate])
    rewriter.run(graph, (*SIMPLIFICATIONS, fold_requantization))
    rewriter.run(graph, (*SIMPLIFICATIONS, integer_lowering.expand_quantization))
    return reasons


__all__ = [
    "PHASES",
    "SIMPLIFICATIONS",
    "Precision",
    "assume_equalities",
    "optimize",
]
