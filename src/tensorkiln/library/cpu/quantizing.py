"""Kernels that find the range of each row in one sweep, and quantise the row while it is in the cache."""

from __future__ import annotations

import operator

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, UINT8
from tensorkiln.graph import Node, Tensor
from tensorkiln.kernel import KernelBuilder, Value, fold_lanes, greater, lesser, multiply_add, round_to
from tensorkiln.library.cpu.work import share_out
from tensorkiln.library.plan import Epilogue, Plan, Read, Source, row_major
from tensorkiln.ops.quantization import LEVEL_SHARE, SMALLEST_SCALE
from tensorkiln.sizes import Index
from tensorkiln.targets import Target


def plan_row_ranges(node: Node, target: Target) -> Plan:
    (tensor,) = node.inputs

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, highest: ops.Result) -> None:
        store = epilogue(row_major(tensor.rank))
        for row in share_out(k, x.shape[:-1], 3 * x.shape[-1]):
            lowest, highest[*row, 0] = _find_range(k, x, row)
            store((*row, 0), lowest)

    return Plan("row ranges", [_by_rows(tensor)], build, 2 * tensor.count)


def plan_quantize_rows(node: Node, target: Target) -> Plan:
    (tensor,) = node.inputs

    def build(k: KernelBuilder, epilogue: Epilogue, x: Source, scales: ops.Result, zeros: ops.Result) -> None:
        store = epilogue(row_major(tensor.rank))
        for row in share_out(k, x.shape[:-1], 8 * x.shape[-1]):
            lowest, highest = _find_range(k, x, row)
            scales[*row, 0] = scale = greater(SMALLEST_SCALE, highest * LEVEL_SHARE - lowest * LEVEL_SHARE)
            factor = 1 / scale
            zeros[*row, 0] = zero = _to_level(-lowest * factor, 0)
            for column in k.vectors(x.shape[-1]):
                store((*row, column), _to_level(x[*row, column] * factor, zero.to(FLOAT32)))

    return Plan("quantize rows", [_by_rows(tensor)], build, 6 * tensor.count)


def _by_rows(tensor: Tensor) -> Read:
    return Read(tensor, order=row_major(tensor.rank), dense_axes=1)


def _find_range(k: KernelBuilder, x: Source, row: Index) -> tuple[Value, Value]:
    """A NaN slips past the quick minimum and maximum, so a sum of zeros times the elements watches for one."""
    length = x.shape[-1]
    # Two registers of each, where the target has room, keep the chains of latency short.
    lanes = k.lanes_for(length, 2 * k.width if length % (2 * k.width) == 0 else k.width)
    lowest, highest, watch = (k.variable(0, FLOAT32, lanes=lanes) for _ in range(3))
    for column in k.vectors(length, lanes=lanes):
        element = x[*row, column]
        lowest.set(lesser(element, lowest.get()))
        highest.set(greater(element, highest.get()))
        watch.set(multiply_add(element, 0, watch.get()))
    spoiler = fold_lanes(watch.get(), operator.add)
    return fold_lanes(lowest.get(), lesser) + spoiler, fold_lanes(highest.get(), greater) + spoiler


def _to_level(scaled: Value, zero: Value | float) -> Value:
    return lesser(greater(round_to(scaled, "even") + zero, UINT8.lowest), UINT8.highest).to(UINT8)
