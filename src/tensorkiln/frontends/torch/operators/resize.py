"""Upsampling, and sampling on a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32
from tensorkiln.errors import UnsupportedError
from tensorkiln.frontends.torch.call import Call
from tensorkiln.frontends.torch.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn import resize
from tensorkiln.ops.nn.sampling import Interpolation, Padding, sample_grid

_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_INTERPOLATED = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_ANTIALIASED = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")

Scales = Sequence[float] | float | None


def _scalings(call: Call, x: Tensor, *given: Scales) -> dict[int, resize.Scaling]:
    """For each axis of space, its new length and its scale as a numerator and a denominator."""
    scales = given[0] if isinstance(given[0], Sequence) else given
    scalings: dict[int, resize.Scaling] = {}
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], call.shape[2:], scales, strict=False), 2):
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
    for axis, (new, up, down) in _scalings(call, x, first, second, third).items():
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
    is_antialiased, scalings = call.name in _ANTIALIASED, _scalings(call, x, first, second, third)
    if is_antialiased and aligns_corners:
        raise UnsupportedError("with aligned corners is not supported")
    transform, dtype = "align_corners" if aligns_corners else "half_pixel", resize.coordinate_type(x)
    points = {
        axis: resize.coordinate_map(transform, x.shape[axis], each).points(dtype) for axis, each in scalings.items()
    }
    slope = (-0.5 if is_antialiased else -0.75) if "cubic" in call.name else None
    antialias_scales = {axis: (down, up) for axis, (_, up, down) in scalings.items() if is_antialiased}
    return resize.interpolate(x, points, resize.Filter(slope, is_antialiased), antialias_scales)


@converter("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, interpolation: int, padding: int, aligns_corners: bool) -> Tensor:
    return sample_grid(x, grid, _INTERPOLATIONS[interpolation], _PADDINGS[padding], aligns_corners)
