"""Cutting tensors apart, joining them, and padding them."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.arguments import as_scalar, axes_from, required_sizes, sizes_from
from tensorkiln.frontends.onnx.node import SourceNode
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length, divide_evenly, is_from_data
from tensorkiln.ops.slicing import extend, slice_range, split
from tensorkiln.sizes import Size


@converter("Slice", "DynamicSlice")
def strided_slice(
    node: SourceNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = required_sizes(node, "starts", starts), required_sizes(node, "ends", ends)
    strides = sizes_from(node, "steps", steps) or [1] * len(firsts)
    cut = axes_from(node, axes, x.rank) or range(min(len(firsts), x.rank))
    if not len(firsts) == len(lasts) == len(strides) == len(cut):
        raise ModelError(f"needs as many starts, ends, axes and steps, and no more than {x.type} has axes")
    ranges: list[tuple[Size, Size, Size]] = [(0, 1, length) for length in x.shape]
    for axis, first, last, stride in zip(cut, firsts, lasts, strides, strict=True):
        ranges[axis] = slice_range(first, last, stride, x.shape[axis])
    return ops.strided_slice(x, *zip(*ranges, strict=True)) if ranges else x


@converter("Split")
def split_axis(node: SourceNode, x: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
    axis, count = node.axis(x.rank, default=0), node.output_count
    whole = x.shape[axis]
    if not (parts := sizes_from(node, "split", lengths)):
        longest = sizes.ceil_divide(whole, count) if node.opset >= 18 else divide_evenly(whole, count)
        parts = [longest] * (count - 1) + [whole - longest * (count - 1)]
    if len(parts) != count or node.integer("num_outputs", count) != count:
        raise ModelError(f"has {count} outputs, which is not the number of its parts")
    parts = [as_length(part, "parts of a size") for part in parts]
    total = sizes.total(parts)
    ops.require(sizes.equals(total, whole), "has parts that add up to {0}, for an axis of size {1}", total, whole)
    return split(x, axis, parts)


@converter("Concat")
def concat(node: SourceNode, first: Tensor, *rest: Tensor) -> Tensor:
    axis = node.axis(first.rank, default=1) if node.opset < 4 else node.axis(first.rank)
    return ops.concat([first, *rest], axis)


@converter("Pad", harmless=["value"])
def pad(
    node: SourceNode, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts = required_sizes(node, "paddings" if node.opset < 2 else "pads", pads)
    padded = range(x.rank) if (named := axes_from(node, axes, x.rank)) is None else named
    if len(amounts) != 2 * len(padded):
        raise ModelError(f"needs {2 * len(padded)} pads, but got {len(amounts)}")
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for axis, front, back in zip(padded, amounts, amounts[len(padded) :], strict=False):
        before[axis], after[axis] = front, back
        for amount in filter(is_from_data, (front, back)):
            as_length(sizes.maximum(amount, -amount), "pads of a size")
        as_length(front + x.shape[axis] + back, "a padded size")

    mode = node.choice("mode", ["constant", "reflect", "edge", "wrap"], "constant")
    if mode == "constant":
        fill = node.number("value", 0) if value is None or value.count == 0 else as_scalar(value, "constant_value")
        return ops.pad(x, before, after, ops.cast(fill, x.dtype) if isinstance(fill, Tensor) else fill)
    for axis in padded:
        as_length(x.shape[axis] + sizes.minimum(before[axis], 0) + sizes.minimum(after[axis], 0), "a cropped size")
        x = extend(x, axis, before[axis], after[axis], mode)
    return x
