"""Table lookup: by direct indexing, by cuckoo hashing (Pagh and Rodler, 2001), and by binary search."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT64, INT64, UINT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value, where
from tensorkiln.ops.arithmetic import bitcast
from tensorkiln.ops.forms import Map, Operand
from tensorkiln.sizes import Index, Size

#: A table that is indexed directly may have this many slots, and this many more for each key.
_FREE_SLOTS, _SLOTS_PER_KEY = 1 << 14, 8
#: After so many rounds of evictions, other hash functions are tried.
_MAX_ROUNDS = 200
#: The one code of all NaNs, which is no other float's.
_NAN = -1


def lookup(keys: Array, values: Array, wanted: Tensor, default: float) -> Tensor:
    """The value that goes with each wanted key, or the default. Of equal keys the last counts, and NaN equals NaN."""
    dtype = DType.of(values.dtype)
    if not len(keys):
        return ops.full(wanted.shape, default, dtype)
    codes, lasts = np.unique(ops.value_of(_encode(ops.constant(keys[::-1], wanted.dtype))), return_index=True)
    values, wanted = np.append(values[::-1][lasts], np.array(default).astype(values.dtype)), _encode(wanted)
    lowest, span = int(codes[0]), int(codes[-1]) - int(codes[0]) + 1
    if span <= _FREE_SLOTS + _SLOTS_PER_KEY * len(codes):
        owners = np.full(span + 1, -1)
        owners[codes - lowest] = np.arange(len(codes))
        slots = ops.minimum(ops.cast(ops.subtract(wanted, lowest), UINT64), span)
        return ops.take(ops.constant(values[owners]), slots, 0)

    multipliers, shift, owners = _cuckoo_table(codes)
    table, slots = ops.constant(codes[owners]), ops.scalar(len(owners), UINT64)
    for multiplier in multipliers:
        own = ops.elementwise("shift_right", ops.multiply(ops.cast(wanted, UINT64), int(multiplier)), shift)
        slots = ops.select(ops.equal(ops.take(table, own, 0), wanted), own, slots)
    return ops.take(ops.constant(values[np.append(owners, -1)]), slots, 0)


def _encode(x: Tensor) -> Tensor:
    """An int64 that equal keys share."""
    if not x.dtype.is_float:
        return ops.cast(x, INT64)
    x = ops.cast(x, FLOAT64)
    return ops.select(ops.equal(x, 0), 0, ops.select(ops.equal(x, x), bitcast(x, INT64), _NAN))


def _cuckoo_table(codes: Array) -> tuple[Array, int, Array]:
    """Two multiply-shift hash functions, and for each slot the number of the code in it. A spare slot has the first."""
    generator = np.random.default_rng(0)
    for attempt in itertools.count():
        bits = (5 * len(codes) // 2).bit_length() + attempt // 8
        multipliers = generator.integers(0, 1 << 64, 2, np.uint64) | np.uint64(1)
        homes = (multipliers[:, None] * codes.view(np.uint64) >> np.uint64(64 - bits)).astype(np.int64)
        owners, sides, homeless = np.full(1 << bits, -1), np.zeros(len(codes), np.int64), np.arange(len(codes))
        for _ in range(_MAX_ROUNDS):
            slots, firsts = np.unique(homes[sides[homeless], homeless], return_index=True)
            evicted, owners[slots] = owners[slots], homeless[firsts]
            homeless = np.concatenate([np.delete(homeless, firsts), evicted[evicted >= 0]])
            sides[homeless] ^= 1
            if not len(homeless):
                return multipliers, 64 - bits, np.maximum(owners, 0)
    raise AssertionError


@dataclass(frozen=True)
class SearchSorted(Map):
    """For each of `[rows, marks]`, how many elements of its row of the ascending `[rows, length]` are not above it."""

    is_heavy = True

    #: Whether equal elements are left out too.
    is_strict: bool = False

    def infer(self, table: TensorType, marks: TensorType) -> TensorType:
        self.expect(table.dtype is marks.dtype and table.shape[:-1] == marks.shape[:-1], "matching rows", table, marks)
        return TensorType(INT64, marks.shape)

    def reference(self, table: Array, marks: Array) -> Array:
        return np.asarray((np.less if self.is_strict else np.less_equal)(table[..., None, :], marks[..., None]).sum(-1))

    def element(self, k: KernelBuilder, index: Index, table: Operand, marks: Operand) -> Value:
        """The search has no branch, and all lanes take equally many steps."""
        length, mark = table.shape[-1], marks[index]
        passed, left = k.variable(0), k.variable(length + 1, lanes=1)
        with k.repeat(lambda: left.get() > 1):
            half = left.get() >> 1
            further = passed.get() + half
            seen = table[*index[:-1], k.size_near(further - 1, index[-1], below=length)]
            passed.set(where(seen < mark if self.is_strict else seen <= mark, further, passed.get()))
            left.set(left.get() - half)
        return passed.get()

    def cost(self, table: TensorType, marks: TensorType) -> Size:
        return 8 * sizes.guess(table.shape[-1]).bit_length()
