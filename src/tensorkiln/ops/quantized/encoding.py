"""Quantising a constant matrix into a block format: round to nearest, with a search for each block's scale."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from tensorkiln import ops
from tensorkiln.dtypes import UINT8, Array
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.ops.forms import Folded
from tensorkiln.ops.matching import source_of
from tensorkiln.ops.quantized.blocks import BlockWeight
from tensorkiln.ops.quantized.formats import BlockFormat, Factor
from tensorkiln.ops.views import numbers

#: So many weights at a time keep all that NumPy makes of them in the second-level cache.
_CHUNK = 1 << 16
#: Where a block's largest weight is tried, as a share of the most negative level. Past 1 it is clipped.
_REACHES = (1, 0.94, 1.06, 0.88, 1.12)


def quantize_blocks(matrix: Tensor, format: BlockFormat) -> BlockWeight:
    """A constant `[rows, columns]` of floats, in a format that has one scale for each block and no minimum."""
    rows, columns = numbers(matrix.shape)
    if isinstance(matrix.operator, ops.Cast) and source_of(matrix).dtype.bits < matrix.dtype.bits:
        matrix = source_of(matrix)
    return BlockWeight(ops.apply(EncodeBlocks(format), matrix), format, rows, columns)


@dataclass(frozen=True)
class EncodeBlocks(Folded):
    # It upcasts a chunk at a time, where the interpreter would upcast the whole matrix.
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
        blocks, step = matrix.reshape(-1, format.elements), _CHUNK // format.elements
        data = np.empty((len(blocks), format.size), np.uint8)
        for start in range(0, len(blocks), step):
            # With a block in each column, all of NumPy's inner loops are long.
            weights = np.ascontiguousarray(blocks[start : start + step].astype(np.float32, copy=False).T)
            data[start : start + step] = _encode(weights, format).T
        return data.reshape(len(matrix), format.row_bytes(matrix.shape[1]))


def _encode(weights: Array, format: BlockFormat) -> Array:
    """From `[elements, blocks]` to `[bytes, blocks]`."""
    assert format.codes
    field, scales = format.codes, _best_scales(weights, format).astype(np.float16)
    levels = _nearest_levels(weights * _reciprocal(scales.astype(np.float32)), format).astype(np.int8).view(np.uint8)
    if format.table:
        codes = _nearest_codes(format.table).take(levels ^ 128)
    else:
        codes = levels if field.is_signed else levels + field.zero
    data = np.zeros((format.size, len(scales)), np.uint8)
    data[:2] = scales[:, None].view(np.uint8).T
    for plane in field.planes:
        places, shifts = np.divmod(plane.offsets, 8)
        for shift in np.unique(shifts).tolist():
            data[places[shifts == shift]] |= (codes[shifts == shift] & (1 << plane.bits) - 1) * (1 << shift)
        codes = codes >> plane.bits
    return data


def _best_scales(weights: Array, format: BlockFormat) -> Array:
    """Each trial rounds the weights and then fits the scale to them by least squares. The least error wins."""
    assert format.codes
    highest, lowest = weights.max(0), weights.min(0)
    peak = np.where(highest > -lowest, highest, lowest)
    # There are more negative levels than positive ones, so the scale takes the sign that puts the peak among them.
    plain: Array = peak / np.float32(min(format.table) if format.table else -format.codes.zero)
    if format.codes.bits == 8:
        return plain
    units, best, ratios = weights * _reciprocal(plain), np.zeros_like(plain), np.ones_like(plain)
    for reach in _REACHES:
        levels = _nearest_levels(units * np.float32(reach), format)
        overlap = np.einsum("eb,eb->b", levels, units)
        ratio = overlap / np.einsum("eb,eb->b", levels, levels)
        np.copyto(ratios, ratio, where=ratio * overlap > best)
        np.fmax(best, ratio * overlap, out=best)
    return np.asarray(plain * ratios)


def _reciprocal(scales: Array) -> Array:
    return np.where(scales == 0, 0, 1 / scales)


def _nearest_levels(units: Array, format: BlockFormat) -> Array:
    """The nearest integers that a code can stand for, as floats. It overwrites `units`."""
    assert format.codes
    if format.table:
        units += np.float32(128.5)
        levels = np.array(format.table, np.float32)[_nearest_codes(format.table)]
        return levels.take(units.astype(np.intp), mode="clip", out=units)
    lowest = -format.codes.zero
    return np.asarray(np.rint(units, out=units).clip(lowest, lowest + (1 << format.codes.bits) - 1, out=units))


@cache
def _nearest_codes(table: tuple[int, ...]) -> Array:
    """For each int8, from the lowest."""
    return np.asarray(np.abs(np.arange(-128, 128)[:, None] - table).argmin(1), np.uint8)
