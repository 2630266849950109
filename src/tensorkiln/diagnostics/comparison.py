"""Differential testing of each dispatch against float64, and bisection of the rewrites.

Every error is the norm of a difference over the reference's norm. The reference runs twice: freely, and then guided,
with each stored tensor replaced by what the compiled code made of it. The guided run tells what a dispatch added from
what it inherited. A tensor that the source lacks, such as three merged products, is compared with the rewritten graph.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln import pipeline
from tensorkiln.diagnostics.benchmark import relative_error
from tensorkiln.diagnostics.naming import principal_node
from tensorkiln.diagnostics.replay import DebugBuild, SourceGraph
from tensorkiln.diagnostics.statistics import is_float
from tensorkiln.dtypes import FLOAT16, HALF_TYPES, Array, DType
from tensorkiln.errors import InputError
from tensorkiln.graph import Interpreter, Network, Node, Rewriter, Tensor
from tensorkiln.ops.quantized.blocks import BlockMatMul
from tensorkiln.runtime.artifact.program import DispatchInfo
from tensorkiln.runtime.hooks import Dispatch, Hook, Instruments


@dataclass(frozen=True)
class DispatchError:
    """The worst over all that a dispatch writes, in all of its calls."""

    number: int
    name: str
    origins: tuple[str, ...]
    kind: str
    #: Against the reference.
    error: float
    #: Against what exact arithmetic makes of the values that the dispatch was really given.
    added: float
    #: The error that it would have even if it were exact.
    inherited: float


@dataclass(frozen=True)
class Divergence:
    node: str
    #: "rounding" if the model's own types lose the result, "precision" if the one that was asked for does,
    #: "compiled code" if only Tensorkiln does, or "randomness".
    cause: str
    message: str
    dispatch: int | None
    origins: tuple[str, ...]


@dataclass(frozen=True)
class Bisection:
    message: str
    #: The rewrite after which the outputs are first wrong, counted from 1. None if no rewrite is at fault.
    number: int | None = None
    rule: str | None = None
    origins: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    tolerance: float
    outputs: dict[str, float]
    #: In the order of their first calls. One that only prepares an operand for another is left out.
    dispatches: tuple[DispatchError, ...]
    first_divergence: Divergence | None
    bisection: Bisection | None = None

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    def __repr__(self) -> str:
        verdict = self.first_divergence.message if self.first_divergence else f"all is within {self.tolerance:g}"
        return f"<tensorkiln comparison of {len(self.dispatches)} dispatches: {verdict}>"


_FP32_TOLERANCE, _INT8_TOLERANCE = 1e-4, 0.1
#: For less precise types, so many times their own step.
_STEPS_TOLERATED = 10


def distance(actual: Array, reference: Array, dtype: DTypeLike | None = None) -> float:
    """Where both hold a mask, hugely negative for their type, they agree, and it does not drown the other values."""
    if is_float(actual) and actual.shape == reference.shape:
        lowest = -DType.of(actual.dtype if dtype is None else dtype).limits.largest
        actual, reference = actual.astype(np.float64), reference.astype(np.float64, copy=False)
        if lowest < -1e4 and (is_masked := (actual < lowest / 4) & (reference < lowest / 4)).any():
            actual, reference = np.where(is_masked, 0, actual), np.where(is_masked, 0, reference)
    with np.errstate(all="ignore"):
        return relative_error(actual, reference)


def default_tolerance(network: Network, precision: str | None) -> float:
    """What suits the least precise type that the model computes with."""
    operators = (node.operator for graph in network.graph.walk() for node in graph.nodes)
    if precision == "int8" or any(isinstance(each, BlockMatMul) and each.quantizes for each in operators):
        return _INT8_TOLERANCE
    dtypes = {
        tensor.dtype
        for graph in network.graph.walk()
        for node in graph.nodes
        for tensor in node.outputs
        if tensor.dtype.is_float and not tensor.is_constant
    }
    dtypes.update(dtype for dtype, name in HALF_TYPES.items() if name == precision)
    if precision == "int16":  # It is about as precise as fp16.
        dtypes.add(FLOAT16)
    steps = (dtype.limits.step for dtype in dtypes)
    return float(f"{max(_FP32_TOLERANCE, _STEPS_TOLERATED * max(steps, default=0)):.0e}")


@dataclass
class _Write:
    """One place that one dispatch writes, with an array for each call."""

    dispatch: int
    tensor: Tensor
    arrays: list[Array] = field(default_factory=list)
    #: The error, the added error and the inherited error.
    errors: tuple[float, ...] | None = None


class _WriteHook(Hook):
    def __init__(self, build: DebugBuild) -> None:
        self._tensors = build.writes
        self.writes: dict[tuple[int, int], _Write] = {}

    def after(self, dispatch: Dispatch) -> None:
        for place, (tensor, (_, array)) in enumerate(
            zip(self._tensors[dispatch.number], dispatch.writes(), strict=False)
        ):
            # The key of an unseeded random operator is different in every run.
            if tensor and dispatch.description["kind"] != "freshkey":
                write = self.writes.setdefault((dispatch.number, place), _Write(dispatch.number, tensor))
                write.arrays.append(array.copy())


class _Reference(Interpreter):
    """Keeps each value of some tensors. Those that have `guides` then go on with these values instead."""

    def __init__(self, kept: Container[Tensor], guides: Mapping[Tensor, Sequence[Array]] | None = None) -> None:
        super().__init__(in_fp64=True)
        self._kept, self._guides = kept, guides or {}
        self.arrays: dict[Tensor, list[Array]] = defaultdict(list)

    def run_node(self, node: Node, inputs: Sequence[Array]) -> list[Array]:
        results = super().run_node(node, inputs)
        for place, tensor in enumerate(node.outputs):
            if tensor in self._kept:
                self.arrays[tensor].append(own := results[place])
                guides = self._guides.get(tensor, ())[len(self.arrays[tensor]) - 1 :]
                if guides and guides[0].shape == own.shape:
                    results[place] = guides[0].astype(own.dtype)
        return results


def compare(
    build: DebugBuild, feeds: Mapping[str, Array], *, threads: int | None, tolerance: float | None, bisects: bool
) -> Report:
    """`feeds` are all of the model's inputs, in its order and its own types."""
    runner, collector = build.runner(threads), _WriteHook(build)
    results = runner.run(list(feeds.values()), instruments=Instruments([collector]))
    writes = list(collector.writes.values())
    source = SourceGraph(build.source, build.options)
    precision = build.options.precision
    tolerance = default_tolerance(build.network, precision) if tolerance is None else tolerance

    expected = _measure(source.network, feeds, _counterparts(writes, source))
    expected = {name: array for name, array in expected.items() if name not in source.network.donated.values()}
    if any(write.errors is None for write in writes):
        _measure(build.network, feeds, [(write, write.tensor) for write in writes])
    outputs = {name: distance(array, wanted) for array, (name, wanted) in zip(results, expected.items(), strict=True)}
    dispatches = _by_dispatch(writes, runner.program["dispatches"])

    are_outputs_wrong = any(error > tolerance for error in outputs.values())
    first_bad = next((each for each in dispatches if each.added > tolerance), None)
    divergence = None
    if first_bad:
        divergence = _explain(first_bad, source, feeds, writes, tolerance)
        if precision and divergence.cause == "compiled code":
            added = f"an error of {first_bad.added:.1e} in {precision}"
            message = f"Dispatch {first_bad.number} adds {added}, at '{first_bad.name}'."
            divergence = replace(divergence, cause="precision", message=message)
    elif are_outputs_wrong:
        divergence = _explain_growth(dispatches, outputs, source, tolerance)
    report = Report(tolerance, outputs, dispatches, divergence)
    return replace(report, bisection=bisect(build, feeds, expected, report, threads)) if bisects else report


