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
    *motion.RULES,
    *products.RULES,
    *control.RULES,
)

#: Each phase runs until none of its rules applies. Recognition comes before folding, which would hide its patterns.
PHASES: dict[str, tuple[Rule, ...]] = {
    "simplify": (),
    "recognize": (*activations.RULES, *norms.RULES, *attention.RULES),
    "fold": affine.RULES,
    "merge": siblings.RULES,
}


def optimize(graph: Graph, rewriter: Rewriter) -> None:
    """Rewrite the graph, and the bodies inside it, in place."""
    assume_equalities(graph, rewriter)
    for rules in PHASES.values():
        rewriter.run(graph, (*SIMPLIFICATIONS, *rules))
    assume_equalities(graph, rewriter)


__all__ = ["PHASES", "SIMPLIFICATIONS", "assume_equalities", "optimize"]
