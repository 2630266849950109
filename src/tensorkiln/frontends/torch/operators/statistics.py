"""Order statistics, searches, distinct values and histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64, UINT8
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call, Operand, ranked, typed
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.graph import Tensor
from tensorkiln.ops.data_checks import asserted, in_range
from tensorkiln.ops.indexing import follows_except, scatter
from tensorkiln.ops.reduction import require_elements
from tensorkiln.ops.special.lookup import SearchSorted
from tensorkiln.ops.special.scan import accumulate
from tensorkiln.ops.special.sort import arg_extreme, equal_or_both_nan, sort, unique
from tensorkiln.runtime.torch_tensors import dtype_of
from tensorkiln.sizes import Size


def _ordered(x: Tensor) -> Tensor:
    """With an axis, and of a type that can be compared."""
    return ranked(ops.cast(x, UINT8) if x.dtype is BOOL else x)


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, [x.count])


def _positions(x: Tensor, axis: int) -> Tensor:
    return ops.along(ops.iota(x.shape[axis]), axis, x.rank)


def _take_along(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return ops.gather(x, follows_except(axis % x.rank, x.rank), [places], places.shape)


def _picked(call: Call, found: Sequence[Tensor], places: Tensor, axis: int) -> list[Tensor]:
    """From each of these, one element of each line along the axis."""
    places = ops.broadcast_to(places, ops.with_axis(found[0].shape, axis, 1))
    return [ops.reshape(_take_along(each, places, axis), call.shape) for each in found]


@converter("kthvalue")
def kth_value(call: Call, x: Tensor, count: Size, axis: int) -> list[Tensor]:
    ops.require(sizes.less(0, count), "counts from 1, but got {0}", count)
    return _picked(call, sort(_ordered(x), axis, count), ops.scalar(count - 1, INT64), axis)


@converter("median.dim", "nanmedian.dim")
def median(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    """The lower of two middles. NaN sorts last, so the count of numbers is the place of the first."""
    require_elements(x := _ordered(x), [axis])
    length, numbers = x.shape[axis], ops.reduce("add", ops.cast(ops.equal(x, x), INT64), [axis])
    places = ops.divide(ops.maximum(ops.subtract(numbers, 1), 0), 2)
    if call.name == "median":
        places = ops.select(ops.equal(numbers, length), places, numbers)
    return _picked(call, sort(x, axis), places, axis)


@converter("median", "nanmedian")
def median_of_all(call: Call, x: Tensor) -> Tensor:
    return typed(math.nan, x.dtype) if x.count == 0 and x.dtype.is_float else median(call, _flat(x), 0)[0]


@converter("mode")
def mode(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    """The end of the first of the longest runs, once it is sorted."""
    require_elements(x := _ordered(x), [axis])
    values, _ = found = sort(x, axis)
    places = _positions(x, axis)
    previous = ops.take(values, ops.maximum(ops.subtract(ops.iota(x.shape[axis]), 1), 0), axis)
    starts = accumulate("maximum", ops.select(ops.equal(values, previous), 0, places), axis)
    return _picked(call, found, arg_extreme(ops.subtract(places, starts), axis % x.rank, is_largest=True), axis)


@converter("cummax", "cummin")
def running_extreme(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    values = accumulate("maximum" if call.name == "cummax" else "minimum", x := _ordered(x), axis)
    return [values, accumulate("maximum", ops.select(equal_or_both_nan(x, values), _positions(x, axis), 0), axis)]


def _search(table: Tensor, marks: Tensor, *, is_right: bool) -> Tensor:
    """One table serves any shape of marks. NaN goes behind everything."""
    rows = _flat(marks) if table.rank == 1 else ops.with_shape(marks, (*table.shape[:-1], marks.shape[-1]))
    found = ops.reshape(ops.apply(SearchSorted(not is_right), table, rows), marks.shape)
    return ops.select(ops.equal(marks, marks), found, table.shape[-1])


@converter("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    call: Call, table: Tensor, marks: Operand, *, right: bool, side: str | None = None, sorter: Tensor | None = None
) -> Tensor:
    dtype = dtype_of(torch.result_type(*map(call.argument_example, (0, 1))))
    if sorter is not None:
        table = _take_along(table, in_range(sorter, "the sorter", 0, table.shape[-1] - 1), -1)
    return _search(ops.cast(table, dtype), typed(marks, dtype), is_right=right or side == "right")


@converter("bucketize.Tensor")
def bucketize(call: Call, x: Tensor, borders: Tensor, *, right: bool) -> Tensor:
    ops.require(int(borders.rank == 1), f"needs boundaries with 1 dimension, but they have {borders.rank}")
    return search_sorted(call, borders, x, right=right)


@converter("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
def distinct(call: Call, x: Tensor, *, dim: int | None = None) -> list[Tensor]:
    """A result that was not asked for is empty."""
    values, *others = example_of(call.node)
    if any(y.dtype is not torch.int64 for y in others) or (is_fixed(values.shape) and x.count != 0):
        raise UnsupportedError("is traced with the wrong types by this release of PyTorch")
    lines = _ordered(_flat(x) if dim is None else x)
    found = unique(lines, (dim or 0) % lines.rank, is_consecutive="consecutive" in call.name, merges_nan=False)
    inverse = ops.reshape(found.inverse, x.shape) if dim is None else found.inverse
    nothing = ops.full([0], 0, INT64)
    pairs = zip((inverse, found.counts), others, strict=False)
    return [found.values, *(nothing if is_fixed(seen.shape) and seen.shape == (0,) else y for y, seen in pairs)]


def _tally(bins: Tensor, count: Size, weights: Tensor) -> Tensor:
    """The weights' sum in each bin. A bin that does not exist takes nothing."""
    weights = ops.broadcast_to(weights, bins.shape)
    return scatter(ops.full([count], 0, weights.dtype), [None], [bins], weights, "add", drops_outside=True)


@converter("bincount")
def count_bins(call: Call, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    bins = in_range(x, "the bins", 0, sizes.LARGEST_AXIS - 1)
    count = ops.maximum(ops.add(ops.maximum(ops.reduce("maximum", bins, [0]), -1), 1), least)
    return _tally(bins, ops.read_size(count, sizes.Symbol("bins")), call.computed(weights or 1))


@converter("histc")
def histogram_of_range(call: Call, x: Tensor, count: Size, lowest: Operand, highest: Operand) -> Tensor:
    """Equal ends stand for the range of the data."""
    x = call.computed(_flat(x))
    low, high = call.computed(lowest), call.computed(highest)
    if lowest == highest or not all(isinstance(end, int | float) for end in (lowest, highest)):
        is_open = ops.equal(low, high)
        low = ops.select(is_open, ops.reduce("minimum", x, [0]), low)
        high = ops.select(is_open, ops.reduce("maximum", x, [0]), high)
    margin = ops.cast(ops.equal(low, high), x.dtype)
    low, high = ops.subtract(low, margin), ops.add(high, margin)
    width = ops.subtract(high, low)
    is_finite = ops.elementwise("and", ops.less(0, width), ops.less(width, math.inf))
    scaled = ops.divide(ops.multiply(ops.subtract(x, low), count), asserted(width, is_finite, "needs a finite range"))
    bins = ops.select(ops.equal(ops.clip(x, low, high), x), ops.minimum(scaled, count - 1), -1)
    return _tally(ops.cast(bins, INT64), count, ops.scalar(1, INT64))