def _counterparts(writes: Sequence[_Write], source: SourceGraph) -> list[tuple[_Write, Tensor]]:
    """Each write with the source's tensor of its name, unless a body was copied or two bodies share the name."""
    graphs = list(source.network.graph.walk())
    theirs = Counter(tensor.name for graph in graphs for node in graph.nodes for tensor in node.outputs)
    ours = Counter(tensor.name for tensor in {write.tensor for write in writes})
    names = {name for name in ours if name in source.tensors and ours[name] == theirs[name] == 1}
    return [(write, source.tensors[write.tensor.name]) for write in writes if write.tensor.name in names]


def _measure(network: Network, feeds: Mapping[str, Array], pairs: Sequence[tuple[_Write, Tensor]]) -> dict[str, Array]:
    """Gives their errors to the writes that have none yet. Returns the reference's outputs."""
    free = _Reference({tensor for _, tensor in pairs})
    expected = free.run_network(network, feeds)
    # Work that was moved out of a loop or a branch has no call for each time that the source does it.
    pairs = [(write, tensor) for write, tensor in pairs if len(write.arrays) == len(free.arrays[tensor])]
    guides = {tensor: write.arrays for write, tensor in reversed(pairs)}
    guided = _Reference(guides, guides)
    guided.run_network(network, feeds)
    for write, tensor in pairs:
        calls = zip(write.arrays, guided.arrays[tensor], free.arrays[tensor], strict=False)
        errors = [
            (distance(got, exact), distance(got, local), distance(local, exact, got.dtype))
            for got, local, exact in calls
        ]
        if errors and write.errors is None:
            error, added, inherited = map(max, zip(*errors, strict=True))
            first = guides[tensor]
            if write.arrays is not first:  # A copy is exact if it equals what was first stored.
                added, inherited = max(map(distance, write.arrays, first)), error
            write.errors = error, added, inherited
    return expected


