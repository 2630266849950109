"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import cast, get_args

import numpy as np

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, checked_axes, required_sizes
from tensorkiln.frontends.onnx.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.nn.resize import (
    CoordinateMap,
    Filter,
    Rounding,
    Scaling,
    coordinate_map,
    coordinate_type,
    interpolate,
    resize_nearest,
    scaling_between,
    take_nearest,
)
from tensorkiln.sizes import Size, Symbol

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_FINEST_SCALE = 1 << 30


#: Each belongs to one mode, one transformation or one way to give the new size.
_CONDITIONAL = ("cubic_coeff_a", "exclude_outside", "antialias", "extrapolation_value", "keep_aspect_ratio_policy")


# Scales are always used, but `_elements` may read the pieces that they were joined from.
@converter("Resize", ignorable=[*_CONDITIONAL, "roi", "scales"])
def resize(
    node: SourceNode, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, roi)
    axes = checked_axes(node.integers("axes", range(x.rank)), x.rank)
    roi, scales, lengths = (None if given is None or given.count == 0 else given for given in (roi, scales, lengths))
    if lengths is not None:
        ops.require_equal(scales.count if scales else 0, 0, "needs either scales or sizes, but got both")
        scalings = _to_lengths(node, [x.shape[axis] for axis in axes], lengths)
    elif scales is not None:
        scalings = _by_scales([x.shape[axis] for axis in axes], scales)
    else:
        raise ModelError("needs either scales or sizes")
    by_axis = dict(zip(axes, scalings, strict=True))
    transform = node.choice("coordinate_transformation_mode", _TRANSFORMS, "half_pixel")
    rounding = cast(Rounding, node.choice("nearest_mode", get_args(Rounding), "round_prefer_floor"))
    if transform == "tf_crop_and_resize":
        return _crop(node, x, roi, by_axis, rounding)

    mappings = {axis: coordinate_map(transform, x.shape[axis], scaling) for axis, scaling in by_axis.items()}
    mappings = {axis: mapping for axis, mapping in mappings.items() if by_axis[axis] != (x.shape[axis], 1, 1)}
    if _mode(node) != "nearest":
        points = {axis: mapping.points(coordinate_type(x)) for axis, mapping in mappings.items()}
        return _interpolate(node, x, points, by_axis)
    for axis, mapping in mappings.items():
        x = resize_nearest(x, axis, mapping, rounding)
    return x


