"""The norm and softmax kernels, which CPUs and GPUs build on their row reductions.

A task takes whole rows. Where that would leave cores idle, the operator's decomposition does better, with split-K.
"""

from __future__ import annotations

import operator

from tensorkiln import ops
from tensorkiln.graph import Node
from tensorkiln.kernel import KernelBuilder, Value, greater, math, sqrt, where
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read
from tensorkiln.library.reduction import RowReduction
from tensorkiln.ops.grad.normalization import NormalizeGradient
from tensorkiln.sizes import Index
from tensorkiln.targets import Target


def plan_normalize(kind: type[RowReduction], node: Node, target: Target) -> Plan | None:
    norm, (tensor,) = node.operator, node.inputs
    assert isinstance(norm, ops.Normalize)
    if kind.prefers_decomposition(tensor.shape, norm.axes, target):
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        output, reducer = epilogue(x.order), kind.of(k, x, norm.axes)
        for row in reducer.rows(cost=12):
            store = reducer.begin_passes(row, output)
            mean, variance = reducer.moments(row, x, is_centered=norm.is_centered)
            scale = 1 / sqrt(variance + norm.epsilon)
            for index in reducer.elements(row):
                store(index, (x[index] - mean) * scale)

    return Plan("norm", [Read(tensor)], build, 6 * tensor.count)


def plan_normalize_gradient(kind: type[RowReduction], node: Node, target: Target) -> Plan | None:
    norm, result = node.operator, node.output
    assert isinstance(norm, NormalizeGradient)
    if kind.prefers_decomposition(result.shape, norm.axes, target):
        return None

    def build(k: KernelBuilder, epilogue: Epilogue, *sources: Accessor) -> None:
        gradient, x, means, rstds, scale = sources
        store, reducer = epilogue(x.order), kind.of(k, x, norm.axes)
        for row in reducer.rows(cost=12):
            mean, rstd, length = means[row], rstds[row], k.value(reducer.length, result.dtype)

            def terms(index: Index, mean: Value = mean, rstd: Value = rstd) -> list[Value]:
                scaled = gradient[index] * scale[index]
                return [scaled, scaled * ((x[index] - mean) * rstd)]

            offset, slope = (
                each / length for each in reducer.fold_each(row, terms, operator.add, [0, 0], result.dtype)
            )
            for index in reducer.elements(row):
                store(index, (gradient[index] * scale[index] - offset - (x[index] - mean) * rstd * slope) * rstd)

    return Plan("norm gradient", list(map(Read, node.inputs)), build, 12 * result.count)


def plan_softmax(kind: type[RowReduction], node: Node, target: Target) -> Plan | None:
    softmax, (tensor,) = node.operator, node.inputs
    assert isinstance(softmax, ops.Softmax)
    if kind.prefers_decomposition(tensor.shape, (softmax.axis,), target):
        return None
    dtype = tensor.dtype.computed
    exp = math.exp_nonpositive if dtype.bits == 32 else math.exp

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor) -> None:
        output, reducer = epilogue(x.order), kind.of(k, x, (softmax.axis,))
        for row in reducer.rows(cost=24):
            store = reducer.begin_passes(row, output)
            # A NaN may slip past the maximum, but not past the sum.
            row_max = reducer.fold(row, x.__getitem__, greater, dtype.lowest, dtype)

            def terms(index: Index, row_max: Value = row_max) -> list[Value]:
                reducer.prefetch(index, output)
                shifted = x[index] - row_max
                is_top = shifted.equals(0)
                return [where(is_top, 0, exp(shifted)), is_top.to(dtype)] if softmax.is_log else [exp(shifted)]

            total, *ties = reducer.fold_each(row, terms, operator.add, [0] * (1 + softmax.is_log), dtype)
            scale = math.log1p(ties[0] - 1 + total) if softmax.is_log else 1 / total
            for index in reducer.elements(row):
                shifted = x[index] - row_max
                store(index, shifted - scale if softmax.is_log else exp(shifted) * scale)

    return Plan("softmax", [Read(tensor)], build, 24 * tensor.count)
