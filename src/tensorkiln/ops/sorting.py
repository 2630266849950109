"""Order: sorting, the extremes of an axis, and distinct elements. NaN counts as the largest value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32, INT64, Array, DType
from tensorkiln.graph import Tensor, TensorType
from tensorkiln.kernel import KernelBuilder, Value
from tensorkiln.ops.forms import Operand, Procedure, Result
from tensorkiln.ops.orders import key_type, select_first, sort_by_digits, sort_key
from tensorkiln.ops.scanning import accumulate, true_positions
from tensorkiln.ops.scattering import scatter
from tensorkiln.sizes import Index, Shape, Size

#: A heap is the faster for up to so many rows, and one in so many more.
_FEWEST_FOR_RADIX = 48
_SHARE_FOR_RADIX = 64


@dataclass(frozen=True)
class Rank(Procedure):
    """The positions of the first `count` rows of `[..., rows, width]`, once sorted like words in a dictionary.

    Equal rows keep their order.
    """

    count: Size
    is_descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, (*x.shape[:-2], self.count))

    def reference(self, x: Array) -> Array:
        places = np.unique(x, return_inverse=True)[1].reshape(x.shape) * (-1 if self.is_descending else 1)
        ties = np.broadcast_to(np.arange(x.shape[-2]), x.shape[:-1])
        return np.asarray(np.lexsort([ties, *np.moveaxis(places, -1, 0)[::-1]]))[..., : self.count]

    def space(self, x: TensorType) -> Shape:
        return x.shape[:-2]

    def run(self, k: KernelBuilder, index: Index, operands: Sequence[Operand], results: Sequence[Result]) -> None:
        (x,), (result,) = operands, results
        rows, width = x.shape[-2:]
        keys = k.scratch(key_type(x.dtype), rows * width)
        for column in k.loop(width):
            for row in k.vectors(rows):
                key = sort_key(x[*index, row, column])
                keys[column * rows + row] = ~key if self.is_descending else key

        def sink(place: Size, row: Value) -> None:
            result[*index, place] = row

        is_large_share = sizes.less(_FEWEST_FOR_RADIX + rows // _SHARE_FOR_RADIX, self.count)
        for is_chosen, method in ((is_large_share, sort_by_digits), (1 - is_large_share, select_first)):
            if (condition := is_chosen * sizes.less(0, self.count)) != 0:
                with k.when(condition):
                    method(k, keys, rows, width, self.count, sink)


def sort(x: Tensor, axis: int, count: Size | None = None, *, is_descending: bool = False) -> tuple[Tensor, Tensor]:
    """The first `count` elements of an axis once it is sorted, or all, and where they were. The sort is stable."""
    axis %= x.rank
    length = x.shape[axis]
    count = length if count is None else count
    ops.require(sizes.within(count, length + 1), "cannot take {0} elements from an axis of size {1}", count, length)
    order = ops.apply(Rank(count, is_descending), ops.unsqueeze(ops.move_axis(x, axis, -1), -1))
    order = ops.move_axis(order, -1, axis)
    return ops.gather(x, [None if other == axis else other for other in range(x.rank)], [order], order.shape), order


def find_extreme(x: Tensor, axis: int, *, is_largest: bool, prefers_last: bool = False) -> Tensor:
    """Where the largest or the smallest element is; a NaN beats both. The axis stays, with size 1."""
    length = x.shape[axis]
    ops.require(sizes.less(0, length), "cannot find an extreme along an empty axis")
    extreme = ops.reduce("maximum" if is_largest else "minimum", x, [axis])
    is_found = is_same(x, extreme)
    dtype = INT32 if sizes.proves_at_most(length, sizes.LARGEST_AXIS) else INT64
    positions = ops.along(ops.cast(ops.iota(length), dtype), axis, x.rank)
    candidates = ops.select(is_found, positions, 0 if prefers_last else dtype.highest)
    return ops.cast(ops.reduce("maximum" if prefers_last else "minimum", candidates, [axis]), INT64)


def is_same(a: Tensor, b: Tensor) -> Tensor:
    """Whether they are equal, or both NaN."""
    if not a.dtype.is_float:
        return ops.equal(a, b)
    is_either_number = ops.elementwise("or", ops.equal(a, a), ops.equal(b, b))
    return ops.elementwise("or", ops.equal(a, b), ops.elementwise("not", is_either_number))


def look_up(keys: Array, values: Array, wanted: Tensor, default: float) -> Tensor:
    """The value that goes with each wanted key, or the default, by binary search. Of equal keys the last counts."""
    if not len(keys):
        return ops.full(wanted.shape, default, DType.of(values.dtype))
    order = np.argsort(keys, kind="stable")
    table, place = ops.constant(keys[order], wanted.dtype), ops.full(wanted.shape, 0, INT64)
    for bit in reversed(range(len(keys).bit_length())):
        further = ops.minimum(ops.add(place, 1 << bit), len(keys) - 1)
        is_reached = ops.less_equal(ops.take(table, further, 0), wanted)
        place = ops.select(ops.maximum(is_reached, ops.elementwise("not", ops.equal(wanted, wanted))), further, place)
    return ops.select(
        is_same(ops.take(table, place, 0), wanted), ops.take(ops.constant(values[order]), place, 0), default
    )


class Distinct(NamedTuple):
    values: Tensor
    #: Where each value first appears.
    firsts: Tensor
    #: For each element of the source, which value it is.
    inverse: Tensor
    counts: Tensor


def distinct(x: Tensor, axis: int, *, is_sorted: bool = True) -> Distinct:
    """The different slices along an axis, sorted or in the order in which they appear."""
    length = x.shape[axis]
    rows = ops.reshape(ops.move_axis(x, axis, 0), [length, sizes.product(ops.with_axis(x.shape, axis, 1))])
    order = ops.apply(Rank(length), rows)
    places = ops.iota(length)
    ordered = ops.take(rows, order, 0)
    previous = ops.take(ordered, ops.maximum(ops.subtract(places, 1), 0), 0)
    is_repeat = ops.squeeze(ops.reduce("minimum", is_same(ordered, previous), [1]), 1)
    is_first = ops.elementwise("or", ops.elementwise("not", is_repeat), ops.equal(places, 0))

    starts = true_positions(is_first, "distinct")
    firsts = ops.take(order, starts, 0)
    counts = ops.subtract(ops.pad(starts, [-1], [1], ops.scalar(length, INT64)), starts)
    groups = ops.subtract(accumulate("add", ops.cast(is_first, INT64), 0), 1)
    if not is_sorted:
        firsts, by_appearance = sort(firsts, 0)
        counts, groups = ops.take(counts, by_appearance, 0), ops.take(_inverted(by_appearance), groups, 0)
    return Distinct(ops.take(x, firsts, axis), firsts, ops.take(groups, _inverted(order), 0), counts)


def _inverted(permutation: Tensor) -> Tensor:
    return scatter(permutation, [None], [permutation], ops.iota(permutation.count))
