"""The StableHLO operations that converters leave in a file, where TFLite has no operator of its own for them."""

from __future__ import annotations

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.operands import as_scalar, checked_axis
from tensorkiln.frontends.tflite.file import Operation
from tensorkiln.frontends.tflite.node import SourceNode, integers_in, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import Window
from tensorkiln.ops.checks import as_length
from tensorkiln.ops.indexing import follows_except, scatter
from tensorkiln.ops.nn.conv_pool import Planes
from tensorkiln.ops.reduction import Combiner
from tensorkiln.ops.shapes import dilate
from tensorkiln.ops.special.sort import sort
from tensorkiln.ops.windowed_indexing import DimensionNumbers, Windows, gather_windows
from tensorkiln.sizes import Size

_COMBINERS: dict[str, Combiner] = {
    **dict.fromkeys(["ADD", "STABLEHLO_ADD"], "add"),
    **dict.fromkeys(["MUL", "STABLEHLO_MULTIPLY"], "multiply"),
    **dict.fromkeys(["MAXIMUM", "STABLEHLO_MAXIMUM", "LOGICAL_OR", "STABLEHLO_OR"], "maximum"),
    **dict.fromkeys(["MINIMUM", "STABLEHLO_MINIMUM", "LOGICAL_AND", "STABLEHLO_AND"], "minimum"),
}
_DIRECTIONS = schema.StablehloComparisonDirection
_IS_DESCENDING = {
    _DIRECTIONS.STABLEHLO_COMPARISON_DIRECTION_GT: True,
    _DIRECTIONS.STABLEHLO_COMPARISON_DIRECTION_LT: False,
}


def _only_operation(node: SourceNode, index: int) -> Operation | None:
    """Of a region that applies one operator to its first two arguments, in order."""
    region = node.subgraph(index)
    is_plain = len(region.operations) == 1 and region.operations[0].inputs == region.inputs[:2]
    return region.operations[0] if is_plain and region.operations[0].outputs == region.outputs else None


def _combiner(node: SourceNode, index: int, x: Tensor) -> Combiner:
    only = _only_operation(node, index)
    if not only or only.type not in _COMBINERS or (only.type.endswith(("AND", "OR")) and x.dtype.is_integer):
        raise UnsupportedError("combines elements otherwise than by a sum, a product, a maximum or a minimum")
    return _COMBINERS[only.type]


def _dilated(x: Tensor, spacings: Sequence[Size], fill: Tensor) -> Tensor:
    if len(spacings) != x.rank:
        raise ModelError(f"has {len(spacings)} dilations for {x.type}")
    return dilate(x, [as_length(spacing - 1, "gaps") + 1 for spacing in spacings], as_scalar(fill, "its padding"))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: Tensor) -> Tensor:
    for size in map(sizes.total, zip(before, x.shape, after, strict=True)):
        as_length(size, "padded sizes")
    return ops.pad(x, before, after, fill)


@converter("DILATE")
def dilate_with(node: SourceNode, x: Tensor, spacings: Tensor, fill: Tensor) -> Tensor:
    return _dilated(x, sizes_from(spacings, "its dilations"), fill)


@converter("STABLEHLO_PAD")
def pad(node: SourceNode, x: Tensor, fill: Tensor) -> Tensor:
    options = node.options("StablehloPad")
    x = _dilated(x, [gap + 1 for gap in integers_in(options.interiorPadding)], fill)
    return _padded(x, integers_in(options.edgePaddingLow), integers_in(options.edgePaddingHigh), fill)


@converter("STABLEHLO_GATHER", only_moves=True)
def gather(node: SourceNode, data: Tensor, indices: Tensor) -> Tensor:
    options = node.options("StablehloGather")
    axes = map(integers_in, (options.offsetDims, options.collapsedSliceDims, options.startIndexMap))
    lengths = [as_length(size, "slice sizes") for size in integers_in(options.sliceSizes)]
    return gather_windows(data, indices, DimensionNumbers(options.indexVectorDim, *axes), lengths)


@converter("STABLEHLO_SCATTER")
def scatter_windows(node: SourceNode, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    options = node.options("StablehloScatter")
    axes = map(integers_in, (options.updateWindowDims, options.insertedWindowDims, options.scatterDimsToOperandDims))
    windows = Windows(DimensionNumbers(options.indexVectorDim, *axes), data, indices)
    shape = [windows.index_sizes.get(axis, size) for axis, size in enumerate(updates.shape)]
    region = options.updateComputationSubgraphIndex
    combiner = _combiner(node, region, data) if node.subgraph(region).operations else None
    follows, positions = windows.scatter_positions(shape)
    return scatter(data, follows, positions, ops.with_shape(updates, shape), combiner, drops_outside=True)


@converter("STABLEHLO_REDUCE_WINDOW")
def reduce_window(node: SourceNode, x: Tensor, initial: Tensor) -> Tensor:
    options, ones = node.options("StablehloReduceWindow"), [1] * x.rank
    combiner, margins = _combiner(node, options.bodySubgraphIndex, x), integers_in(options.padding) or [0] * 2 * x.rank
    x = _padded(_dilated(x, integers_in(options.baseDilations) or ones, initial), margins[::2], margins[1::2], initial)
    geometry = (
        integers_in(each) or ones for each in (options.windowDimensions, options.windowStrides, options.windowDilations)
    )
    planes = Planes(list(map(Window, *geometry)))
    pooled = ops.pool(combiner, planes.of(x), planes.windows) if planes.windows else planes.of(x)
    return ops.elementwise(combiner, planes.restored(pooled), as_scalar(initial, "its initial value"))


@converter("STABLEHLO_SORT")
def sort_by_first(node: SourceNode, keys: Tensor, *others: Tensor) -> list[Tensor]:
    options = node.options("StablehloSort")
    only = _only_operation(node, options.comparatorSubgraphIndex)
    is_descending = _IS_DESCENDING.get(getattr(only and only.options, "comparisonDirection", None))
    if is_descending is None:
        raise UnsupportedError("sorts otherwise than by its first operand, ascending or descending")
    axis = checked_axis(options.dimension, keys.rank)
    values, order = sort(keys, axis, is_descending=is_descending)
    follows = follows_except(axis, keys.rank)
    return [values, *(ops.gather(ops.with_shape(x, keys.shape), follows, [order], keys.shape) for x in others)]
