"""Dynamic quantisation of activations: find each row's range in one pass, and quantise the row while it is in cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, INT16
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Pointer, Value, fold_lanes, greater, lesser, multiply_add, sqrt
from tensorkiln.library.cpu.gemm.microkernels import microkernels_for
from tensorkiln.library.cpu.gemm.rows import pair_products, quantize_row
from tensorkiln.library.cpu.partition import parallel_for, unrolled_lanes
from tensorkiln.library.dynamic_quantization import RowQuantizer
from tensorkiln.library.plan import Accessor, Epilogue, Output, Plan, Read, row_major
from tensorkiln.ops.quantized.int16 import QuantizeRowsInt16
from tensorkiln.ops.quantized.qdq import QuantizeRows, RowRanges
from tensorkiln.ops.views import numbers
from tensorkiln.sizes import Index, Size, product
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
            quantize = RowQuantizer.of_range(*_find_range(k, x, row[:-rank]))
            scales[row], zero_points[row] = quantize
            for index in _elements(k, x, row[:-rank]):
                store(index, quantize(x[index]))

    return Plan("quantize rows", [_by_rows(tensor)], build, 6 * tensor.count)


def plan_quantize_rows_int16(node: Node, target: Target) -> Plan | None:
    """Whatever makes a row runs here, a norm too, and leaves it in scratch memory for the passes that follow."""
    assert isinstance(node.operator, QuantizeRowsInt16)
    if not microkernels_for(target, INT16):
        return None
    norm, (tensor, *affine) = node.operator.norm, node.inputs
    (depth,) = numbers(tensor.shape[-1:])
    limits = node.operator.limits(depth)

    def build(k: KernelBuilder, epilogue: Epilogue, x: Accessor, *others: Output) -> None:
        store, (codes, pairs, *floats) = epilogue(row_major(tensor.rank)), others[len(affine) :]
        lanes, staged = unrolled_lanes(k, depth), k.scratch(FLOAT32, depth)

        def elements() -> Iterator[tuple[Size, Value]]:
            return ((position, staged[position]) for position in k.vectors(depth, lanes=lanes))

        for row in _rows(k, x, 1, cost=16 if norm else 8):
            for position in k.vectors(depth):
                staged[position] = x[*row[:-1], position]
            if norm:
                mean, factor = _statistics(k, norm, staged, depth, lanes)
                for position in k.vectors(depth):
                    index = (*row[:-1], position)
                    staged[position] = y = (staged[position] - mean) * factor * others[0][index] + others[1][index]
                    for kept in floats:
                        kept[index] = y
            store(row, quantize_row(k, elements, lanes, limits, codes.pointer(row)))
            pairs[row] = pair_products(k, codes.pointer(row), depth // 2)

    reads = [Read(tensor, is_once=True), *map(Read, affine)]
    return Plan("quantizing norm" if norm else "quantize rows", reads, build, (12 if norm else 6) * tensor.count)


def _statistics(k: KernelBuilder, norm: ops.Normalize, row: Pointer, length: int, lanes: int) -> tuple[Value, Value]:
    """What a norm subtracts from a row, and what it then multiplies by."""

    def mean_of(term: Callable[[Value], Value]) -> Value:
        total = k.variable(0, FLOAT32, lanes=lanes)
        for position in k.vectors(length, lanes=lanes):
            total.set(total.get() + term(row[position]))
        return fold_lanes(total.get(), operator.add) / length

    mean = mean_of(lambda x: x) if norm.is_centered else k.value(0, FLOAT32)
    return mean, 1 / sqrt(mean_of(lambda x: (x - mean) * (x - mean)) + norm.epsilon)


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
