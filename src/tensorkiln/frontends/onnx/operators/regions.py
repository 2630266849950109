"""Grid sampling, cropping, and the operators of object detection: RoI align, RoI pooling and NMS."""

from __future__ import annotations

from typing import cast, get_args

from tensorkiln import ops, sizes
from tensorkiln.dtypes import BOOL, INT64
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.node import SourceNode, as_scalar, checked_axes, one_size, require_rank, required_sizes
from tensorkiln.frontends.onnx.registry import MICROSOFT, converter
from tensorkiln.graph import Tensor
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.data_checks import in_range
from tensorkiln.ops.nn.resize import CoordinateMap
from tensorkiln.ops.nn.sampling import Interpolation, Padding, roi_align, roi_pool, sample_grid
from tensorkiln.ops.special.nms import nms


@converter("GridSample", domain=MICROSOFT)
@converter("GridSample")
def grid_sample(node: SourceNode, x: Tensor, grid: Tensor) -> Tensor:
    if x.rank < 3 or not grid.dtype.is_float:
        raise ModelError(f"cannot sample {x.type} at {grid.type}")
    require_rank(grid, "a grid", x.rank)
    mode = node.choice("mode", (*get_args(Interpolation), "bilinear", "bicubic"), "linear").removeprefix("bi")
    padding = node.choice("padding_mode", get_args(Padding), "zeros")
    grid = ops.with_shape(grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2])
    return sample_grid(x, grid, cast(Interpolation, mode), cast(Padding, padding), node.flag("align_corners"))


@converter("AffineGrid")
def affine_grid(node: SourceNode, matrices: Tensor, size: Tensor) -> Tensor:
    require_rank(matrices, "matrices", 3)
    rank = size.count - 2 if isinstance(size.count, int) else matrices.shape[1]
    if rank not in (2, 3):
        raise ModelError(f"needs the size of a 2-D or a 3-D image, but got {size.type}")
    shape = required_sizes(node, "size", ops.with_shape(size, [rank + 2]))
    space = [as_length(length, "sizes") for length in shape[2:]]
    batch, dtype = matrices.shape[0], matrices.dtype.computed
    computed = ops.cast(ops.with_shape(matrices, [batch, rank, rank + 1]), dtype)
    *columns, result = (
        ops.reshape(ops.narrow(computed, 2, column, 1), [batch, *[1] * len(space), rank])
        for column in range(len(space) + 1)
    )
    for axis, (length, column) in enumerate(zip(space, reversed(columns), strict=True), 1):
        span = sizes.maximum(length - 1 if node.flag("align_corners") else length, 1)
        points = CoordinateMap(length, 2, -span if node.flag("align_corners") else 1 - span, span).points(dtype)
        result = ops.add(result, ops.multiply(ops.along(points, axis, result.rank), column))
    return ops.cast(result, matrices.dtype)


