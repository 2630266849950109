"""Grid sampling, RoI align, RoI pooling, and the im2col of deformable convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.graph import Tensor
from tensorkiln.ops.nn.conv_pool import Window, output_shape
from tensorkiln.ops.nn.conv_transpose import tap_positions
from tensorkiln.ops.nn.resize import Taps, cubic_weights, linear_weights, taps_around, weighted_gather, weighted_scatter
from tensorkiln.sizes import Size, Symbol

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

_MAX_SAMPLES = 1 << 16
#: The parameter of the cubic filter for grids.
_SLOPE = -0.75


def sample_grid(
    x: Tensor, grid: Tensor, interpolation: Interpolation, padding: Padding, aligns_corners: bool
) -> Tensor:
    """`x` is `[batch, channels, *space]`. The grid is `[batch, *outputs, axes]`, from -1 to 1, last axis first."""
    grid = ops.upcast(grid)
    taps = _grid_taps(x, grid, interpolation, padding, aligns_corners)[0]
    return ops.cast(weighted_gather(x if x.dtype.is_float else ops.cast(x, grid.dtype), taps), x.dtype)


def sample_grid_gradients(
    gradient: Tensor, x: Tensor, grid: Tensor, interpolation: Interpolation, padding: Padding, aligns_corners: bool
) -> tuple[Tensor, Tensor]:
    """For the data and for the grid. A coordinate's is a sampling too, with the slopes of that axis's weights."""
    gradient, x = ops.upcast(gradient), ops.upcast(x)
    taps, slopes = _grid_taps(x, ops.upcast(grid), interpolation, padding, aligns_corners)
    moved = (weighted_gather(x, taps | {axis: Taps(taps[axis].positions, slopes[axis])}) for axis in reversed(taps))
    coordinates = [ops.squeeze(ops.reduce("add", ops.multiply(each, gradient), [1]), 1) for each in moved]
    return weighted_scatter(gradient, taps, x.shape), ops.stack(coordinates, -1)


def _grid_taps(
    x: Tensor, grid: Tensor, interpolation: Interpolation, padding: Padding, aligns_corners: bool
) -> tuple[dict[int, Taps], dict[int, Tensor]]:
    """For each axis of space its taps, and the derivatives of their weights by the grid's coordinate."""
    taps, slopes = {}, {}
    for axis, length in enumerate(x.shape[2:], 2):
        fractions = ops.add(ops.move_axis(ops.narrow(grid, -1, x.rank - 1 - axis, 1), -1, 1), 1)
        span, margin = (length - 1, 0) if aligns_corners else (length, 0.5)
        points = ops.subtract(ops.multiply(ops.multiply(fractions, span), 0.5), margin)
        if interpolation == "nearest":
            positions = ops.unsqueeze(ops.elementwise("round", points), 0)
            weights, falls = (ops.full((1,) * positions.rank, number, grid.dtype) for number in (1, 0))
        elif interpolation == "linear":
            positions, distances = taps_around(points, 1)
            # At the very edge, where the padding makes a kink, PyTorch takes the slope to be 0.
            is_sloped = ops.full((), True, BOOL) if padding == "zeros" else ops.cast(points, BOOL)
            weights, falls = linear_weights(distances), ops.cast(is_sloped, grid.dtype)
        else:
            positions, distances = taps_around(points, 2)
            weights, falls = cubic_weights(distances, _SLOPE), _cubic_falls(distances)
        rises = ops.select(ops.less(points, positions), falls, ops.elementwise("negate", falls))
        slopes[axis] = ops.multiply(ops.multiply(rises, span), 0.5)
        if padding == "reflection":
            period = sizes.maximum(2 * span, 1)
            phases = ops.elementwise("remainder", ops.add(positions, margin), period)
            positions = ops.subtract(ops.minimum(phases, ops.subtract(period, phases)), margin)
        taps[axis] = Taps(positions if padding == "zeros" else ops.clip(positions, 0, length - 1), weights)
    return taps, slopes


def _cubic_falls(distances: Tensor) -> Tensor:
    """How fast `cubic_weights` fall with the distance."""
    near = ops.multiply(ops.add(ops.multiply(distances, -3 * (_SLOPE + 2)), 2 * (_SLOPE + 3)), distances)
    far = ops.multiply(ops.add(ops.multiply(ops.add(ops.multiply(distances, 3), -10), distances), 8), -_SLOPE)
    return ops.select(ops.less_equal(distances, 1), near, far)


