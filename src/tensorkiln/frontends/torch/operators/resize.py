"""Upsampling, and sampling on a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from tensorkiln import ops, sizes
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn import resize
from tensorkiln.ops.nn.sampling import Interpolation, Padding, sample_grid, sample_grid_gradients
from tensorkiln.sizes import Shape, Size

_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_INTERPOLATED = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_ANTIALIASED = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")

Scales = Sequence[float] | float | None


def _scalings(before: Shape, after: Shape, *given: Scales) -> dict[int, resize.Scaling]:
    """For each axis of space, its new length and its scale as a numerator and a denominator."""
    scales = given[0] if isinstance(given[0], Sequence) else given
    scalings: dict[int, resize.Scaling] = {}
    for axis, (old, new, scale) in enumerate(zip(before[2:], after[2:], scales, strict=False), 2):
        if isinstance(scale, Tensor):
            raise UnsupportedError("with a scale that varies is not supported")
        if isinstance(scale, float | int) and scale > 0:
            scalings[axis] = resize.Scaling(new, *Fraction(scale).limit_denominator(1 << 24).as_integer_ratio())
        else:
            scalings[axis] = resize.scaling_between(old, new)
    return scalings


@converter(*_NEAREST, *(f"{name}.vec" for name in _NEAREST))
def upsample_nearest(
    call: Call, x: Tensor, lengths: object, first: Scales, second: Scales = None, third: Scales = None
) -> Tensor:
    is_exact = "exact" in call.name
    for axis, (new, up, down) in _scalings(x.shape, call.shape, first, second, third).items():
        if down == 1 or (isinstance(up, int) and isinstance(down, int) and (up // math.gcd(up, down)).bit_count() == 1):
            x = resize.resize_nearest(x, axis, resize.CoordinateMap(new, 2 * down, down * is_exact, 2 * up), "floor")
        else:
            # PyTorch multiplies by a rounded step, which decides the points that lie on a border.
            step = ops.divide(ops.scalar(down, FLOAT32), up)
            points = ops.multiply(ops.add(ops.cast(ops.iota(new), FLOAT32), 0.5 * is_exact), step)
            x = resize.take_nearest(x, axis, points, "floor")
    return x


@converter(*_INTERPOLATED, *_ANTIALIASED, *(f"{name}.vec" for name in _INTERPOLATED + _ANTIALIASED))
def upsample_interpolated(
    call: Call,
    x: Tensor,
    lengths: object,
    aligns_corners: bool,
    first: Scales,
    second: Scales = None,
    third: Scales = None,
) -> Tensor:
    scalings = _scalings(x.shape, call.shape, first, second, third)
    return resize.interpolate(x, *_interpolation(call, x.shape, scalings, aligns_corners, resize.coordinate_type(x)))


@converter(*(f"{name}_backward" for name in _INTERPOLATED + _ANTIALIASED))
def upsample_interpolated_backward(
    call: Call,
    gradient: Tensor,
    lengths: object,
    shape: object,
    aligns_corners: bool,
    first: Scales,
    second: Scales = None,
    third: Scales = None,
) -> Tensor:
    scalings = _scalings(call.shape, gradient.shape, first, second, third)
    settings = _interpolation(call, call.shape, scalings, aligns_corners, resize.coordinate_type(gradient))
    return resize.interpolation_gradient(gradient, {axis: call.shape[axis] for axis in scalings}, *settings)


def _interpolation(
    call: Call, shape: Shape, scalings: dict[int, resize.Scaling], aligns_corners: bool, dtype: DType
) -> tuple[dict[int, Tensor], resize.Filter, dict[int, tuple[Size, Size]]]:
    """The last arguments of `resize.interpolate`, for data of that shape."""
    is_antialiased = "_aa" in call.name
    if is_antialiased and aligns_corners:
        # PyTorch then takes the corners' scale, but still places the points by their centres.
        scalings = {
            axis: resize.Scaling(new, sizes.maximum(new - 1, 1), (shape[axis] - 1) * sizes.less(1, new))
            for axis, (new, _, _) in scalings.items()
        }
    transform = "align_corners" if aligns_corners and not is_antialiased else "half_pixel"
    points = {axis: resize.coordinate_map(transform, shape[axis], x).points(dtype) for axis, x in scalings.items()}
    slope = (-0.5 if is_antialiased else -0.75) if "cubic" in call.name else None
    antialias_scales = {axis: (down, up) for axis, (_, up, down) in scalings.items() if is_antialiased}
    return points, resize.Filter(slope, is_antialiased), antialias_scales


@converter("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, interpolation: int, padding: int, aligns_corners: bool) -> Tensor:
    return sample_grid(x, grid, _INTERPOLATIONS[interpolation], _PADDINGS[padding], aligns_corners)


@converter("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    call: Call, gradient: Tensor, x: Tensor, grid: Tensor, interpolation: int, padding: int, aligns_corners: bool
) -> Sequence[Tensor]:
    return sample_grid_gradients(gradient, x, grid, _INTERPOLATIONS[interpolation], _PADDINGS[padding], aligns_corners)
