"""Interleaved access: vector loads and a shuffle in place of a gather, where the lanes' elements lie close together.

Nuzman, Rosen and Zaks, "Auto-vectorization of interleaved data for SIMD", PLDI 2006.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.dtypes import BOOL, DType
from tensorkiln.kernel.ir import ADDRESS, Opcode, Type
from tensorkiln.kernel.values import Value, pick, shuffle

#: Up to this stride, loads and shuffles beat a gather on every CPU.
MAX_STRIDE = 8


def load_interleaved(start: Value, offsets: Sequence[int], dtype: DType) -> Value | None:
    """Each lane's element at its offset from `start`, unless a gather is better.

    Nothing is read outside the span of the active lanes' elements, and so nothing outside a buffer.
    """
    k = start.builder
    first, span = min(offsets), max(offsets) - min(offsets) + 1
    if k.target.gpu or not 1 < span <= MAX_STRIDE * k.lanes:
        return None
    if k.mask is not None and not (k.target.has_masks and (k.active is not None or len(set(offsets)) == k.lanes)):
        return None
    length = min(k.target.vector_bytes // dtype.itemsize, 1 << span.bit_length() - 1)
    if (count := -(-span // length)) > k.lanes // 2:
        return None

    # The last piece overlaps the one before, so as to end with the last element.
    starts = [first + min(number * length, span - length) for number in range(count)]
    pieces = []
    for piece in starts:
        address = k.pure(Opcode.OFFSET, ADDRESS, start, k.value(piece), detail=dtype.itemsize)
        masks = [] if k.mask is None else [_wanted(k.mask, offsets, range(piece, piece + length))]
        pieces.append(k.effect(Opcode.LOAD, Type(dtype, length), address, *masks))
    homes = [(offset - first) // length for offset in offsets]
    return pick(pieces, [home * length + offset - starts[home] for home, offset in zip(homes, offsets, strict=True)])


def _wanted(mask: Value, offsets: Sequence[int], elements: range) -> Value:
    """Which of the elements an active lane reads. Under a prefix mask, the first lane that reads one decides."""
    k = mask.builder
    readers = [offsets.index(element) if element in offsets else k.lanes for element in elements]
    return shuffle(mask, k.constant(False, BOOL, k.lanes), readers) if k.active is None else k.below(readers, k.active)
