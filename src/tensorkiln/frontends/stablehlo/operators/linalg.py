"""Contractions, convolutions and triangular matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT32
from tensorkiln.frontends.stablehlo.operators.reduction import pairs_in
from tensorkiln.frontends.stablehlo.registry import converter
from tensorkiln.frontends.stablehlo.translation import Call
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.checks import divide_evenly
from tensorkiln.ops.linalg import einsum
from tensorkiln.ops.nn.conv_transpose import conv_transpose
from tensorkiln.ops.special.triangular import cholesky, solve_triangular, swapped
from tensorkiln.sizes import Shape


def _promoted(call: Call, *operands: Tensor) -> list[Tensor]:
    """In the type that products are summed in. It is the result's, unless that would round an operand."""
    dtype = INT32 if call.dtype is BOOL else call.dtype
    dtype = max((dtype, *(x.dtype for x in operands)), key=lambda each: (each.is_float, each.bits))
    dtype = dtype.computed if dtype.bits < 16 else dtype
    return [ops.cast(x, dtype) for x in operands]


class _Side(NamedTuple):
    """An operand of a contraction, and its axes."""

    x: Tensor
    batch: Sequence[int]
    inner: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(self.x.rank) if axis not in self.batch and axis not in self.inner]

    def lengths(self, axes: Sequence[int]) -> Shape:
        return tuple(self.x.shape[axis] for axis in axes)

    @property
    def fitness_for_rows(self) -> tuple[bool, bool]:
        """A weight belongs on the right of a matmul. On its left, the depth comes last."""
        return not self.x.is_constant, self.x.rank - 1 in self.inner


