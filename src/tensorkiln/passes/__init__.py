"""Rewrites of the graph that hold on every target. Layouts, fusion and packing are the schedule's."""

from __future__ import annotations

from tensorkiln.graph import Graph, Rewriter, Rule
from tensorkiln.passes import (
    activations,
    affine,
    arithmetic,
    attention,
    constants,
    control,
    gathers,
    motion,
    narrowing,
    norms,
    products,
    siblings,
    slices,
    views,
)
from tensorkiln.passes.equalities import assume_equalities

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
)

RECOGNITIONS: tuple[Rule, ...] = (*activations.RULES, *norms.RULES, *attention.RULES)

#: Each phase runs until none of its rules applies.
PHASES: dict[str, tuple[Rule, ...]] = {
    # Patterns are sought as the exporter wrote them, before anything is moved through them or folded out of them.
    "recognize": RECOGNITIONS,
    "fold": (motion.compute_before_rearranging, *RECOGNITIONS, *affine.RULES, *narrowing.RULES),
    # This comes last, because a merged product has several readers, and so takes part in nothing more.
    "merge": siblings.RULES,
}


def optimize(graph: Graph, rewriter: Rewriter) -> None:
    """Rewrite the graph, and the bodies inside it, in place."""
    assume_equalities(graph, rewriter)
    rewriter.run(graph, SIMPLIFICATIONS)
    # Simplifying has added checks, and merged the tensors that sizes are read from.
    assume_equalities(graph, rewriter)
    for rules in PHASES.values():
        rewriter.run(graph, (*SIMPLIFICATIONS, *rules))


__all__ = ["PHASES", "SIMPLIFICATIONS", "assume_equalities", "optimize"]
