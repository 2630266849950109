"""Canonical forms of matmuls, convolutions, pools and reductions."""

from __future__ import annotations

from tensorkiln import ops, sizes
from tensorkiln.graph import Node, Replacement, rule
from tensorkiln.ops.matching import inputs_of, operator_of, source_of, unbroadcast


@rule(ops.Conv)
def merge_pad_into_conv(node: Node) -> Replacement:
    """A pool cannot do the same: its own padding takes no part, while a pad's zeros do."""
    conv, (x, weights) = operator_of(node, ops.Conv), node.inputs
    # With channels last, a transpose lies between the two.
    axes, x = (x.operator.axes, source_of(x)) if isinstance(x.operator, ops.Transpose) else (range(x.rank), x)
    if not isinstance(pad := x.operator, ops.Pad) or ops.number_in(inputs_of(x)[1]) != 0:
        return None
    pad = ops.Pad(*(tuple(amounts[axis] for axis in axes) for amounts in (pad.before, pad.after)))
    amounts = (*pad.before, *pad.after, *(amount for w in conv.windows for amount in (w.before, w.after)))
    if (*pad.before[:2], *pad.after[:2]) != (0, 0, 0, 0) or not all(map(sizes.proves_nonnegative, amounts)):
        return None
    windows = tuple(
        window._replace(before=window.before + before, after=window.after + after)
        for window, before, after in zip(conv.windows, pad.before[2:], pad.after[2:], strict=True)
    )
    return ops.apply(ops.Conv(windows, conv.groups), ops.transpose(source_of(x), axes), weights)


@rule(ops.Pool)
def pool_to_slice(node: Node) -> Replacement:
    windows = operator_of(node, ops.Pool).windows
    if any((window.size, window.before, window.after) != (1, 0, 0) for window in windows):
        return None
    steps = (1, 1, *(window.stride for window in windows))
    return ops.strided_slice(node.inputs[0], (0,) * len(steps), steps, node.output.shape)


@rule(ops.Pool)
def pool_to_reduce(node: Node) -> Replacement:
    """Each axis has one window that spans it, or is left alone."""
    pool, (x,) = operator_of(node, ops.Pool), node.inputs
    windows = dict(enumerate(pool.windows, 2))
    axes = [axis for axis, window in windows.items() if window != ops.Window(1)]
    for axis in axes:
        if windows[axis]._replace(stride=1) != ops.Window(x.shape[axis]):
            return None
    return ops.reduce(pool.combiner, x, axes)


@rule(ops.Reduce)
def drop_unit_reduction_axes(node: Node) -> Replacement:
    reduce, (x,) = operator_of(node, ops.Reduce), node.inputs
    return ops.reduce(reduce.combiner, x, reduce.axes) if any(x.shape[axis] == 1 for axis in reduce.axes) else None


@rule(ops.MatMul)
def unbroadcast_matmul_operand(node: Node) -> Replacement:
    a, b = node.inputs
    matrix = unbroadcast(b)
    if b.rank == 2 or matrix.shape != (1,) * (b.rank - 2) + b.shape[-2:]:
        return None
    return ops.matmul(a, ops.reshape(matrix, b.shape[-2:]))


@rule(ops.MatMul)
def matmul_before_flatten(node: Node) -> Replacement:
    """Exporters flatten a tensor for Gemm and restore it afterwards. The two reshapes then meet and cancel."""
    a, b = node.inputs
    if b.rank != 2 or not isinstance(a.operator, ops.Reshape):
        return None
    source, rows, depth = source_of(a), sizes.product(a.shape[:-1]), a.shape[-1]
    for split in range(1, source.rank):
        shape = (*source.shape[:split], depth)
        if sizes.product(shape[:-1]) == rows and sizes.product(source.shape[split:]) == depth:
            is_simpler = shape == source.shape or len(shape) > a.rank
            return ops.reshape(ops.matmul(ops.reshape(source, shape), b), node.output.shape) if is_simpler else None
    return None


@rule(ops.Conv)
def single_pixel_conv_to_matmul(node: Node) -> Replacement:
    """After a global pool, as in a squeeze-and-excite block, the batch is all the rows that there are."""
    conv, (x, weights) = operator_of(node, ops.Conv), node.inputs
    if conv.groups > 1 or not is_pointwise(conv) or x.is_constant or any(size != 1 for size in x.shape[2:]):
        return None
    matrix = ops.transpose(ops.reshape(weights, weights.shape[:2]), (1, 0))
    return ops.reshape(ops.matmul(ops.reshape(x, x.shape[:2]), matrix), node.output.shape)


def is_pointwise(conv: ops.Conv) -> bool:
    return all((window.size, window.stride, window.before, window.after) == (1, 1, 0, 0) for window in conv.windows)


RULES = (
    merge_pad_into_conv,
    pool_to_slice,
    pool_to_reduce,
    drop_unit_reduction_axes,
    unbroadcast_matmul_operand,
    matmul_before_flatten,
    single_pixel_conv_to_matmul,
)
