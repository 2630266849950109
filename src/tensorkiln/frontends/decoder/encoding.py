"""Quantising a constant matrix into a block format: round to nearest, with a search for each block's scale.

NumPy takes over ten nanoseconds for each weight, which is minutes for a large model, so a kernel is compiled for this
CPU. Each lane takes a block and no multiplication is fused, so every CPU writes the same bytes.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from operator import or_

import numpy as np

from tensorkiln import ops, targets
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT32, UINT8, Array, DType
from tensorkiln.emit import llvm
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import ADDRESS, Builder, Function, Pointer, Value, greater, lesser, round_to, where
from tensorkiln.kernel.conversions import downcast, upcast
from tensorkiln.ops.forms import Folded
from tensorkiln.ops.matching import source_of
from tensorkiln.ops.quantized.blocks import BlockWeight
from tensorkiln.ops.quantized.formats import BlockFormat, Factor
from tensorkiln.ops.views import numbers
from tensorkiln.runtime.linking.linker import LinkedCode
from tensorkiln.sizes import Size

#: A block's largest weight is tried at so many shares of the most negative level, evenly spaced. Past 1 it is clipped.
_TRIALS, _LEAST_REACH, _REACH_STEP = 7, 0.88, 0.04


def quantize_blocks(matrix: Tensor, format: BlockFormat) -> BlockWeight:
    """A constant `[rows, columns]` of floats, in a format that has one scale for each block and no minimum."""
    rows, columns = numbers(matrix.shape)
    if isinstance(matrix.operator, ops.Cast) and source_of(matrix).dtype.bits < matrix.dtype.bits:
        matrix = source_of(matrix)
    return BlockWeight(ops.apply(EncodeBlocks(format), matrix), format, rows, columns)


@dataclass(frozen=True)
class EncodeBlocks(Folded):
    # The kernel upcasts as it loads, where the interpreter would upcast the whole matrix.
    moves_only = True

    format: BlockFormat

    def infer(self, matrix: TensorType) -> TensorType:
        format, (rows, columns) = self.format, numbers(matrix.shape)
        is_simple = not format.codes or (format.scale == Factor(0) and not format.minimum)
        self.expect(is_simple and columns % format.elements == 0, "whole blocks with one scale each", matrix)
        return TensorType(UINT8, (rows, format.row_bytes(columns)))

    def reference(self, matrix: Array) -> Array:
        format = self.format
        if not format.codes:
            return np.ascontiguousarray(matrix, format.scale.dtype.numpy).view(np.uint8)
        matrix, code = np.ascontiguousarray(matrix), _encoder(format, DType.of(matrix.dtype))
        data = np.empty((len(matrix), format.row_bytes(matrix.shape[1])), np.uint8)
        encode = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(code.address("encode"))
        encode(matrix.size // format.elements, matrix.ctypes.data, data.ctypes.data)
        return data


@cache
def _encoder(format: BlockFormat, dtype: DType) -> LinkedCode:
    return LinkedCode([llvm.compile_module({"encode": _encoding_function(format, dtype)}, targets.host())])


def _encoding_function(format: BlockFormat, dtype: DType) -> Function:
    k = Builder(targets.host(), f"encode_{format.name}")
    blocks, matrix, data = k.size(k.parameter()), *(k.pointer(k.parameter(ADDRESS), each) for each in (dtype, UINT8))
    for block in k.vectors(blocks):
        weights = [matrix[block * format.elements + n].to(FLOAT32) for n in range(format.elements)]
        half = downcast(_best_scale(k, format, weights), FLOAT16)
        reciprocal = _reciprocal(upcast(half, FLOAT16))
        _store_block(format, data + block * format.size, half, [_nearest(format, x * reciprocal)[1] for x in weights])
    return k.function


def _best_scale(k: Builder, format: BlockFormat, weights: list[Value]) -> Value:
    """Each trial rounds the weights and then fits the scale to them by least squares. The least error wins."""
    assert format.codes
    peak = reduce(lambda a, b: where((abs(a) < abs(b)) | b.is_nan(), b, a), weights)
    # There are more negative levels than positive ones, so the scale takes the sign that puts the peak among them.
    plain = peak / (min(format.table) if format.table else -format.codes.zero)
    if format.codes.bits == 8:
        return plain
    units, best, ratio = [x * _reciprocal(plain) for x in weights], k.variable(0, FLOAT32), k.variable(1, FLOAT32)
    for trial in k.loop(_TRIALS):
        reach = k.value(trial, INT32).to(FLOAT32) * _REACH_STEP + _LEAST_REACH
        overlap = squares = k.value(0, FLOAT32)
        for unit in units:
            level = _nearest(format, unit * reach)[0]
            overlap, squares = overlap + level * unit, squares + level * level
        fitted = overlap / squares
        ratio.set(where(best.get() < fitted * overlap, fitted, ratio.get()))
        best.set(greater(fitted * overlap, best.get()))
    return plain * ratio.get()


def _reciprocal(scale: Value) -> Value:
    return where(scale.equals(0), 0, 1 / scale)


def _nearest(format: BlockFormat, unit: Value) -> tuple[Value, Value]:
    """The nearest integer that a code can stand for, as a float, and that code. A table must ascend."""
    assert format.codes
    k, field = unit.builder, format.codes
    if not format.table:
        level = round_to(lesser(greater(unit, -field.zero), (1 << field.bits) - 1 - field.zero), "even")
        return level, level.to(INT32) + (0 if field.is_signed else field.zero)
    level, code = k.value(format.table[0], FLOAT32), k.value(0, INT32)
    for number, (below, above) in enumerate(pairwise(format.table), 1):
        is_above = unit > (below + above) / 2
        level, code = where(is_above, above, level), where(is_above, number, code)
    return level, code


def _store_block(format: BlockFormat, block: Pointer, scale: Value, codes: list[Value]) -> None:
    assert format.codes
    parts, low = defaultdict[Size, list[Value]](list), 0
    for plane in format.codes.planes:
        for code, offset in zip(codes, plane.offsets, strict=True):
            parts[offset // 8].append((code >> low & (1 << plane.bits) - 1) << offset % 8)
        low += plane.bits
    parts[0], parts[1] = [scale], [scale >> 8]
    for place, values in parts.items():
        block[place] = reduce(or_, values).to(UINT8)
