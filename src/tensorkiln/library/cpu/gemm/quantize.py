"""Dynamic quantisation of activations: find each row's range in one pass, and quantise the row while it is in cache."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, greater, lesser, multiply_add, round_to
from tensorkiln.library.cpu.partition import parallel_for
from tensorkiln.library.plan import Accessor, Epilogue, Plan, Read, row_major
from tensorkiln.ops.quantized.qdq import SMALLEST_SCALE, UINT8_STEP, QuantizeRows, RowRanges
from tensorkiln.sizes import Index, product
from tensorkiln.targets import Target


def plan_row_ranges(node: Node, target: Target) -> Plan:
    assert isinstance(node.operator, RowRanges)
    (tensor,), rank = node.inputs, node.operator.rank

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, highest: ops.Result) -> None:
        store = epilogue(row_major(tensor.rank))
        for row in _rows(k, x, rank, cost=3):
            lowest, highest[row] = _find_range(k, x, row[:-rank])
            store(row, lowest)

    return Plan("row ranges", [_by_rows(tensor)], build, 2 * tensor.count)


def plan_quantize_rows(node: Node, target: Target) -> Plan:
    assert isinstance(node.operator, QuantizeRows)
    (tensor,), rank = node.inputs, node.operator.rank

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, scales: ops.Result, zero_points: ops.Result) -> None:
        store = epilogue(row_major(tensor.rank))
        for row in _rows(k, x, rank, cost=8):
            lowest, highest = _find_range(k, x, row[:-rank])
            scales[row] = scale = greater(SMALLEST_SCALE, highest * UINT8_STEP - lowest * UINT8_STEP)
            factor = 1 / scale
            zero_points[row] = zero_point = _quantize(-lowest * factor, 0)
            for index in _elements(k, x, row[:-rank]):
                store(index, _quantize(x[index] * factor, zero_point.to(FLOAT32)))

    return Plan("quantize rows", [_by_rows(tensor)], build, 6 * tensor.count)


def _by_rows(tensor: Tensor) -> Read:
    return Read(tensor, order=row_major(tensor.rank), dense_axes=1)


def _rows(k: KernelBuilder, x: Accessor, rank: int, cost: int) -> Iterator[Index]:
    """This task's rows, each as the index of its first element."""
    for row in parallel_for(k, x.shape[:-rank], cost * product(x.shape[-rank:])):
        yield row + (0,) * rank


def _elements(k: KernelBuilder, x: Accessor, row: Index, lanes: int | None = None) -> Iterator[Index]:
    for outer in k.loops(x.shape[len(row) : -1]):
        for last in k.vectors(x.shape[-1], lanes=lanes):
            yield (*row, *outer, last)


def _find_range(k: KernelBuilder, x: Accessor, row: Index) -> tuple[Value, Value]:
    """A NaN slips past the quick minimum and maximum, so a sum of zeros times the elements detects one."""
    length = x.shape[-1]
    # Two registers of each, where that leaves no tail, since one chain of operations waits on itself.
    lanes = k.lanes_for(length, 2 * k.width if length % (2 * k.width) == 0 else k.width)
    lowest, highest, nan_probe = (k.variable(0, FLOAT32, lanes=lanes) for _ in range(3))
    for index in _elements(k, x, row, lanes):
        element = x[index]
        lowest.set(lesser(element, lowest.get()))
        highest.set(greater(element, highest.get()))
        nan_probe.set(multiply_add(element, 0, nan_probe.get()))
    nan_or_zero = fold_lanes(nan_probe.get(), operator.add)
    return fold_lanes(lowest.get(), lesser) + nan_or_zero, fold_lanes(highest.get(), greater) + nan_or_zero


def _quantize(scaled: Value, zero_point: Value | float) -> Value:
    return lesser(greater(round_to(scaled, "even") + zero_point, UINT8.lowest), UINT8.highest).to(UINT8)
