"""Shape manipulation, and the operators that make tensors from sizes."""

from __future__ import annotations

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from tensorkiln import ops, sizes
from tensorkiln.errors import ModelError
from tensorkiln.frontends.operands import as_scalar, checked_axes, checked_axis, require_rank
from tensorkiln.frontends.tflite.node import SourceNode, fused_activation, integers_in, sizes_from
from tensorkiln.frontends.tflite.registry import converter
from tensorkiln.graph import Tensor
from tensorkiln.ops import shapes
from tensorkiln.ops.checks import as_length, divide_evenly, is_from_data
from tensorkiln.ops.indexing import BAD_INDEX
from tensorkiln.ops.ranges import arange
from tensorkiln.ops.special.random import random, random_key, sample_categorical
from tensorkiln.sizes import Size

#: Past the end of any axis.
_FAR = 1 << 40


def _shape_from(x: Tensor) -> list[Size]:
    return [as_length(size, "sizes") for size in sizes_from(x, "a shape")]


@converter("SHAPE")
def shape_of(node: SourceNode, x: Tensor) -> Tensor:
    return ops.from_sizes(x.shape, dtype=node.output_type)


@converter("RANK")
def rank_of(node: SourceNode, x: Tensor) -> Tensor:
    return ops.scalar(x.rank, node.output_type)


@converter("RESHAPE", only_moves=True)
def reshape(node: SourceNode, x: Tensor, shape: Tensor | None = None) -> Tensor:
    wanted: Sequence[Size]
    if shape is not None and shape.rank == 1:
        wanted = sizes_from(shape, "a shape")
    else:
        wanted = integers_in(node.options("Reshape").newShape)
        wanted = [] if wanted == [0] else wanted  # Old files spell a scalar so.
    are_lengths = [not isinstance(size, int) and not is_from_data(size) and sizes.guess(size) >= 0 for size in wanted]
    return ops.reshape(x, shapes.resolve_shape(x.count, wanted, [None] * len(wanted), are_lengths))


@converter("SQUEEZE", only_moves=True)
def squeeze(node: SourceNode, x: Tensor) -> Tensor:
    dropped = {checked_axis(axis, x.rank) for axis in integers_in(node.options("Squeeze").squeezeDims)}
    # The converter fixed each rank, and took no dynamic size for 1.
    dropped = dropped or {axis for axis, size in enumerate(x.shape) if size == 1}
    for axis in dropped:
        ops.require_equal(x.shape[axis], 1, f"cannot drop axis {axis}, whose size is {{0}}")
    return ops.squeeze(ops.with_shape(x, [1 if i in dropped else size for i, size in enumerate(x.shape)]), *dropped)


@converter("EXPAND_DIMS", only_moves=True)
def expand_dims(node: SourceNode, x: Tensor, axis: Tensor) -> Tensor:
    return ops.unsqueeze(x, node.known_axis(axis, x.rank + 1))


@converter("TRANSPOSE", only_moves=True)
def transpose(node: SourceNode, x: Tensor, axes: Tensor) -> Tensor:
    if len(order := checked_axes(node.known_integers(axes), x.rank)) != x.rank:
        raise ModelError(f"cannot permute {x.type} by {order}")
    return ops.transpose(x, order)


@converter("REVERSE_V2", only_moves=True)
def reverse(node: SourceNode, x: Tensor, axes: Tensor) -> Tensor:
    for axis in checked_axes(node.known_integers(axes), x.rank):
        x = ops.flip(x, axis)
    return x


@converter("BROADCAST_TO", only_moves=True)
def broadcast_to(node: SourceNode, x: Tensor, shape: Tensor) -> Tensor:
    return ops.broadcast_to(x, _shape_from(shape))


@converter("BROADCAST_ARGS")
def broadcast_shapes(node: SourceNode, a: Tensor, b: Tensor) -> Tensor:
    return ops.from_sizes(ops.broadcast_shape(_shape_from(a), _shape_from(b)), dtype=a.dtype)


@converter("TILE", only_moves=True)
def tile(node: SourceNode, x: Tensor, repeats: Tensor) -> Tensor:
    return shapes.tile(x, [as_length(count, "repeats") for count in sizes_from(repeats, "its repeats", x.rank)])