def deformed_patches(x: Tensor, offsets: Tensor, windows: Sequence[Window], groups: int, mask: Tensor | None) -> Tensor:
    """im2col as `[batch, channels, taps, *outputs]`, with each group of channels sampling at its own offsets."""
    (batch, channels, *space), rank = x.shape, len(windows)
    outputs, extents = output_shape(windows, x.shape[2:]), [window.size for window in windows]
    count = sizes.product(extents)
    offsets = ops.with_shape(offsets, [batch, groups * count * rank, *outputs])
    offsets = ops.cast(ops.reshape(offsets, [batch * groups, 1, count, rank, *outputs]), offsets.dtype.computed)
    taps = {}
    for axis, regular in enumerate(tap_positions(windows, outputs)):
        regular = ops.reshape(ops.broadcast_to(regular, [*extents, *outputs]), [count, *outputs])
        points = ops.add(ops.index_axis(offsets, 3, axis), ops.cast(regular, offsets.dtype))
        positions, distances = taps_around(points, 1)
        taps[2 + axis] = Taps(positions, linear_weights(distances))
    element = weighted_gather(ops.reshape(x, [batch * groups, channels // groups, *space]), taps)
    if mask is not None:
        mask = ops.with_shape(mask, [batch, groups * count, *outputs])
        element = ops.multiply(element, ops.reshape(mask, [batch * groups, 1, count, *outputs]))
    return ops.reshape(element, [batch, channels, count, *outputs])


def roi_align(
    x: Tensor,
    images: Tensor,
    starts: Sequence[Tensor],
    extents: Sequence[Tensor],
    bins: Sequence[int],
    samples: int,
    *,
    takes_maximum: bool,
) -> Tensor:
    """RoI align (He et al., "Mask R-CNN", 2017), with `samples` points along each side of a bin; 0 is one a pixel.

    `images`, and the `starts` and `extents` for each spatial axis, have one element for each region.
    """
    taps = {0: _image_taps(x, images)}
    for axis, (start, extent, count) in enumerate(zip(starts, extents, bins, strict=True), 2):
        length, width = x.shape[axis], ops.divide(ops.along(extent, 0, x.rank), count)
        counts = ops.full(width.shape, samples, width.dtype) if samples else ops.elementwise("ceil", width)
        steps = _steps(samples or _read_maximum(counts), width)
        fractions = ops.divide(ops.add(ops.minimum(steps, ops.subtract(counts, 1)), 0.5), counts)
        edges = ops.along(ops.cast(ops.iota(count), width.dtype), axis, x.rank)
        points = ops.add(ops.along(start, 0, x.rank), ops.multiply(ops.add(edges, fractions), width))
        # A maximum may meet a sample twice, but a mean must not.
        is_counted = ops.less(0 if takes_maximum else steps, counts)
        is_seen = ops.minimum(is_counted, ops.equal(ops.clip(points, -1, length), points))
        positions, distances = taps_around(ops.clip(points, 0, length - 1), 1)
        weights = linear_weights(distances) if takes_maximum else ops.divide(linear_weights(distances), counts)
        tables = ops.select(is_seen, positions, -1), ops.select(is_seen, weights, 0)
        taps[axis] = Taps(*(ops.reshape(table, [2 * table.shape[1], *table.shape[2:]]) for table in tables))
    return weighted_gather(x, taps, "maximum" if takes_maximum else "add")


def roi_pool(
    x: Tensor, images: Tensor, starts: Sequence[Tensor], extents: Sequence[Tensor], bins: Sequence[int]
) -> Tensor:
    """The largest pixel that each bin of each region touches, or 0. See `roi_align`; here the bounds are whole."""
    taps = {0: _image_taps(x, images)}
    for axis, (start, extent, count) in enumerate(zip(starts, extents, bins, strict=True), 2):
        width = ops.divide(ops.along(extent, 0, x.rank), count)
        edges = ops.along(ops.cast(ops.iota(count), width.dtype), axis, x.rank)
        origin = ops.along(start, 0, x.rank)
        first, end = (
            ops.clip(ops.add(ops.elementwise(rounding, ops.multiply(edge, width)), origin), 0, x.shape[axis])
            for rounding, edge in (("floor", edges), ("ceil", ops.add(edges, 1)))
        )
        steps = _steps(_read_maximum(ops.subtract(end, first)), width)
        positions = ops.minimum(ops.add(first, steps), ops.subtract(end, 1))
        positions = ops.select(ops.less(first, end), positions, -1)
        taps[axis] = Taps(positions, ops.full(positions.shape, 1, width.dtype))
    return weighted_gather(x, taps, "maximum")


def _image_taps(x: Tensor, images: Tensor) -> Taps:
    # Taking from the batch's own numbers reports one that does not exist.
    checked = ops.cast(ops.take(ops.iota(x.shape[0]), images, 0), x.dtype.computed)
    return Taps(ops.along(checked, 1, x.rank + 1), ops.full((1,) * (x.rank + 1), 1, checked.dtype))


def _read_maximum(counts: Tensor) -> Size:
    """The largest of some whole floats, and at least 1."""
    counts = ops.select(ops.less(1, counts), ops.minimum(counts, _MAX_SAMPLES + 1), 1)
    most = ops.maximum(ops.reduce("maximum", ops.cast(counts, INT64), range(counts.rank)), 1)
    size = ops.read_size(most, Symbol("samples", lowest=1, below=_MAX_SAMPLES + 2, guess=2))
    ops.require(sizes.at_most(size, _MAX_SAMPLES), f"got a region whose bins are over {_MAX_SAMPLES} pixels long")
    return size


def _steps(count: Size, like: Tensor) -> Tensor:
    return ops.along(ops.cast(ops.iota(count), like.dtype), 0, like.rank + 1)
