"""Finding the rewrite that changed a result, by stopping the rewriter sooner and sooner."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping

from tensorkiln import pipeline
from tensorkiln.diagnostics.comparing.distance import distance
from tensorkiln.diagnostics.comparing.report import Bisection, Report
from tensorkiln.diagnostics.replay import DebugBuild
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph import Interpreter, Rewriter

_MAX_NODES_NAMED = 6


def bisect(
    build: DebugBuild, feeds: Mapping[str, Array], expected: Mapping[str, Array], report: Report, threads: int | None
) -> Bisection:
    """A rewrite that is wrong in itself shows in the interpreter. Only if none is must each trial be compiled."""
    if report.ok:
        return Bisection("There is nothing to bisect: every result is within the tolerance.")
    error, count = max(report.outputs.values()), len(build.rewrites)
    threshold = min(report.tolerance, error / 2)
    if threshold < report.tolerance / 100:
        return Bisection("There is nothing to bisect: the error does not reach the outputs, which bisection tests.")

    def interpreted(limit: int) -> Iterable[Array]:
        compilation = pipeline.Compilation(rewriter=Rewriter(limit))
        network = compilation.optimize(compilation.read(build.source, build.options))
        return Interpreter(in_fp64=True).run_network(network, feeds).values()

    def compiled(limit: int) -> Iterable[Array]:
        limited = DebugBuild(build.source, build.options, limit, build.device)
        return limited.runner(threads).run(list(feeds.values()))

    def is_wrong(run: Callable[[int], Iterable[Array]], limit: int) -> bool:
        try:
            worst = max(map(distance, run(limit), expected.values()))
        except InputError:
            worst = math.inf
        return worst > threshold

    if is_wrong(interpreted, count):
        run, effect = interpreted, "changes what the graph computes, even in float64"
    elif is_wrong(compiled, 0):
        return Bisection(f"No rewrite is at fault: the outputs are wrong even with none of the {count:,}.")
    else:
        run, effect = compiled, "is exact in float64, but leads to rounding or to a kernel that spoils the outputs"
    number = bisect_left(range(count), True, lo=min(1, count), key=lambda limit: is_wrong(run, limit))
    rule, origins = build.rewrites[number - 1]
    nodes = ", ".join(f"'{origin}'" for origin in origins[:_MAX_NODES_NAMED])
    where = f" at {nodes}{' and others' if origins[_MAX_NODES_NAMED:] else ''}" if nodes else ""
    return Bisection(f"Rewrite {number:,} of {count:,}, the rule {rule}{where}, {effect}.", number, rule, origins)