@converter("CenterCropPad")
def center_crop_pad(node: SourceNode, x: Tensor, shape: Tensor) -> Tensor:
    axes = checked_axes(node.integers("axes", range(x.rank)), x.rank)
    for axis, size in zip(axes, required_sizes(node, "shape", ops.with_shape(shape, [len(axes)])), strict=True):
        wanted = as_length(size, "sizes")
        kept = sizes.minimum(x.shape[axis], wanted)
        before = (wanted - kept) // 2
        x = ops.narrow(x, axis, (x.shape[axis] - kept) // 2, kept)
        x = ops.pad_axis(x, axis, before, wanted - kept - before)
    return x


def _columns(table: Tensor, count: int) -> list[Tensor]:
    table = ops.with_shape(table, [*table.shape[:-1], count])
    return [ops.index_axis(table, -1, column) for column in range(count)]


def _bins(counts: list[int]) -> list[int]:
    if len(counts) != 2 or min(counts) < 1:
        raise ModelError(f"needs a positive height and width for its result, but got {counts}")
    return counts


@converter("RoiAlign")
def region_align(node: SourceNode, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
    require_rank(x, "images", 4)
    require_rank(regions, "regions", 2)
    transforms = ("output_half_pixel", "half_pixel")
    transform = node.choice("coordinate_transformation_mode", transforms, transforms[node.opset >= 16])
    is_centered = transform == "half_pixel"
    scaled = ops.multiply(ops.upcast(regions), node.number("spatial_scale", 1))
    left, top, right, bottom = _columns(ops.subtract(scaled, 0.5) if is_centered else scaled, 4)
    extents = [ops.subtract(bottom, top), ops.subtract(right, left)]
    return roi_align(
        x,
        in_range(ops.with_shape(images, left.shape), "batch_indices", 0, x.shape[0] - 1),
        [top, left],
        extents if is_centered else [ops.maximum(extent, 1) for extent in extents],
        _bins([node.integer("output_height", 1), node.integer("output_width", 1)]),
        max(node.integer("sampling_ratio", 0), 0),
        takes_maximum=node.choice("mode", ("avg", "max"), "avg") == "max",
    )


@converter("MaxRoiPool")
def max_roi_pool(node: SourceNode, x: Tensor, regions: Tensor) -> Tensor:
    require_rank(x, "images", 4)
    require_rank(regions, "regions", 2)
    images, *corners = _columns(ops.upcast(regions), 5)

    def pixel(corner: Tensor) -> Tensor:
        """Halves round away from zero."""
        scaled = ops.multiply(corner, node.number("spatial_scale", 1))
        size = ops.elementwise("floor", ops.add(ops.elementwise("absolute", scaled), 0.5))
        return ops.multiply(ops.elementwise("sign", scaled), size)

    left, top, right, bottom = map(pixel, corners)
    extents = [ops.maximum(ops.add(ops.subtract(last, first), 1), 1) for first, last in ((top, bottom), (left, right))]
    images = in_range(ops.cast(images, INT64), "batch indices", 0, x.shape[0] - 1)
    return roi_pool(x, images, [top, left], extents, _bins(node.integers("pooled_shape")))


@converter("NonMaxSuppression")
def non_max_suppression(
    node: SourceNode,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
) -> Tensor:
    require_rank(boxes, "boxes", 3)
    require_rank(scores, "scores", 3)
    limit, overlap, threshold = (None if x is None or x.count == 0 else x for x in (limit, overlap, threshold))
    scores = ops.with_shape(scores, [boxes.shape[0], scores.shape[1], boxes.shape[1]])
    boxes = ops.with_shape(boxes, [*boxes.shape[:2], 4])
    first, second = (ops.narrow(boxes, 2, start, 2) for start in (0, 2))
    if node.flag("center_point_box"):
        corners = [ops.add(first, ops.multiply(second, side)) for side in (-0.5, 0.5)]
    else:
        corners = [ops.minimum(first, second), ops.maximum(first, second)]
    threshold = threshold and as_scalar(threshold, "score_threshold")
    eligible = ops.less(threshold, scores) if threshold else ops.full(scores.shape, 1, BOOL)
    overlap = ops.cast(as_scalar(overlap, "iou_threshold"), boxes.dtype) if overlap else ops.scalar(0, boxes.dtype)
    count = sizes.clamp(one_size(node, "max_output_boxes_per_class", limit), 0, boxes.shape[1]) if limit else 0
    return nms(ops.concat(corners, 2), scores, eligible, overlap, count)


@converter("Crop")
def crop(node: SourceNode, x: Tensor) -> Tensor:
    """An experimental operator that left the standard with opset 10."""
    require_rank(x, "an image", 4)
    border, kept = node.integers("border"), node.integers("scale", [])
    if len(border) != 4 or len(kept) not in (0, 2) or min(border + kept) < 0:
        raise ModelError(f"needs four borders and two sizes or none, all 0 or more, but got {border} and {kept}")
    left, top, right, bottom = border
    for axis, front, back in ((2, top, bottom), (3, left, right)):
        length = kept[axis - 2] if kept else as_length(x.shape[axis] - front - back, "a cropped size")
        as_length(x.shape[axis] - front - length, "a margin")
        x = ops.narrow(x, axis, front, length)
    return x
