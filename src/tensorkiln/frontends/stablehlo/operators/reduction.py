"""Reductions, windowed reductions, prefix scans and sorts.

A region that is no plain sum, product or extreme runs on whole tensors, in a tree whose leaves keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops, sizes
from tensorkiln.dtypes import INT32
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.stablehlo.integers import agreeing, as_index
from tensorkiln.frontends.stablehlo.module import Block
from tensorkiln.frontends.stablehlo.operators.arithmetic import total_order_key
from tensorkiln.frontends.stablehlo.operators.regions import (
    Comparator,
    combiner_of,
    dtypes_of,
    finds_largest,
    only_operation,
    region_of,
)
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.control.if_loop import Iteration, loop
from tensorkiln.ops.grad.pool import max_pool_indices, pool_gradient
from tensorkiln.ops.indexing import follows_except
from tensorkiln.ops.matching import source_of, unbroadcast
from tensorkiln.ops.nn.conv_pool import Planes, im2col, output_shape
from tensorkiln.ops.reduction import Combiner, identity_of
from tensorkiln.ops.shapes import dilate
from tensorkiln.ops.special.scan import accumulate
from tensorkiln.ops.special.sort import arg_extreme, sort
from tensorkiln.sizes import Size

_ALONE = Window(1)


def _inputs_and_initial(region: Block, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    promoted = [ops.cast(x, dtype) for x, dtype in zip(operands, dtypes_of(region), strict=False)]
    return agreeing(promoted[: len(promoted) // 2]), promoted[len(promoted) // 2 :]


def _starting_from(initial: Tensor, combiner: Combiner, x: Tensor) -> Tensor:
    is_neutral = ops.number_in(initial) == identity_of(combiner, x.dtype)
    return x if is_neutral else ops.elementwise(combiner, initial, x)


@converter("reduce")
def reduce(call: Call, *operands: Tensor) -> list[Tensor]:
    region, axes = region_of(call), sorted(call["dimensions"])
    inputs, initial = _inputs_and_initial(region, operands)
    x = inputs[0]
    if combiner := combiner_of(region):
        return [_starting_from(initial[0], combiner, ops.squeeze(ops.reduce(combiner, x, axes), *axes))]
    if (
        len(axes) == 1
        and _counts_along(inputs[-1], axes[0])
        and (is_largest := finds_largest(call, region)) is not None
    ):
        combiner = "maximum" if is_largest else "minimum"
        if list(map(ops.number_in, initial)) == [identity_of(combiner, x.dtype), 0] and x.shape[axes[0]] != 0:
            positions = ops.cast(arg_extreme(x, axes[0], is_largest=is_largest), inputs[1].dtype)
            return [ops.squeeze(y, *axes) for y in (ops.reduce(combiner, x, axes), positions)]
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), sizes.product(x.shape[axis] for axis in axes)]
    return _fold(call, region, [ops.reshape(ops.transpose(y, kept + axes), shape) for y in inputs], initial)


def _counts_along(x: Tensor, axis: int) -> bool:
    vector = unbroadcast(x)
    if vector.shape != ops.with_axis((1,) * x.rank, axis, x.shape[axis]):
        return False
    while isinstance(vector.operator, ops.Reshape | ops.Cast) and vector.dtype.is_integer and vector.dtype.bits >= 32:
        vector = source_of(vector)
    return isinstance(vector.operator, ops.Iota)


def _fold(call: Call, region: Block, rows: Sequence[Tensor], initial: Sequence[Tensor]) -> list[Tensor]:
    """Reduce the last axis. One of a dynamic size takes a loop."""
    length, initial = rows[0].shape[-1], [ops.broadcast_to(x, rows[0].shape[:-1]) for x in initial]

    def step(position: Size, state: list[Tensor]) -> Iteration[Tensor]:
        return Iteration(call.mapped(region, [*state, *(ops.index_axis(x, -1, position) for x in rows)]))

    if not isinstance(length, int):
        return loop(step, initial, length)[0]
    while length > 1:
        pairs, odd = divmod(length, 2)
        halves = call.mapped(region, [ops.narrow(x, -1, first, pairs, 2) for first in range(2) for x in rows])
        rows = [ops.concat([y, ops.narrow(x, -1, 2 * pairs, odd)], -1) for x, y in zip(rows, halves, strict=True)]
        length = pairs + odd
    return list(step(0, initial).following) if length else initial


def _windows(lengths: Sequence[Size], strides: Any, dilations: Any, padding: Any) -> list[Window]:
    ones = [1] * len(lengths)
    if not all(isinstance(step, int) for step in (*(strides or ()), *(dilations or ()))):
        raise UnsupportedError("has dynamic strides or dilations, which are not supported")
    axes = zip(lengths, strides or ones, dilations or ones, padding or [(0, 0)] * len(ones), strict=True)
    return [Window(size, stride, dilation, *margins) for size, stride, dilation, margins in axes]


def pairs_in(padding: Tensor) -> list[tuple[Size, Size]]:
    flat = ops.as_sizes(padding)
    return list(zip(flat[::2], flat[1::2], strict=True))


@converter("reduce_window")
def reduce_window(call: Call, *operands: Tensor) -> list[Tensor]:
    windows = _windows(*map(call.get, ("window_dimensions", "window_strides", "window_dilations", "padding")))
    return _reduce_windows(call, operands, windows, call.get("base_dilations") or [1] * len(windows))


@converter("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(call: Call, *operands: Tensor) -> list[Tensor]:
    lengths, strides, spacings, dilations = map(ops.as_sizes, operands[-5:-1])
    return _reduce_windows(call, operands[:-5], _windows(lengths, strides, dilations, pairs_in(operands[-1])), spacings)


def _reduce_windows(
    call: Call, operands: Sequence[Tensor], windows: Sequence[Window], spacings: Sequence[Size]
) -> list[Tensor]:
    region = region_of(call)
    (inputs, initial), combiner = _inputs_and_initial(region, operands), combiner_of(region)
    if 0 in call.type().shape:
        return [ops.broadcast_to(x, call.shape) for x in initial]
    inputs = [dilate(x, spacings, fill) for x, fill in zip(inputs, initial, strict=True)]
    is_neutral = combiner is not None and ops.number_in(initial[0]) == identity_of(combiner, initial[0].dtype)
    if scan := _scanned_axis(windows, inputs[0]):
        if combiner and is_neutral:
            return [accumulate(combiner, inputs[0], scan[0], is_reversed=scan[1])]
        if isinstance(inputs[0].shape[scan[0]], int):
            return _scan(call, region, inputs, initial, *scan)
    if not is_neutral or not all(sizes.proves_nonnegative(sizes.minimum(w.before, w.after)) for w in windows):
        before, after = [w.before for w in windows], [w.after for w in windows]
        inputs = [ops.pad(x, before, after, fill) for x, fill in zip(inputs, initial, strict=True)]
        windows = [window._replace(before=0, after=0) for window in windows]
    if combiner:
        planes = Planes(windows)
        pooled = ops.pool(combiner, planes.of(inputs[0]), planes.windows) if planes.windows else planes.of(inputs[0])
        return [_starting_from(initial[0], combiner, planes.restored(pooled))]
    shape = [*output_shape(windows, inputs[0].shape), sizes.product(window.size for window in windows)]
    for size in shape:
        ops.require(sizes.at_most(0, size), "got an axis that is too short for its window")
    return _fold(call, region, [ops.reshape(im2col(ops.unsqueeze(x, 0, 1), windows), shape) for x in inputs], initial)


def _scanned_axis(windows: Sequence[Window], x: Tensor) -> tuple[int, bool] | None:
    """The axis and whether it is reversed, if each window reaches from an element to the start or the end of one."""
    moving = [axis for axis, window in enumerate(windows) if window != _ALONE]
    if len(moving) != 1:
        return None
    length = x.shape[moving[0]]
    forms = [Window(length, before=length - 1), Window(length, after=length - 1)]
    return (moving[0], windows[moving[0]] == forms[1]) if windows[moving[0]] in forms else None


def _scan(
    call: Call, region: Block, inputs: Sequence[Tensor], initial: Sequence[Tensor], axis: int, is_reversed: bool
) -> list[Tensor]:
    """Hillis and Steele's scan: each step doubles the reach."""
    totals, length = list(inputs), inputs[0].shape[axis]
    assert isinstance(length, int)
    for reach in (1 << power for power in range((length - 1).bit_length())):
        shift = -reach if is_reversed else reach
        moved = [ops.pad_axis(x, axis, shift, -shift, fill) for x, fill in zip(totals, initial, strict=True)]
        totals = call.mapped(region, [*totals, *moved] if is_reversed else [*moved, *totals])
    return call.mapped(region, [*initial, *totals])