@converter("Upsample", ignorable=["scales"])
def upsample(node: SourceNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    if node.has("height_scale"):
        scales = ops.constant([1, 1, node.number("height_scale"), node.number("width_scale")], FLOAT32)
    scalings = _by_scales(x.shape, scales or ops.constant(node.numbers("scales"), FLOAT32))
    points = {}
    for axis, scaling in enumerate(scalings):
        mapping = coordinate_map("asymmetric", x.shape[axis], scaling)
        if _mode(node) == "nearest":
            # These old operators round down when they enlarge, and up when they shrink.
            start = sizes.less(scaling.up, scaling.down) * (mapping.unit - 1)
            x = resize_nearest(x, axis, mapping._replace(start=start), "floor")
        elif scaling != (x.shape[axis], 1, 1):
            points[axis] = mapping.points(coordinate_type(x))
    return _interpolate(node, x, points, {})


def _mode(node: SourceNode) -> str:
    return node.choice("mode", ("nearest", "linear", "bilinear", "cubic"), "nearest")


def _interpolate(node: SourceNode, x: Tensor, points: dict[int, Tensor], scalings: dict[int, Scaling]) -> Tensor:
    slope = node.number("cubic_coeff_a", -0.75) if _mode(node) == "cubic" else None
    filter = Filter(slope, node.flag("exclude_outside"))
    antialias_scales = {
        axis: (scaling.down, scaling.up) for axis, scaling in scalings.items() if node.flag("antialias")
    }
    return interpolate(x, points, filter, antialias_scales) if points else x


def _crop(node: SourceNode, x: Tensor, roi: Tensor | None, scalings: dict[int, Scaling], rounding: Rounding) -> Tensor:
    if roi is None:
        raise ModelError("needs a region of interest to crop")
    dtype = coordinate_type(x)
    roi = ops.cast(ops.with_shape(roi, [2 * len(scalings)]), dtype)
    points, are_inside = {}, []
    for index, (axis, scaling) in enumerate(scalings.items()):
        start, end = (ops.narrow(roi, 0, i, 1) for i in (index, index + len(scalings)))
        last, is_single = x.shape[axis] - 1, sizes.equals(scaling.length, 1)
        fractions = CoordinateMap(scaling.length, 2, is_single, 2 * sizes.maximum(scaling.length - 1, 1)).points(dtype)
        points[axis] = ops.multiply(ops.add(ops.multiply(fractions, ops.subtract(end, start)), start), last)
        are_inside.append(ops.along(ops.equal(ops.clip(points[axis], 0, last), points[axis]), axis, x.rank))
    if _mode(node) == "nearest":
        x = reduce(lambda x, axis: take_nearest(x, axis, points[axis], rounding), points, x)
    else:
        x = _interpolate(node, x, points, scalings)
    outside = ops.cast(ops.scalar(node.number("extrapolation_value", 0), FLOAT32), x.dtype)
    return ops.select(reduce(ops.minimum, are_inside), x, outside)


def _to_lengths(node: SourceNode, olds: Sequence[Size], lengths: Tensor) -> list[Scaling]:
    news = required_sizes(node, "sizes", ops.with_shape(lengths, [len(olds)]))
    scalings = [scaling_between(old, as_length(new, "sizes")) for old, new in zip(olds, news, strict=True)]
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy == "stretch":
        return scalings
    _, up, down = scalings[0]
    for other in scalings[1:]:
        margin = other.up * down - up * other.down
        is_chosen = sizes.less(margin if policy == "not_larger" else -margin, 0)
        up, down = sizes.select(is_chosen, other.up, up), sizes.select(is_chosen, other.down, down)
    up, down = sizes.maximum(up, 1), sizes.maximum(down, 1)
    return [Scaling((2 * old * up + down) // (2 * down), up, down) for old in olds]


def _by_scales(olds: Sequence[Size], scales: Tensor) -> list[Scaling]:
    scalings = []
    for old, scale in zip(olds, _elements(ops.cast(ops.with_shape(scales, [len(olds)]), FLOAT32)), strict=True):
        if scale.is_constant:
            up, down = _simplest(ops.value_of(scale).item()).as_integer_ratio()
            scalings.append(Scaling(old * up // down, up, down))
        else:
            scalings.append(_read_scaling(old, scale))
    return scalings


def _elements(vector: Tensor) -> list[Tensor]:
    """Exporters join constant scales for the batch and the channels to computed ones. Those must stay constant."""
    if vector.node and isinstance(vector.operator, ops.Concat):
        return [element for piece in vector.node.inputs for element in _elements(piece)]
    assert isinstance(vector.count, int)
    return [ops.narrow(vector, 0, index, 1) for index in range(vector.count)]


def _simplest(scale: float) -> Fraction:
    """A simple fraction that rounds to this float32: a scale of 0.7 means 7/10, though the float is a little less."""
    if not 1 / _FINEST_SCALE <= scale <= sizes.LARGEST_AXIS:
        raise ModelError(f"needs positive scales of an ordinary size, but got {scale}")
    candidates = (Fraction(scale).limit_denominator(1 << bits) for bits in range(64))
    return next(candidate for candidate in candidates if np.float32(candidate) == scale)


def _read_scaling(old: Size, scale: Tensor) -> Scaling:
    is_usable = ops.elementwise("and", ops.less_equal(1 / _FINEST_SCALE, scale), ops.less(scale, 2.0**20))
    exact = ops.multiply(ops.select(is_usable, scale, 0), old)
    new = ops.cast(ops.minimum(exact, 2.0**40), INT64)
    # A scale that leads to a whole length stands for the ratio of the lengths.
    is_ratio = ops.elementwise("and", ops.equal(ops.cast(new, FLOAT32), exact), ops.less(0, new))
    fine = ops.select(is_usable, ops.cast(ops.multiply(scale, _FINEST_SCALE), INT64), 0)
    up = ops.read_size(ops.select(is_ratio, new, fine), Symbol("scale numerator", below=1 << 51))
    denominator = ops.select(is_ratio, old, ops.scalar(_FINEST_SCALE, INT64))
    down = ops.read_size(denominator, Symbol("scale denominator", lowest=1))
    ops.require(sizes.less(0, up), "needs positive scales of an ordinary size")
    return Scaling(ops.read_size(new, Symbol("resized length")), sizes.maximum(up, 1), down)