def _by_dispatch(writes: Sequence[_Write], descriptions: Sequence[DispatchInfo]) -> tuple[DispatchError, ...]:
    errors = defaultdict(list)
    for write in writes:
        if write.errors:
            errors[write.dispatch].append(write.errors)
    return tuple(
        DispatchError(
            number,
            # An error shows in what a dispatch stores, so its heavy node has no special claim.
            principal_node(descriptions[number] | {"anchors": ()}),
            tuple(descriptions[number]["origins"]),
            descriptions[number]["kind"],
            *map(max, zip(*listed, strict=True)),
        )
        for number, listed in errors.items()
    )


def _explain(
    first_bad: DispatchError,
    source: SourceGraph,
    feeds: Mapping[str, Array],
    writes: Sequence[_Write],
    tolerance: float,
) -> Divergence:
    """Replays the dispatch's source nodes in their own types and in float64, to see whether they part by themselves."""
    earlier = writes[: next(place for place, write in enumerate(writes) if write.dispatch == first_bad.number)]
    values = {write.tensor.name: write.arrays[-1] for write in earlier} | dict(feeds)
    part = source.part(source.nodes_from(first_bad.origins), values)
    replays: list[list[tuple[Tensor, Array]]] = [[], []]
    for steps, in_fp64 in zip(replays, (False, True), strict=True):
        with suppress(InputError):
            source.replay(Interpreter(in_fp64=in_fp64, hook=lambda *step, to=steps: to.append(step)), part, values)

    start = f"Dispatch {first_bad.number} adds an error of {first_bad.added:.1e}"
    for (tensor, own), (other, exact) in zip(*replays, strict=False):
        if tensor is other and tensor.node and tensor.node.origins and distance(own, exact) > tolerance:
            node = tensor.node.origins[0]
            if tensor.node.operator.name in ("freshkey", "random"):
                message = f"Node '{node}' draws new random numbers in each run, which no reference can match."
                return Divergence(node, "randomness", message, first_bad.number, first_bad.origins)
            message = (
                f"{start}. Node '{node}' loses its result to the range or the precision of {own.dtype}, "
                f"and does so in NumPy too: {tensor.node.operator.name} is off by {distance(own, exact):.1e} there."
            )
            return Divergence(node, "rounding", message, first_bad.number, first_bad.origins)
    message = (
        f"{start}, at '{first_bad.name}'. Its source nodes are accurate in NumPy, so a rewrite or a kernel is wrong."
    )
    return Divergence(first_bad.name, "compiled code", message, first_bad.number, first_bad.origins)


def _explain_growth(
    dispatches: Sequence[DispatchError], outputs: Mapping[str, float], source: SourceGraph, tolerance: float
) -> Divergence:
    """For outputs that are wrong though each dispatch is right."""
    if first := next((each for each in dispatches if each.error > tolerance), None):
        message = (
            f"No dispatch adds much, but small errors have grown to {first.error:.1e} by dispatch {first.number}, "
            f"at '{first.name}'. The model is sensitive to rounding there."
        )
        return Divergence(first.name, "rounding", message, first.number, first.origins)
    name, tensor = next(
        pair for pair in zip(outputs, source.network.graph.outputs, strict=True) if outputs[pair[0]] > tolerance
    )
    origins = tensor.node.origins if tensor.node else ()
    message = f"Each dispatch is right, but the output '{name}' is off by {outputs[name]:.1e}, so a rewrite is wrong."
    return Divergence(origins[0] if origins else name, "compiled code", message, None, origins)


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