@converter("dot_general")
def dot_general(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """JAX orders an einsum's operands to save a transpose. Transposes are free here, so the order is chosen anew."""
    numbers = call["dot_dimension_numbers"]
    left, right = (
        _Side(x, numbers[f"{side}_batching_dimensions"], numbers[f"{side}_contracting_dimensions"])
        for side, x in zip(("lhs", "rhs"), _promoted(call, a, b), strict=True)
    )
    if right.fitness_for_rows <= left.fitness_for_rows:
        return ops.cast(_contract(left, right), call.dtype)
    result, front, middle = _contract(right, left), len(left.batch), len(left.batch) + len(right.free)
    return ops.cast(
        ops.transpose(result, [*range(front), *range(middle, result.rank), *range(front, middle)]), call.dtype
    )


def _contract(left: _Side, right: _Side) -> Tensor:
    batch, rows, columns = left.lengths(left.batch), left.lengths(left.free), right.lengths(right.free)
    # The depth is walked in the order in which the left operand has it.
    own, others = zip(*sorted(zip(left.inner, right.inner, strict=True)), strict=True) if left.inner else ((), ())
    inner = left.lengths(own)
    a = ops.transpose(left.x, [*left.batch, *left.free, *own])
    b = ops.with_shape(ops.transpose(right.x, [*right.batch, *others, *right.free]), batch + inner + columns)
    if not inner:
        return ops.multiply(
            ops.reshape(a, a.shape + (1,) * len(columns)), ops.reshape(b, batch + (1,) * len(rows) + columns)
        )
    depth, height = sizes.product(inner), (sizes.product(rows),) if batch or not rows else rows
    product = ops.matmul(
        ops.reshape(a, (*batch, *height, depth)), ops.reshape(b, (*batch, depth, sizes.product(columns)))
    )
    return ops.reshape(product, batch + rows + columns)


@converter("dot")
def dot(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.cast(ops.matmul(*_promoted(call, a, b)), call.dtype)


@converter("einsum", "unary_einsum")
def contraction(call: Call, *operands: Tensor) -> Tensor:
    return ops.cast(einsum(call["einsum_config"].replace(" ", ""), _promoted(call, *operands)), call.dtype)


@converter("convolution", "dynamic_conv")
def convolution(call: Call, x: Tensor, weights: Tensor, given: Tensor | None = None) -> Tensor:
    if 0 in call.type().shape:
        return ops.full(call.shape, 0, call.dtype)
    numbers, rank = call["dimension_numbers"], x.rank - 2

    def order(tensor: str, first: str, second: str) -> list[int]:
        leading = [numbers[f"{tensor}_{name}_dimension"] for name in (first, second)]
        return [*leading, *numbers[f"{tensor}_spatial_dimensions"]]

    x, weights = _promoted(call, x, weights)
    x = ops.transpose(x, order("input", "batch", "feature"))
    weights = ops.transpose(weights, order("kernel", "output_feature", "input_feature"))
    for axis, is_reversed in enumerate(call.get("window_reversal") or (), 2):
        weights = ops.flip(weights, axis) if is_reversed else weights
    groups = call["feature_group_count"]
    if (batches := call["batch_group_count"]) > 1:
        # Each part of the batch meets its own filters, as a group of channels does.
        images, groups = divide_evenly(x.shape[0], batches), batches
        parts = ops.move_axis(ops.reshape(x, [batches, images, *x.shape[1:]]), 0, 1)
        x = ops.reshape(parts, [images, batches * x.shape[1], *x.shape[2:]])

    strides, spacings, dilations = (
        call.get(name) or [1] * rank for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding: Any = pairs_in(given) if given else call.get("padding") or [(0, 0)] * rank
    axes = zip(weights.shape[2:], strides, dilations, padding, strict=True)
    windows = [Window(size, stride, dilation, *margins) for size, stride, dilation, margins in axes]
    if not rank:
        result = ops.squeeze(ops.conv(ops.unsqueeze(x, 2), ops.unsqueeze(weights, 2), [Window(1)], groups), 2)
    elif set(spacings) == {1}:
        before, after = ([0, 0, *(sizes.minimum(margins[side], 0) for margins in padding)] for side in range(2))
        windows = [w._replace(before=sizes.maximum(w.before, 0), after=sizes.maximum(w.after, 0)) for w in windows]
        result = ops.conv(ops.pad(x, before, after), weights, windows, groups)
    else:
        result = _conv_of_dilated(x, weights, windows, spacings, groups)
    wanted = order("output", "batch", "feature")
    return ops.cast(ops.transpose(result, [wanted.index(axis) for axis in range(x.rank)]), call.dtype)


def _conv_of_dilated(
    x: Tensor, weights: Tensor, windows: Sequence[Window], spacings: Sequence[int], groups: int
) -> Tensor:
    """A convolution over an input with zeros between its elements is a transposed one, which never reads them."""
    filters, depth, *taps = weights.shape
    weights = ops.reshape(weights, [groups, divide_evenly(filters, groups), depth, *taps])
    weights = ops.reshape(ops.move_axis(weights, 1, 2), [groups * depth, filters // groups, *taps])
    for axis in range(2, weights.rank):
        weights = ops.flip(weights, axis)
    transposed = [
        Window(w.size, spacing, w.dilation, w.span - 1 - w.before, w.span - 1 - w.after)
        for w, spacing in zip(windows, spacings, strict=True)
    ]
    result, steps = conv_transpose(x, weights, transposed, groups), [1, 1, *(window.stride for window in windows)]
    return ops.strided_slice(result, [0] * x.rank, steps, list(map(sizes.ceil_divide, result.shape, steps)))


@converter("cholesky")
def cholesky_factor(call: Call, a: Tensor) -> Tensor:
    return swapped(cholesky(swapped(a))) if call.get("lower") else cholesky(a)


@converter("triangular_solve")
def triangular_solve(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Transposing brings each of its forms to that of a matrix on the left."""
    is_left, is_lower = call["left_side"], call["lower"]
    if (call["transpose_a"] != "NO_TRANSPOSE") == is_left:
        a, is_lower = swapped(a), not is_lower
    x = solve_triangular(a, b if is_left else swapped(b), is_lower=is_lower, has_unit_diagonal=call["unit_diagonal"])
    return x if is_left else swapped(x)