@converter("FILL", only_moves=True)
def fill(node: SourceNode, shape: Tensor, value: Tensor) -> Tensor:
    return ops.broadcast_to(as_scalar(value, "value"), _shape_from(shape))


@converter("RANGE")
def range_of(node: SourceNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return arange(as_scalar(start, "start"), as_scalar(limit, "limit"), as_scalar(delta, "delta"))


def _key(node: SourceNode) -> Tensor:
    """A seed repeats a model's own numbers from process to process. They are not the interpreter's."""
    options = node.options("Random")
    return random_key((options.seed * 1_000_003 + options.seed2) % 2**24 if options.seed or options.seed2 else None)


@converter("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random_numbers(node: SourceNode, shape: Tensor) -> Tensor:
    return random(_key(node), _shape_from(shape), node.output_type, is_normal=node.type != "RANDOM_UNIFORM")


@converter("MULTINOMIAL")
def multinomial(node: SourceNode, logits: Tensor, count: Tensor) -> Tensor:
    require_rank(logits, "logits", 2)
    samples = as_length(sizes_from(count, "its count", 1)[0], "a count")
    return ops.cast(sample_categorical(_key(node), logits, samples), node.output_type)


@converter("CONCATENATION", only_moves=True)
def concatenate(node: SourceNode, first: Tensor, *others: Tensor) -> Tensor:
    options = node.options("Concatenation")
    if first.rank == 0:
        return ops.stack([first, *others], 0)
    return fused_activation(options)(ops.concat([first, *others], checked_axis(options.axis, first.rank)))


@converter("PACK", only_moves=True)
def pack(node: SourceNode, first: Tensor, *others: Tensor) -> Tensor:
    return ops.stack([first, *others], checked_axis(node.options("Pack").axis, first.rank + 1))


@converter("UNPACK", only_moves=True)
def unpack(node: SourceNode, x: Tensor) -> list[Tensor]:
    axis, count = checked_axis(node.options("Unpack").axis, x.rank), node.output_count
    ops.require_equal(x.shape[axis], count, "cannot unpack an axis of size {0} into {1} results")
    return [ops.index_axis(x, axis, position) for position in range(count)]


@converter("SPLIT", only_moves=True)
def split(node: SourceNode, axis: Tensor, x: Tensor) -> list[Tensor]:
    along, count = node.known_axis(axis, x.rank), node.output_count
    return shapes.split(x, along, [divide_evenly(x.shape[along], count)] * count)


@converter("SPLIT_V", only_moves=True)
def split_unevenly(node: SourceNode, x: Tensor, lengths: Tensor, axis: Tensor) -> list[Tensor]:
    along, given = node.known_axis(axis, x.rank), sizes_from(lengths, "its lengths", node.output_count)
    rest = x.shape[along] - sizes.total(length for length in given if length != -1)
    parts = [as_length(rest if length == -1 else length, "lengths") for length in given]
    ops.require_equal(sizes.total(parts), x.shape[along], "has lengths that add up to {0}, for an axis of size {1}")
    return shapes.split(x, along, parts)


@converter("SLICE", only_moves=True)
def slice_of(node: SourceNode, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A size of -1 means all the rest."""
    starts, counts = sizes_from(begin, "its starts", x.rank), []
    for start, given, length in zip(starts, sizes_from(size, "its sizes", x.rank), x.shape, strict=True):
        may_be_rest = isinstance(given, int) or is_from_data(given) or sizes.guess(given) < 0
        count = sizes.select(sizes.equals(given, -1), length - start, given) if may_be_rest else given
        fits = sizes.all_of([sizes.at_most(0, start), sizes.at_most(0, count), sizes.at_most(start + count, length)])
        ops.require(fits, "cannot take {0} elements from {1} on, of an axis of size {2}", count, start, length)
        counts.append(count)
    return ops.strided_slice(x, starts, (1,) * x.rank, counts)


@converter("STRIDED_SLICE", only_moves=True)
def strided_slice(node: SourceNode, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """NumPy's basic indexing. Each mask has a bit for each entry."""
    options, starts = node.options("StridedSlice"), sizes_from(begin, "its starts")
    entries = list(
        zip(starts, *(sizes_from(y, "its ends and strides", len(starts)) for y in (end, strides)), strict=True)
    )
    axis = 0
    for place, (start, stop, step) in enumerate(entries):
        if options.ellipsisMask >> place & 1:
            later = range(place + 1, len(entries))
            axis = max(axis, x.rank - sum(not options.newAxisMask >> other & 1 for other in later))
            continue
        if options.newAxisMask >> place & 1:
            x, axis = ops.unsqueeze(x, checked_axis(axis, x.rank + 1)), axis + 1
            continue
        length, is_backward = x.shape[checked_axis(axis, x.rank)], sizes.less(step, 0)
        stop = start + stop if options.offset else stop
        start = -is_backward if options.beginMask >> place & 1 else start
        if options.shrinkAxisMask >> place & 1:
            position = start + length * sizes.less(start, 0)
            ops.require(sizes.within(position, length), BAD_INDEX, start, length)
            x = ops.index_axis(x, axis, position)
            continue
        stop = _FAR - 2 * _FAR * is_backward if options.endMask >> place & 1 else stop
        first, step, count = shapes.slice_range(start, stop, step, length)
        x, axis = ops.narrow(x, axis, first, count, step), axis + 1
    return x


def _margins(paddings: Tensor, rank: int) -> tuple[list[Size], list[Size]]:
    amounts = [as_length(amount, "paddings") for amount in sizes_from(paddings, "its paddings", 2 * rank)]
    return amounts[::2], amounts[1::2]


@converter("PAD", "PADV2", only_moves=True)
def pad(node: SourceNode, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    if value is not None and value.dtype is not x.dtype:
        raise ModelError(f"cannot pad {x.dtype} with {value.dtype}")
    return ops.pad(x, *_margins(paddings, x.rank), as_scalar(value, "value") if value else 0)


@converter("MIRROR_PAD")
def mirror_pad(node: SourceNode, x: Tensor, paddings: Tensor) -> Tensor:
    for axis, (before, after) in enumerate(zip(*_margins(paddings, x.rank), strict=True)):
        if node.options("MirrorPad").mode == schema.MirrorPadMode.REFLECT:
            x = shapes.pad_from_edges(x, axis, before, after, "reflect")
        elif (before, after) != (0, 0):
            length, most = x.shape[axis], sizes.maximum(before, after)
            ops.require(sizes.at_most(most, length), "cannot mirror {0} elements of an axis of size {1}", most, length)
            front, back = ops.narrow(x, axis, 0, before), ops.narrow(x, axis, length - after, after)
            x = ops.concat([ops.flip(front, axis), x, ops.flip(back, axis)], axis)
    return x


def _blocks(node: SourceNode, x: Tensor, block_shape: Tensor) -> list[int]:
    blocks = node.known_integers(block_shape)
    if not 0 < len(blocks) < x.rank or min(blocks) < 1:
        raise ModelError(f"cannot take blocks of {blocks} from {x.type}")
    return blocks


@converter("SPACE_TO_BATCH_ND")
def space_to_batch(node: SourceNode, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    rank = len(blocks := _blocks(node, x, block_shape))
    batch, rest = x.shape[0], x.shape[rank + 1 :]
    before, after = ([0, *amounts, *[0] * len(rest)] for amounts in _margins(paddings, rank))
    x = ops.pad(x, before, after)
    space = list(map(divide_evenly, x.shape[1:], blocks))
    x = ops.reshape(x, [batch, *(size for pair in zip(space, blocks, strict=True) for size in pair), *rest])
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, x.rank)]
    return ops.reshape(ops.transpose(x, order), [sizes.product(blocks) * batch, *space, *rest])


@converter("BATCH_TO_SPACE_ND", only_moves=True)
def batch_to_space(node: SourceNode, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    rank = len(blocks := _blocks(node, x, block_shape))
    batch, space, rest = divide_evenly(x.shape[0], sizes.product(blocks)), x.shape[1 : rank + 1], x.shape[rank + 1 :]
    x = ops.reshape(x, [*blocks, batch, *space, *rest])
    order = [rank, *(axis for block in range(rank) for axis in (rank + 1 + block, block)), *range(2 * rank + 1, x.rank)]
    x = ops.reshape(ops.transpose(x, order), [batch, *(a * b for a, b in zip(space, blocks, strict=True)), *rest])
    for axis, (before, after) in enumerate(zip(*_margins(crops, rank), strict=True), 1):
        x = ops.narrow(x, axis, before, as_length(x.shape[axis] - before - after, "a cropped size"))
    return x