@converter("select_and_scatter")
def select_and_scatter(call: Call, x: Tensor, gradient: Tensor, initial: Tensor) -> Tensor:
    """The gradient of a max pool or a min pool."""
    choice, sums = call.operation.regions
    test = only_operation(choice)
    direction = test.attributes.get("comparison_direction") if test and test.operands == choice.arguments else None
    if direction not in ("GE", "LE") or combiner_of(sums) != "add" or not x.dtype.is_float:
        raise UnsupportedError("is supported only as the gradient of a max pool or a min pool")
    lengths = call.get("window_dimensions") or [1] * x.rank
    planes = Planes(_windows(lengths, call.get("window_strides"), None, call.get("padding")))
    x = planes.of(x if direction == "GE" else ops.elementwise("negate", x))
    spread = pool_gradient(planes.of(gradient), planes.windows, x.shape[2:], max_pool_indices(x, planes.windows))
    return _starting_from(initial, "add", planes.restored(spread))


def _sorted(call: Call, operands: Sequence[Tensor], axis: int, count: Size | None = None) -> list[Tensor]:
    """A stable sort for each key, from the least significant one on."""

    def taken(x: Tensor, order: Tensor | None) -> Tensor:
        return x if order is None else ops.gather(x, follows_except(axis, x.rank), [order], order.shape)

    operands, order = agreeing(operands), None
    keys = Comparator(call, region_of(call)).keys(operands)
    for significance, (x, is_descending, is_total_order) in reversed(list(enumerate(keys))):
        x = taken(total_order_key(x) if is_total_order and x.dtype.is_float else x, order)
        positions = sort(x, axis, None if significance else count, is_descending=is_descending)[1]
        order = positions if order is None else taken(order, positions)
    return [taken(x, order) for x in operands]


@converter("sort")
def sort_by_comparator(call: Call, *operands: Tensor) -> list[Tensor]:
    return _sorted(call, operands, call.get("dimension", -1))


@converter("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def top_k(call: Call, x: Tensor, count: Tensor | None = None) -> list[Tensor]:
    keys = total_order_key(x) if x.dtype.is_float else x
    order = sort(keys, -1, as_index(count) if count else call["k"], is_descending=True)[1]
    return [ops.gather(x, follows_except(-1, x.rank), [order], order.shape), ops.cast(order, INT32)]


@converter("@ApproxTopK")
def approximate_top_k(call: Call, x: Tensor, positions: Tensor, *initial: Tensor) -> list[Tensor]:
    """It is exact."""
    axis = call["reduction_dim"]
    return _sorted(call, [x, positions], axis, call.type().shape[axis] or call["top_k"])
